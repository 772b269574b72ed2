//! An eBPF socket lookup that gives one listener every TCP connection to 127.0.0.1, whatever its port.
//! The numbers are `linux/bpf.h`'s.
#![expect(unsafe_code)]

use std::fs::File;
use std::io;
use std::net::{Ipv4Addr, TcpListener};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use zerocopy::IntoBytes;

const CREATE_MAP: i32 = 0;
const UPDATE_MAP: i32 = 2;
const LOAD_PROGRAM: i32 = 5;
const CREATE_LINK: i32 = 28;
const SOCKET_MAP: u32 = 15;
const LOOKUP_PROGRAM: u32 = 30;
const LOOKUP_HOOK: u32 = 36;

/// The start of a `bpf_attr`, whose rest the kernel takes as zero.
///
/// # Safety
/// Each address in it must lead to what the command reads there.
unsafe fn bpf(command: i32, attributes: &[u32]) -> io::Result<i32> {
    // SAFETY: the length is the slice's own.
    let result =
        unsafe { libc::syscall(libc::SYS_bpf, command, attributes.as_ptr(), size_of_val(attributes)) };
    i32::try_from(result).ok().filter(|&result| result >= 0).ok_or_else(io::Error::last_os_error)
}

fn address<T: ?Sized>(value: &T) -> [u32; 2] {
    zerocopy::transmute!(std::ptr::from_ref(value).expose_provenance())
}

fn number(fd: &impl AsRawFd) -> u32 {
    fd.as_raw_fd().cast_unsigned()
}

fn program(map: &OwnedFd) -> Vec<u8> {
    let localhost = i32::from_ne_bytes(Ipv4Addr::LOCALHOST.octets());
    // Opcode, destination register, source register, offset, immediate.
    let instructions: [(u8, u8, u8, i16, i32); 19] = [
        (0xbf, 6, 1, 0, 0),               // r6 = the lookup
        (0x61, 2, 6, 40, 0),              // r2 = its local IPv4 address
        (0x56, 2, 0, 14, localhost),      // if that is another, pass
        (0x62, 10, 0, -4, 0),             // key = 0
        (0xbf, 2, 10, 0, 0),              // r2 = &key
        (0x07, 2, 0, 0, -4),              //
        (0x18, 1, 1, 0, map.as_raw_fd()), // r1 = the map
        (0x00, 0, 0, 0, 0),               //
        (0x85, 0, 0, 0, 1),               // bpf_map_lookup_elem
        (0x15, 0, 0, 7, 0),               // if there is no listener, pass
        (0xbf, 7, 0, 0, 0),               // r7 = the listener
        (0xbf, 1, 6, 0, 0),               //
        (0xbf, 2, 7, 0, 0),               //
        (0xb7, 3, 0, 0, 0),               //
        (0x85, 0, 0, 0, 124),             // bpf_sk_assign, which refuses it for UDP
        (0xbf, 1, 7, 0, 0),               //
        (0x85, 0, 0, 0, 86),              // bpf_sk_release
        (0xb7, 0, 0, 0, 1),               // pass
        (0x95, 0, 0, 0, 0),               //
    ];
    let encode = |(code, destination, source, offset, immediate): (u8, u8, u8, i16, i32)| {
        [&[code, source << 4 | destination][..], offset.as_bytes(), immediate.as_bytes()].concat()
    };
    instructions.into_iter().flat_map(encode).collect()
}

/// In this thread's network namespace, for as long as the descriptors are open. An accepted
/// connection's local address has the port that was dialled.
pub fn catch_localhost(listener: &TcpListener) -> io::Result<[OwnedFd; 2]> {
    let (namespace, key, socket) =
        (File::open("/proc/thread-self/ns/net")?, 0_u32, u64::from(number(listener)));
    // SAFETY: the addresses are of a key, a value, instructions and a string that outlive the calls,
    // and each command but the update returns a new descriptor.
    unsafe {
        let open = |command, attributes: &[u32]| bpf(command, attributes).map(|fd| OwnedFd::from_raw_fd(fd));
        let map = open(CREATE_MAP, &[SOCKET_MAP, 4, 8, 1])?;
        bpf(UPDATE_MAP, [[number(&map), 0], address(&key), address(&socket)].as_flattened())?;
        let (code, mut load) = (program(&map), [0; 18]);
        let count = u32::try_from(code.len() / 8).expect("a few");
        load[..6].copy_from_slice(
            [[LOOKUP_PROGRAM, count], address(&code[..]), address(c"Apache-2.0")].as_flattened(),
        );
        load[17] = LOOKUP_HOOK;
        let program = open(LOAD_PROGRAM, &load)?;
        Ok([open(CREATE_LINK, &[number(&program), number(&namespace), LOOKUP_HOOK])?, map])
    }
}
