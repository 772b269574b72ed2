//! The agent's connection to the shim.
//!
//! The agent is the side that connects, because a snapshot resets all vsock connections and only the guest
//! knows when it has handled that reset. A connection from the host could come too early and be cut. This
//! way the guest also has no listening port that a container could connect to.

use std::collections::VecDeque;
use std::fs::File;
use std::io::Write;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use anyhow::Result;
use rustix::buffer::spare_capacity;
use rustix::io::Errno;
use rustix::net::RecvFlags;
use smolder_proto::{
    Failure, Frames, Hello, Reply, Request, Response, ToGuest, ToHost, reply, request, to_guest, to_host,
};

use crate::error::Gone;
use crate::sys;

/// The most bytes in one write. Linux splits a packet of about 32 KiB or more over several buffers. If the
/// shim's socket fills between two of those buffers, Firecracker forgets that it has delivered the first,
/// and delivers it again.
pub const MAX_WRITE_BYTES: usize = 28 << 10;
/// The most reads in one look-ahead, so that a shim that keeps sending cannot hold the agent there.
const MAX_LOOK_AHEAD_READS: usize = 64;
const CONNECT_RETRY_INTERVAL: Duration = Duration::from_millis(100);

/// Encoded messages that wait to be sent to the shim.
#[derive(Default)]
pub struct Outbox(Vec<u8>);

impl Outbox {
    pub fn send(&mut self, kind: to_host::Kind) -> Result<()> {
        Ok(smolder_proto::encode(&ToHost { kind: Some(kind) }, &mut self.0)?)
    }

    pub fn append(&mut self, other: Self) {
        self.0.extend(other.0);
    }
}

