//! An eBPF socket lookup that gives a socket what is sent to another address or port than its own.

use std::fs::File;
use std::io;
use std::net::Ipv4Addr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use crate::asm::Register::{self, Fp, R0, R1, R2, R3, R6, R7};
use crate::asm::{Assembler, Condition, Helper, Size};
use crate::{Map, Program, ProgramType};

/// The offset of `local_ip4` in the program's context, `struct bpf_sk_lookup`.
const LOCAL_IP4: i16 = 40;
/// The offset of `local_port` in that context.
const LOCAL_PORT: i16 = 60;
/// The result that lets the lookup continue, with the assigned socket if there is one.
const SK_PASS: i32 = 1;

/// Assembles the program, which assigns the socket at index 0 of `sockets`.
fn assemble(sockets: &Map<u32, u64>, address: Ipv4Addr, port: Option<u16>) -> Vec<u8> {
    const CONTEXT: Register = R6;
    const SOCKET: Register = R7;
    const KEY_SLOT: i16 = -4;

    let mut asm = Assembler::new();
    let pass = asm.new_label();

    asm.mov(CONTEXT, R1);
    asm.load(Size::U32, R2, CONTEXT, LOCAL_IP4);
    asm.jump32_if(R2, Condition::NotEqual, i32::from_ne_bytes(address.octets()), pass);
    if let Some(port) = port {
        asm.load(Size::U32, R2, CONTEXT, LOCAL_PORT);
        asm.jump32_if(R2, Condition::NotEqual, i32::from(port), pass);
    }

    asm.store(Size::U32, Fp, KEY_SLOT, 0);
    asm.mov(R2, Fp);
    asm.add(R2, i32::from(KEY_SLOT));
    asm.load_map(R1, sockets);
    asm.call(Helper::MapLookupElem);
    asm.jump_if(R0, Condition::Equal, 0, pass);
    asm.mov(SOCKET, R0);

    // The kernel refuses to assign a socket to a lookup of another protocol, so the protocol needs no test.
    asm.mov(R1, CONTEXT);
    asm.mov(R2, SOCKET);
    asm.mov(R3, 0);
    asm.call(Helper::SkAssign);
    asm.mov(R1, SOCKET);
    asm.call(Helper::SkRelease);

    asm.bind(pass);
    asm.mov(R0, SK_PASS);
    asm.exit();
    asm.finish()
}

/// An attached socket lookup. Dropping it detaches it.
pub struct SocketLookup {
    _link: OwnedFd,
    _sockets: Map<u32, u64>,
}

impl SocketLookup {
    /// Steers the connections or datagrams for `address` in this thread's network namespace to `socket`. With no `port`,
    /// that applies to all ports, and the local address of an accepted connection has the port that the client chose.
    pub fn attach(socket: BorrowedFd, address: Ipv4Addr, port: Option<u16>) -> io::Result<Self> {
        let sockets = Map::sockmap(1)?;
        sockets.insert(&0, &socket.as_raw_fd().cast_unsigned().into())?;
        let program =
            Program::load(ProgramType::SkLookup, &assemble(&sockets, address, port), c"Apache-2.0")?;
        let namespace = File::open("/proc/thread-self/ns/net")?;
        Ok(Self { _link: program.link(Some(namespace.as_fd()))?, _sockets: sockets })
    }
}
