//! The guest's end of a process's standard streams.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use anyhow::{Result, ensure};
use rustix::buffer::spare_capacity;
use rustix::io::{Errno, ioctl_fionbio};
use smolder_proto::{Credit, Data, FlowControl, Position, Stream, WINDOW, allowance, to_host};

use crate::link::Link;

/// What a process writes. It is read only while the shim has room, so a full pipe slows the writer.
pub struct Output {
    process: u32,
    pub stream: Stream,
    /// Otherwise it is discarded.
    is_connected: bool,
    /// `None` once it has ended.
    source: Option<OwnedFd>,
    sent: u64,
    limit: u64,
}

impl Output {
    pub fn new(process: u32, stream: Stream, source: OwnedFd) -> Result<Self> {
        ioctl_fionbio(&source, true)?;
        Ok(Self { process, stream, is_connected: true, source: Some(source), sent: 0, limit: WINDOW })
    }

    pub fn awaited(&self) -> Option<BorrowedFd<'_>> {
        self.source.as_ref().filter(|_| self.sent < self.limit).map(AsFd::as_fd)
    }

    pub fn go_on(&mut self, process: u32, at: Option<&Position>) {
        let (sent, delivered) = at.map_or((0, 0), |at| (at.offset, at.delivered));
        (self.process, self.is_connected, self.sent, self.limit) =
            (process, at.is_some(), sent, delivered + WINDOW);
    }

    pub fn credit(&mut self, credit: &Credit) {
        if credit.stream() == self.stream {
            self.limit = credit.delivered + WINDOW;
        }
    }

    /// Sends what is there to read, as far as the credit and `reserve` go.
    pub fn pump(&mut self, link: &mut Link, reserve: u64) -> Result<()> {
        while let (Some(source), room @ 1..) = (&self.source, allowance(self.sent, self.limit + reserve)) {
            let mut bytes = Vec::with_capacity(room);
            match rustix::io::read(source, spare_capacity(&mut bytes)) {
                Err(Errno::AGAIN) => break,
                Ok(1..) => {}
                // A terminal's end is EIO.
                Ok(0) | Err(_) => self.source = None,
            }
            if !self.is_connected {
                break;
            }
            let offset = self.sent;
            self.sent += bytes.len() as u64;
            link.send(to_host::Kind::Data(Data {
                process: self.process,
                stream: self.stream.into(),
                offset,
                bytes,
            }))?;
        }
        Ok(())
    }
}

/// What a process is to read.
pub struct Input {
    process: u32,
    /// `None` once either side has closed it.
    sink: Option<OwnedFd>,
    waiting: VecDeque<u8>,
    received: u64,
    ended: bool,
    crediting: FlowControl,
}

impl Input {
    pub fn new(process: u32, sink: OwnedFd) -> Result<Self> {
        ioctl_fionbio(&sink, true)?;
        let crediting = FlowControl::default();
        Ok(Self { process, sink: Some(sink), waiting: VecDeque::new(), received: 0, ended: false, crediting })
    }

    pub fn awaited(&self) -> Option<BorrowedFd<'_>> {
        self.sink.as_ref().filter(|_| !self.waiting.is_empty()).map(AsFd::as_fd)
    }

    /// What is waiting is still delivered.
    pub fn go_on(&mut self, process: u32, at: &Position) {
        (self.process, self.received, self.ended) = (process, at.offset, self.ended || at.ended);
        self.crediting = FlowControl::after(self.delivered());
        if self.ended && self.waiting.is_empty() {
            self.close();
        }
    }

    pub fn receive(&mut self, data: Data, link: &mut Link) -> Result<()> {
        ensure!(data.offset == self.received, "stdin jumped from byte {} to {}", self.received, data.offset);
        self.received += data.bytes.len() as u64;
        self.ended |= data.bytes.is_empty();
        self.waiting.extend(data.bytes);
        self.pump(link)
    }

    pub fn pump(&mut self, link: &mut Link) -> Result<()> {
        while let Some(sink) = self.awaited() {
            match rustix::io::write(sink, self.waiting.as_slices().0) {
                Ok(written) => drop(self.waiting.drain(..written)),
                Err(Errno::AGAIN) => break,
                Err(_) => self.sink = None,
            }
        }
        if let Some(sink) = self.sink.take_if(|_| self.ended && self.waiting.is_empty()) {
            // A socket is still open for its output.
            let _ = rustix::net::shutdown(sink, rustix::net::Shutdown::Write);
        }
        let delivered = self.delivered();
        if self.crediting.due(delivered) {
            link.send(to_host::Kind::Credit(Credit {
                process: self.process,
                stream: Stream::Stdin.into(),
                delivered,
            }))?;
        }
        Ok(())
    }

    fn delivered(&self) -> u64 {
        self.received.saturating_sub(self.waiting.len() as u64)
    }

    /// Frees the room in which delivered bytes still lie.
    pub fn scrub(&mut self) {
        self.waiting = self.waiting.iter().copied().collect();
    }

    /// A terminal that nobody has open is always ready for `poll` and never takes a byte.
    pub fn close(&mut self) {
        self.sink = None;
    }
}
