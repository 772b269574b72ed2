//! A worker's end of its socket, on which it takes requests and sends replies.

use std::io::Write;
use std::os::unix::net::UnixStream;

use anyhow::Result;
use rustix::buffer::spare_capacity;
use smolder_proto::{Failure, Frames, FsRequest, Reply, Response, encode, reply};

pub struct Requests<'a> {
    socket: &'a UnixStream,
    incoming: Frames,
}

impl<'a> Requests<'a> {
    pub fn new(socket: &'a UnixStream) -> Self {
        Self { socket, incoming: Frames::default() }
    }

    /// Reads from the socket once, and has `handle` answer the request if all of it has arrived. Returns false when
    /// the agent has closed the socket.
    pub fn serve_next(&mut self, handle: impl FnOnce(FsRequest) -> Result<Response>) -> Result<bool> {
        if !matches!(rustix::io::read(self.socket, spare_capacity(self.incoming.receive_buffer())), Ok(1..)) {
            return Ok(false);
        }
        if let Some(request) = self.incoming.take()? {
            self.socket.write_all(&encode_reply(handle(request))?)?;
            // The buffer has held the contents of files, and freeing the buffer zeroes it.
            self.incoming = Frames::default();
        }
        Ok(true)
    }
}

/// Encodes the outcome of a request. A response that is too large for a frame becomes a failure.
pub fn encode_reply(outcome: Result<Response>) -> Result<Vec<u8>> {
    let frame = |result| -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        encode(&Reply { id: 0, result: Some(result) }, &mut bytes)?;
        Ok(bytes)
    };
    outcome.and_then(|response| frame(reply::Result::Response(Box::new(response)))).or_else(|error| {
        frame(reply::Result::Failure(Failure { message: format!("{error:#}"), gone: false }))
    })
}