/// The connection to the shim, which renews itself when a snapshot has cut it.
pub struct Connection {
    socket: File,
    incoming: Frames,
    /// Messages that a look-ahead has decoded. They come before those in `incoming`.
    read_ahead: VecDeque<ToGuest>,
    /// Set when a read has met the end of the connection.
    has_ended: bool,
    outbox: Outbox,
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Connection {
    /// Connects to the shim, and queues the Hello.
    pub fn connect() -> Result<Self> {
        // The shim listens before it lets the guest run. If it does not, it is about to end the guest.
        let socket = loop {
            match sys::connect_to_host(smolder_proto::PORT) {
                Ok(socket) => break socket,
                Err(_) => std::thread::sleep(CONNECT_RETRY_INTERVAL),
            }
        };
        let mut connection = Self::new(socket);
        connection.send(to_host::Kind::Hello(Hello { version: smolder_proto::VERSION }))?;
        Ok(connection)
    }

    fn new(socket: OwnedFd) -> Self {
        Self {
            socket: socket.into(),
            incoming: Frames::default(),
            read_ahead: VecDeque::new(),
            has_ended: false,
            outbox: Outbox::default(),
        }
    }

    /// Queues a message for the next [`Self::flush`].
    pub fn send(&mut self, kind: to_host::Kind) -> Result<()> {
        self.outbox.send(kind)
    }

    /// Returns the messages that the next [`Self::flush`] writes.
    pub fn outbox(&mut self) -> &mut Outbox {
        &mut self.outbox
    }

    /// Queues the reply to a request.
    pub fn reply(&mut self, request_id: u64, result: Result<Response>) -> Result<()> {
        let result = match result {
            Ok(response) => reply::Result::Response(Box::new(response)),
            Err(error) => {
                reply::Result::Failure(Failure { message: format!("{error:#}"), gone: error.is::<Gone>() })
            }
        };
        self.send(to_host::Kind::Reply(Reply { id: request_id, result: Some(result) }))
    }

    /// Writes the queued messages. This blocks only briefly: flow control bounds what the agent can send,
    /// so the shim always reads.
    pub fn flush(&mut self) {
        // A write error is ignored, because the next read finds the connection broken.
        let _ = self.outbox.0.chunks(MAX_WRITE_BYTES).try_for_each(|chunk| self.socket.write_all(chunk));
        self.outbox.0.clear();
    }

    /// Reads what has arrived, and returns whether there was anything. Never blocks.
    ///
    /// The caller must then call [`Self::next_message`] until it returns `None`, since `poll` does not
    /// report the messages that are already buffered.
    pub fn read(&mut self) -> bool {
        let buffer = spare_capacity(self.incoming.receive_buffer());
        match rustix::net::recv(&self.socket, buffer, RecvFlags::DONTWAIT) {
            Ok((1.., _)) => return true,
            Err(Errno::AGAIN | Errno::INTR) => {}
            // A socket may report its error only once, so the end must be remembered.
            Ok((0, _)) | Err(_) => self.has_ended = true,
        }
        false
    }

    pub fn has_ended(&self) -> bool {
        self.has_ended
    }

    /// Returns the next whole message that has been read. After the last message of a connection that has ended, this
    /// connects again.
    pub fn next_message(&mut self) -> Result<Option<ToGuest>> {
        if let Some(message) = self.read_ahead.pop_front() {
            return Ok(Some(message));
        }
        let message = self.incoming.take()?;
        if message.is_none() && self.has_ended {
            *self = Self::connect()?;
        }
        Ok(message)
    }

    /// Takes the data and the credit that have arrived for `process`. Never blocks, and leaves every other message for
    /// [`Self::next_message`].
    pub fn take_stream_messages(&mut self, process: u32) -> Result<VecDeque<ToGuest>> {
        self.look_ahead()?;
        let (taken, left) = self.read_ahead.drain(..).partition(|message| match &message.kind {
            Some(to_guest::Kind::Data(data)) => data.process == process,
            Some(to_guest::Kind::Credit(credit)) => credit.process == process,
            _ => false,
        });
        self.read_ahead = left;
        Ok(taken)
    }

    /// Returns whether a Forget for `process` has arrived and is still to be handled. Never blocks, and
    /// leaves every message for [`Self::next_message`].
    pub fn has_forget_for(&mut self, process: u32) -> Result<bool> {
        self.look_ahead()?;
        Ok(self.read_ahead.iter().any(|message| match &message.kind {
            Some(to_guest::Kind::Request(Request { kind: Some(request::Kind::Forget(forget)), .. })) => {
                forget.process == process
            }
            _ => false,
        }))
    }

    /// Moves every message that can be read without blocking to `read_ahead`.
    fn look_ahead(&mut self) -> Result<()> {
        self.decode_buffered()?;
        for _ in 0..MAX_LOOK_AHEAD_READS {
            if !self.read() {
                break;
            }
            self.decode_buffered()?;
        }
        Ok(())
    }

    fn decode_buffered(&mut self) -> Result<()> {
        while let Some(message) = self.incoming.take()? {
            self.read_ahead.push_back(message);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixStream;

    use smolder_proto::{Data, Forget, MAX_DATA_BYTES, Process, Signal};

    use super::*;

    fn connected() -> (Connection, UnixStream) {
        let (agent, shim) = UnixStream::pair().unwrap();
        (Connection::new(agent.into()), shim)
    }

    fn request(kind: request::Kind) -> ToGuest {
        ToGuest { kind: Some(to_guest::Kind::Request(Request { kind: Some(kind), ..Request::default() })) }
    }

    fn exec(id: u32) -> ToGuest {
        request(request::Kind::Exec(Box::new(Process { id, ..Process::default() })))
    }

    fn kill(process: u32) -> ToGuest {
        request(request::Kind::Signal(Signal { process, signal: libc::SIGKILL, all: false }))
    }

    fn forget(process: u32) -> ToGuest {
        request(request::Kind::Forget(Forget { process }))
    }

    fn wire(messages: &[ToGuest]) -> Vec<u8> {
        let mut bytes = Vec::new();
        for message in messages {
            smolder_proto::encode(message, &mut bytes).unwrap();
        }
        bytes
    }

    fn drain(connection: &mut Connection) -> Vec<ToGuest> {
        std::iter::from_fn(|| connection.next_message().unwrap()).collect()
    }

    #[test]
    fn a_forget_in_the_same_read_is_found_and_kept() {
        let (mut connection, mut shim) = connected();
        shim.write_all(&wire(&[exec(7), kill(7), forget(7), exec(8)])).unwrap();
        assert!(connection.read());
        assert_eq!(connection.next_message().unwrap(), Some(exec(7)));
        assert!(connection.has_forget_for(7).unwrap());
        assert!(!connection.has_forget_for(8).unwrap());
        assert_eq!(drain(&mut connection), [kill(7), forget(7), exec(8)]);
    }

    #[test]
    fn a_forget_behind_several_reads_of_input_is_found() {
        let (mut connection, mut shim) = connected();
        let data = Data { bytes: vec![1; MAX_DATA_BYTES], ..Data::default() };
        let mut messages = vec![ToGuest { kind: Some(to_guest::Kind::Data(data)) }; 4];
        messages.push(forget(7));
        shim.write_all(&wire(&messages)).unwrap();
        assert!(connection.has_forget_for(7).unwrap());
        assert_eq!(drain(&mut connection), messages);
    }

    #[test]
    fn taking_one_process_s_messages_leaves_the_others_in_order() {
        let (mut connection, mut shim) = connected();
        let data =
            |process| ToGuest { kind: Some(to_guest::Kind::Data(Data { process, ..Data::default() })) };
        shim.write_all(&wire(&[data(7), kill(8), data(8), exec(9)])).unwrap();
        assert_eq!(connection.take_stream_messages(8).unwrap(), [data(8)]);
        assert!(!connection.read());
        assert_eq!(drain(&mut connection), [data(7), kill(8), exec(9)]);
    }

    #[test]
    fn looking_ahead_does_not_wait_for_the_rest_of_a_message() {
        let (mut connection, mut shim) = connected();
        assert!(!connection.has_forget_for(7).unwrap());
        let bytes = wire(&[forget(7)]);
        shim.write_all(&bytes[..5]).unwrap();
        assert!(!connection.has_forget_for(7).unwrap());
        assert_eq!(drain(&mut connection), []);
        shim.write_all(&bytes[5..]).unwrap();
        assert!(connection.read());
        assert_eq!(drain(&mut connection), [forget(7)]);
    }
}
