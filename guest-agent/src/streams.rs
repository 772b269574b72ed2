//! The guest's end of a process's standard streams, with their flow control.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use anyhow::{Result, ensure};
use rustix::buffer::spare_capacity;
use rustix::io::{Errno, ioctl_fionbio};
use rustix::net::{Shutdown, shutdown};
use smolder_proto::{
    Credit, Data, FlowControl, Position, SOCKET_CONNECTIONS, Stream, WINDOW, allowance, to_host,
};

use crate::connection::Outbox;

/// A stream that a process writes. The agent reads it only while the shim has given credit, so a slow
/// reader on the host fills the pipe and slows the process.
pub struct Output {
    process: u32,
    stream: Stream,
    /// Whether the shim wants the stream. If not, the bytes are read and discarded.
    is_connected: bool,
    /// `None` once the stream has ended.
    source: Option<OwnedFd>,
    /// The offset of the next byte to send.
    sent: u64,
    /// The offset up to which the shim has given credit.
    limit: u64,
}

impl Output {
    pub fn new(process: u32, stream: Stream, source: OwnedFd) -> Result<Self> {
        ioctl_fionbio(&source, true)?;
        // The shim has to open its end of a connection first.
        let limit = if SOCKET_CONNECTIONS.contains(&process) { 0 } else { WINDOW };
        Ok(Self { process, stream, is_connected: true, source: Some(source), sent: 0, limit })
    }

    pub fn has_ended(&self) -> bool {
        self.source.is_none()
    }

    pub fn stream(&self) -> Stream {
        self.stream
    }

    /// Returns the descriptor to poll for reading, if the stream is open and has credit.
    pub fn poll_fd(&self) -> Option<BorrowedFd<'_>> {
        self.source.as_ref().filter(|_| self.sent < self.limit).map(AsFd::as_fd)
    }

    /// Resumes the stream at `position` under a new process ID. With no position, the stream is discarded.
    pub fn rebind(&mut self, process: u32, position: Option<&Position>) {
        self.process = process;
        self.is_connected = position.is_some();
        self.sent = position.map_or(0, |position| position.offset);
        self.limit = position.map_or(0, |position| position.delivered) + WINDOW;
    }

    /// Takes the shim's credit, if the credit is for this stream.
    pub fn credit(&mut self, credit: &Credit) {
        if credit.stream() == self.stream {
            self.limit = credit.delivered + WINDOW;
            if let Some(socket) = self.source.as_ref().filter(|_| credit.is_closed) {
                // The writer gets EPIPE, and the stream ends after the bytes that are queued.
                let _ = shutdown(socket, Shutdown::Read);
            }
        }
    }

    /// Sends what can be read without blocking, up to `reserve` bytes beyond the credit.
    pub fn pump(&mut self, outbox: &mut Outbox, reserve: u64) -> Result<()> {
        // A socket connection gets no reserve, because the shim drops data that arrives before its first credit.
        let reserve = if SOCKET_CONNECTIONS.contains(&self.process) { 0 } else { reserve };
        while let Some(source) = &self.source {
            let room = allowance(self.sent, self.limit + reserve);
            if room == 0 {
                break;
            }
            let mut bytes = Vec::with_capacity(room);
            match rustix::io::read(source, spare_capacity(&mut bytes)) {
                Err(Errno::AGAIN) => break,
                Ok(1..) => {}
                // A terminal ends with EIO. The empty message below tells the shim of the end.
                Ok(0) | Err(_) => self.source = None,
            }
            if !self.is_connected {
                break;
            }
            let data = Data { process: self.process, stream: self.stream.into(), offset: self.sent, bytes };
            self.sent += data.bytes.len() as u64;
            outbox.send(to_host::Kind::Data(data))?;
        }
        Ok(())
    }
}

/// The stream that a process reads.
pub struct Input {
    process: u32,
    /// `None` once the shim or the process has closed the stream.
    sink: Option<OwnedFd>,
    /// The bytes that have been received, and that the process has not taken yet.
    buffer: VecDeque<u8>,
    /// The offset of the next byte to receive.
    received: u64,
    /// Whether the shim has ended the stream.
    has_ended: bool,
    flow_control: FlowControl,
}

impl Input {
    pub fn new(process: u32, sink: OwnedFd) -> Result<Self> {
        ioctl_fionbio(&sink, true)?;
        Ok(Self {
            process,
            sink: Some(sink),
            buffer: VecDeque::new(),
            received: 0,
            has_ended: false,
            flow_control: FlowControl::default(),
        })
    }

    /// Returns the descriptor to poll for writing, if the stream is open and has bytes to deliver.
    pub fn poll_fd(&self) -> Option<BorrowedFd<'_>> {
        self.sink.as_ref().filter(|_| !self.buffer.is_empty()).map(AsFd::as_fd)
    }

    /// Resumes the stream at `position` under a new process ID. Buffered bytes are still delivered.
    pub fn rebind(&mut self, process: u32, position: &Position) {
        self.process = process;
        self.received = position.offset;
        self.has_ended |= position.ended;
        self.flow_control = FlowControl::after(self.delivered());
        if self.is_drained() {
            self.close();
        }
    }

    /// Buffers bytes from the shim, and delivers as many as the process takes.
    pub fn receive(&mut self, data: Data, outbox: &mut Outbox) -> Result<()> {
        ensure!(data.offset == self.received, "stdin jumped from byte {} to {}", self.received, data.offset);
        self.received += data.bytes.len() as u64;
        self.has_ended |= data.bytes.is_empty();
        self.buffer.extend(data.bytes);
        self.pump(outbox)
    }

    /// Writes what can be written without blocking, and sends the shim any credit that is due.
    pub fn pump(&mut self, outbox: &mut Outbox) -> Result<()> {
        while let Some(sink) = self.poll_fd() {
            match rustix::io::write(sink, self.buffer.as_slices().0) {
                Ok(written) => drop(self.buffer.drain(..written)),
                Err(Errno::AGAIN) => break,
                Err(_) => self.close(),
            }
        }
        if self.is_drained()
            && let Some(sink) = self.sink.take()
        {
            // Closing is not enough to end a socket's input, because the output has the socket open too.
            let _ = shutdown(sink, Shutdown::Write);
        }
        let delivered = self.delivered();
        let is_closed = self.is_closed();
        if self.flow_control.due(delivered) || is_closed {
            let credit = Credit { process: self.process, stream: Stream::Stdin.into(), delivered, is_closed };
            outbox.send(to_host::Kind::Credit(credit))?;
        }
        Ok(())
    }

    pub fn is_closed(&self) -> bool {
        self.sink.is_none()
    }

    /// Returns whether the stream has ended and all of it has been delivered.
    fn is_drained(&self) -> bool {
        self.has_ended && self.buffer.is_empty()
    }

    fn delivered(&self) -> u64 {
        self.received.saturating_sub(self.buffer.len() as u64)
    }

    /// Moves the buffered bytes to a new allocation, and frees the old one, which still holds delivered bytes.
    pub fn scrub(&mut self) {
        self.buffer = self.buffer.iter().copied().collect();
    }

    /// Stops delivering. The caller must do this on a hang-up, because a terminal that no process has open
    /// is always ready for `poll` and never takes a byte.
    pub fn close(&mut self) {
        self.sink = None;
    }
}
