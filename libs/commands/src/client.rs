//! The server's end of one connection.

use std::io::{self, ErrorKind, Write};
use std::os::unix::net::UnixStream;

use prost::Message;
use rustix::buffer::spare_capacity;
use rustix::event::PollFlags;
use rustix::io::Errno;
use smolder_proto::Frames;
use smolder_proto::commands::event::Kind;
use smolder_proto::commands::{Empty, Event};

use crate::failure::{Context, Result};
use crate::poller::{Poller, Ready};

/// A connection, with the bytes that it has received and the events that it has yet to send.
pub struct Client {
    socket: UnixStream,
    received: Frames,
    unsent: Vec<u8>,
    is_gone: bool,
}

impl Client {
    /// Makes a client none of whose methods block.
    pub fn new(socket: UnixStream) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        Ok(Self { socket, received: Frames::default(), unsent: Vec::new(), is_gone: false })
    }

    /// Makes [`Self::receive`] and [`Self::flush`] wait, for a client that has a thread of its own.
    pub fn set_blocking(&self) -> io::Result<()> {
        self.socket.set_nonblocking(false)
    }

    pub fn is_gone(&self) -> bool {
        self.is_gone
    }

    pub fn unsent_bytes(&self) -> usize {
        self.unsent.len()
    }

    /// Returns the next message, or `None` if it has not arrived yet or the client is gone.
    pub fn receive<M: Message + Default>(&mut self) -> Option<M> {
        while !self.is_gone {
            match self.received.take() {
                Ok(Some(message)) => return Some(message),
                Ok(None) => {
                    match rustix::io::read(&self.socket, spare_capacity(self.received.receive_buffer())) {
                        Ok(1..) | Err(Errno::INTR) => {}
                        Err(Errno::AGAIN) => break,
                        Ok(0) | Err(_) => self.is_gone = true,
                    }
                }
                Err(_) => self.is_gone = true,
            }
        }
        None
    }

    /// Queues an event for the next [`Self::flush`].
    pub fn send(&mut self, kind: Kind) {
        self.is_gone |= smolder_proto::encode(&Event { kind: Some(kind) }, &mut self.unsent).is_err();
    }

    /// Sends an event at once, and fails if the client is gone.
    pub fn send_now(&mut self, kind: Kind) -> Result<()> {
        self.send(kind);
        self.flush();
        if self.is_gone { Err(Errno::PIPE).context("answer") } else { Ok(()) }
    }

    /// Sends the last event.
    pub fn finish(&mut self, outcome: Result<()>) {
        self.send(outcome.map_or_else(Kind::Failure, |()| Kind::Done(Empty {})));
        self.flush();
    }

    /// Writes as many of the queued bytes as the socket takes.
    pub fn flush(&mut self) {
        while !self.unsent.is_empty() && !self.is_gone {
            match self.socket.write(&self.unsent) {
                Ok(written) => drop(self.unsent.drain(..written)),
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(error) => self.is_gone = error.kind() != ErrorKind::Interrupted,
            }
        }
    }

    pub fn register<'a>(&'a self, poller: &mut Poller<'a>) {
        let flags = if self.unsent.is_empty() { PollFlags::IN } else { PollFlags::IN | PollFlags::OUT };
        poller.add(&self.socket, flags);
    }

    pub fn is_ready(&self, ready: &Ready) -> bool {
        ready.has(&self.socket)
    }

    /// For a client whose request has been read: sends what is queued, and notices if the client has left.
    pub fn advance(&mut self, ready: &Ready) {
        if self.is_ready(ready) {
            self.receive::<Empty>();
            self.flush();
        }
    }
}

/// The clients that have had their last event queued. Each is kept until that event has been sent.
#[derive(Default)]
pub struct Closing(Vec<Client>);

impl Closing {
    pub fn finish(&mut self, mut client: Client, outcome: Result<()>) {
        client.finish(outcome);
        if client.unsent_bytes() > 0 && !client.is_gone {
            self.0.push(client);
        }
    }

    pub fn register<'a>(&'a self, poller: &mut Poller<'a>) {
        self.0.iter().for_each(|client| client.register(poller));
    }

    pub fn advance(&mut self, ready: &Ready) {
        self.0.iter_mut().for_each(|client| client.advance(ready));
        self.0.retain(|client| client.unsent_bytes() > 0 && !client.is_gone);
    }
}
