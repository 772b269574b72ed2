//! The connection to the shim.
//!
//! The agent is the one to connect, because only the guest knows when it has handled the reset
//! that a snapshot sends to all its vsock connections. A connection made from outside could be
//! made too early and be cut by it. It also leaves no port open for a container to call.

use std::fs::File;
use std::io::Write;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use anyhow::Result;
use rustix::buffer::spare_capacity;
use smolder_proto::{Frames, Hello, ToGuest, ToHost, to_host};

use crate::sys;

/// Linux puts a packet of about 32 KiB or more in several buffers. If the shim's socket fills between
/// two of those, Firecracker forgets that it has passed on the first, and passes it on again.
const MAX_WRITE: usize = 28 << 10;

pub struct Link {
    socket: File,
    frames: Frames,
    outgoing: Vec<u8>,
}

impl Link {
    pub fn connect() -> Result<Self> {
        // The shim listens before it lets the guest run. If it does not, it is about to end the guest.
        let socket = loop {
            match sys::connect_to_host(smolder_proto::PORT) {
                Ok(socket) => break socket.into(),
                Err(_) => std::thread::sleep(Duration::from_millis(100)),
            }
        };
        let mut link = Self { socket, frames: Frames::default(), outgoing: Vec::new() };
        link.send(to_host::Kind::Hello(Hello { version: smolder_proto::VERSION }))?;
        Ok(link)
    }

    pub fn socket(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }

    /// Queues a message for the next [`Self::flush`].
    pub fn send(&mut self, kind: to_host::Kind) -> Result<()> {
        Ok(smolder_proto::encode(&ToHost { kind: Some(kind) }, &mut self.outgoing)?)
    }

    /// Blocks only briefly: the shim always reads, since credit bounds what can come.
    pub fn flush(&mut self) {
        // A broken connection shows on the next read.
        let _ = self.outgoing.chunks(MAX_WRITE).try_for_each(|part| self.socket.write_all(part));
        self.outgoing.clear();
    }

    /// Reads what has arrived, or connects anew if the connection has ended.
    pub fn fill(&mut self) -> Result<()> {
        if !matches!(rustix::io::read(&self.socket, spare_capacity(self.frames.space())), Ok(1..)) {
            *self = Self::connect()?;
        }
        Ok(())
    }

    pub fn next(&mut self) -> Result<Option<ToGuest>> {
        Ok(self.frames.take()?)
    }
}
