//! The direct connection: a vsock connection to the file server that does not pass through the shim.
//!
//! Every snapshot cuts it, and making it costs a round trip. So it is made only when the shares have been busy since
//! the last snapshot, and it is given up before the next. Each direction switches by itself: the requests after the
//! agent's `SWITCH`, and the replies after the server's answer to that.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use anyhow::{Result, ensure};
use rustix::buffer::spare_capacity;
use rustix::event::PollFlags;
use rustix::io::Errno;
use smolder_fuse::wire::Messages;

use crate::connection::MAX_WRITE_BYTES;

/// A connection, from when it is accepted until the server has left it again.
pub struct Direct {
    socket: OwnedFd,
    stage: Stage,
    outgoing: Vec<u8>,
    /// How many bytes of `outgoing` have been written.
    written: usize,
    replies: Messages,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Stage {
    /// The server has not said yet that it has the connection.
    Accepted,
    /// Requests are sent on this connection, but replies still arrive on the link.
    Opening,
    /// Both requests and replies use this connection.
    Open,
    /// Requests are sent on the link again, but replies still arrive on this connection.
    Closing,
}

impl Direct {
    /// Takes an accepted socket that does not block.
    pub fn new(socket: OwnedFd) -> Self {
        Self {
            socket,
            stage: Stage::Accepted,
            outgoing: Vec::new(),
            written: 0,
            replies: Messages::default(),
        }
    }

    pub fn stage(&self) -> Stage {
        self.stage
    }

    pub fn set_stage(&mut self, stage: Stage) {
        self.stage = stage;
    }

    pub fn carries_requests(&self) -> bool {
        matches!(self.stage, Stage::Opening | Stage::Open)
    }

    /// Returns the received replies, if the replies take this connection.
    pub fn replies(&mut self) -> Option<&mut Messages> {
        matches!(self.stage, Stage::Open | Stage::Closing).then_some(&mut self.replies)
    }

    pub fn has_unsent_bytes(&self) -> bool {
        !self.outgoing.is_empty()
    }

    /// Returns the socket with the events to poll it for.
    pub fn interest(&self) -> (BorrowedFd<'_>, PollFlags) {
        let mut flags = PollFlags::empty();
        flags.set(PollFlags::IN, self.stage != Stage::Opening);
        flags.set(PollFlags::OUT, self.has_unsent_bytes());
        (self.socket.as_fd(), flags)
    }

    /// Reads the byte with which the server says that it has the connection. Returns false if it never will.
    pub fn receive_greeting(&self) -> bool {
        rustix::io::read(&self.socket, &mut [0]) == Ok(1)
    }

    /// Queues a request, and writes as much as the socket takes.
    pub fn send(&mut self, request: &[u8]) -> Result<()> {
        self.outgoing.extend_from_slice(request);
        self.flush()
    }

    /// Writes as many queued bytes as the socket takes.
    pub fn flush(&mut self) -> Result<()> {
        while let Some(chunk) = self.outgoing[self.written..].chunks(MAX_WRITE_BYTES).next() {
            match rustix::io::write(&self.socket, chunk) {
                Err(Errno::AGAIN) => return Ok(()),
                written => self.written += written?,
            }
        }
        self.outgoing.clear();
        self.written = 0;
        Ok(())
    }

    /// Reads what has arrived.
    pub fn receive(&mut self) -> Result<()> {
        match rustix::io::read(&self.socket, spare_capacity(self.replies.receive_buffer())) {
            Err(Errno::AGAIN) => {}
            length => ensure!(length? > 0, "the file server has closed its connection"),
        }
        Ok(())
    }
}
