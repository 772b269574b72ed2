//! An eBPF socket lookup that gives one listener every TCP connection to 127.0.0.1, whatever its port.

use std::fs::File;
use std::io;
use std::net::{Ipv4Addr, TcpListener};
use std::os::fd::{AsRawFd, OwnedFd};

use smolder_bpf::{Hook, Instruction, Map, Program, encode};

fn program(map: &Map<u32, u64>) -> Vec<u8> {
    let localhost = i32::from_ne_bytes(Ipv4Addr::LOCALHOST.octets());
    let [load, rest_of_load] = map.load_into(1);
    let instructions: [Instruction; 19] = [
        (0xbf, 6, 1, 0, 0),          // r6 = the lookup
        (0x61, 2, 6, 40, 0),         // r2 = its local IPv4 address
        (0x56, 2, 0, 14, localhost), // if that is another, pass
        (0x62, 10, 0, -4, 0),        // key = 0
        (0xbf, 2, 10, 0, 0),         // r2 = &key
        (0x07, 2, 0, 0, -4),         //
        load,                        // r1 = the map
        rest_of_load,                //
        (0x85, 0, 0, 0, 1),          // bpf_map_lookup_elem
        (0x15, 0, 0, 7, 0),          // if there is no listener, pass
        (0xbf, 7, 0, 0, 0),          // r7 = the listener
        (0xbf, 1, 6, 0, 0),          //
        (0xbf, 2, 7, 0, 0),          //
        (0xb7, 3, 0, 0, 0),          //
        (0x85, 0, 0, 0, 124),        // bpf_sk_assign, which refuses it for UDP
        (0xbf, 1, 7, 0, 0),          //
        (0x85, 0, 0, 0, 86),         // bpf_sk_release
        (0xb7, 0, 0, 0, 1),          // pass
        (0x95, 0, 0, 0, 0),          //
    ];
    encode(instructions)
}

/// In this thread's network namespace, for as long as the descriptors are open. An accepted
/// connection's local address has the port that was dialled.
pub fn catch_localhost(listener: &TcpListener) -> io::Result<(OwnedFd, Map<u32, u64>)> {
    let map = Map::sockets(1)?;
    map.insert(&0, &listener.as_raw_fd().cast_unsigned().into())?;
    let program = Program::load(Hook::SOCKET_LOOKUP, 0, &program(&map), c"Apache-2.0")?;
    Ok((program.link(Some(&File::open("/proc/thread-self/ns/net")?))?, map))
}
