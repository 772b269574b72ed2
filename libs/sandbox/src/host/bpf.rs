//! An eBPF socket lookup that gives one listener every TCP connection to 127.0.0.1, whatever its port.

use std::fs::File;
use std::io;
use std::net::{Ipv4Addr, TcpListener};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use smolder_bpf::asm::Register::{self, Fp, R0, R1, R2, R3, R6, R7};
use smolder_bpf::asm::{Assembler, Condition, Helper, Size};
use smolder_bpf::{Map, Program, ProgramType};

/// The offset of `local_ip4` in the program's context, `struct bpf_sk_lookup`.
const LOCAL_IP4: i16 = 40;
/// The result that lets the lookup continue, with the assigned socket if there is one.
const SK_PASS: i32 = 1;

/// Assembles the program, which assigns the socket at index 0 of `sockets`.
fn assemble(sockets: &Map<u32, u64>) -> Vec<u8> {
    const CONTEXT: Register = R6;
    const LISTENER: Register = R7;
    const KEY_SLOT: i16 = -4;

    let localhost = i32::from_ne_bytes(Ipv4Addr::LOCALHOST.octets());
    let mut asm = Assembler::new();
    let pass = asm.new_label();

    asm.mov(CONTEXT, R1);
    asm.load(Size::U32, R2, CONTEXT, LOCAL_IP4);
    asm.jump32_if(R2, Condition::NotEqual, localhost, pass);

    asm.store(Size::U32, Fp, KEY_SLOT, 0);
    asm.mov(R2, Fp);
    asm.add(R2, i32::from(KEY_SLOT));
    asm.load_map(R1, sockets);
    asm.call(Helper::MapLookupElem);
    asm.jump_if(R0, Condition::Equal, 0, pass);
    asm.mov(LISTENER, R0);

    // The kernel refuses to assign a TCP listener to a UDP lookup, so the protocol needs no test.
    asm.mov(R1, CONTEXT);
    asm.mov(R2, LISTENER);
    asm.mov(R3, 0);
    asm.call(Helper::SkAssign);
    asm.mov(R1, LISTENER);
    asm.call(Helper::SkRelease);

    asm.bind(pass);
    asm.mov(R0, SK_PASS);
    asm.exit();
    asm.finish()
}

/// Steers every TCP connection to 127.0.0.1 in this thread's network namespace to `listener`, until
/// the returned link and map are dropped.
///
/// The local address of an accepted connection has the port that the client connected to.
pub fn catch_localhost(listener: &TcpListener) -> io::Result<(OwnedFd, Map<u32, u64>)> {
    let sockets = Map::sockmap(1)?;
    sockets.insert(&0, &listener.as_raw_fd().cast_unsigned().into())?;
    let program = Program::load(ProgramType::SkLookup, &assemble(&sockets), c"Apache-2.0")?;
    let namespace = File::open("/proc/thread-self/ns/net")?;
    let link = program.link(Some(namespace.as_fd()))?;
    Ok((link, sockets))
}
