//! The byte streams between a server and its client.
//!
//! The main stream lasts as long as the session. A client can also get a *direct connection*, which no other process
//! relays, but which every snapshot cuts. With the request `SWITCH`, the client says that its later requests take the
//! other stream. The server then sends its remaining replies and [`Notice::Switched`], and switches too.

use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::os::fd::{AsFd, BorrowedFd};

use rustix::buffer::spare_capacity;

use crate::error::ProtocolError;
use crate::notice::Notice;
use crate::wire::Messages;

/// The streams of one session, of which one is in use.
pub struct Transport<'a> {
    requests: &'a File,
    replies: &'a File,
    direct: Direct,
    /// The client has switched, and the server does so once its replies are sent.
    is_switch_due: bool,
}

enum Direct {
    None,
    /// The client has not switched to the connection yet.
    Ready(File),
    InUse(File),
}

impl<'a> Transport<'a> {
    pub fn new(requests: &'a File, replies: &'a File) -> Self {
        Self { requests, replies, direct: Direct::None, is_switch_due: false }
    }

    pub fn requests(&self) -> BorrowedFd<'_> {
        if let Direct::InUse(direct) = &self.direct { direct.as_fd() } else { self.requests.as_fd() }
    }

    pub fn replies(&self) -> &File {
        if let Direct::InUse(direct) = &self.direct { direct } else { self.replies }
    }

    /// Returns whether [`Self::send`] has something to write even if there are no replies.
    pub fn is_switch_due(&self) -> bool {
        self.is_switch_due
    }

    /// Takes a new direct connection, which must not block, and tells the client that it may switch.
    pub fn add_direct(&mut self, mut direct: File) -> io::Result<()> {
        if matches!(self.direct, Direct::InUse(_)) || self.is_switch_due {
            return Err(ProtocolError::Switch.into());
        }
        direct.write_all(&[0])?;
        self.direct = Direct::Ready(direct);
        Ok(())
    }

    /// Carries out the request `SWITCH`.
    pub fn switch(&mut self) -> io::Result<()> {
        if matches!(self.direct, Direct::None) {
            return Err(ProtocolError::Switch.into());
        }
        self.is_switch_due = true;
        Ok(())
    }

    /// Reads once from the client. Returns false at the end of the main stream.
    pub fn receive(&mut self, input: &mut Messages) -> io::Result<bool> {
        let read = rustix::io::read(self.requests(), spare_capacity(input.receive_buffer()));
        if matches!(read, Ok(0) | Err(_)) && self.drop_broken_direct() {
            *input = Messages::default();
            return Ok(true);
        }
        Ok(read? > 0)
    }

    /// Writes as much of `output` as the stream takes. Returns whether all has been sent.
    pub fn send(&mut self, output: &mut Vec<u8>) -> io::Result<bool> {
        if !self.write(output)? {
            return Ok(false);
        }
        if self.is_switch_due {
            // The notice has so few bytes that a socket takes it whole or not at all.
            let mut notice = Vec::new();
            Notice::Switched.encode(&mut notice);
            if !self.write(&mut notice)? {
                return Ok(false);
            }
            self.is_switch_due = false;
            if let Direct::Ready(direct) = std::mem::replace(&mut self.direct, Direct::None) {
                self.direct = Direct::InUse(direct);
            }
        }
        Ok(true)
    }

    fn write(&mut self, bytes: &mut Vec<u8>) -> io::Result<bool> {
        while !bytes.is_empty() {
            match self.replies().write(bytes) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(false),
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(_) if self.drop_broken_direct() => bytes.clear(),
                written => drop(bytes.drain(..written?)),
            }
        }
        Ok(true)
    }

    /// Gives the direct connection up if it is in use, and returns whether it was. Only the end of the client's VM
    /// breaks that connection. The server stays, so that its owner reports the VM's end and not the server's.
    fn drop_broken_direct(&mut self) -> bool {
        let is_in_use = matches!(self.direct, Direct::InUse(_));
        if is_in_use {
            self.direct = Direct::None;
            self.is_switch_due = false;
        }
        is_in_use
    }
}
