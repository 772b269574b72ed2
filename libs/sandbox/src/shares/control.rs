//! The sandbox's end of the file server's control socket.

use std::fs::File;
use std::io;

use smolder_fuse::control::{self, Kind};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader, Interest};
use tokio::net::UnixStream;
use tokio::sync::{mpsc, oneshot};

use crate::text::printable;

/// What the server sends is bounded, because its guest may have taken it over.
pub(super) const MAX_LINE_BYTES: u64 = 8192;

/// Sends control messages to a file server. The messages of all clones are carried out one at a time, in order.
#[derive(Clone)]
pub(super) struct ControlClient(mpsc::UnboundedSender<(Kind, File, oneshot::Sender<io::Result<()>>)>);

impl ControlClient {
    /// Starts the task that owns `socket`. It runs until the last clone is dropped.
    pub fn new(socket: UnixStream) -> Self {
        let (sender, mut calls) = mpsc::unbounded_channel();
        let client = Self(sender);
        tokio::spawn(async move {
            let mut socket = BufReader::new(socket);
            while let Some((kind, file, reply)) = calls.recv().await {
                let _ = reply.send(call(&mut socket, kind, file).await);
            }
        });
        client
    }

    /// Sends a message with `file`, and waits for its answer. If the future is dropped, the server still carries the
    /// message out.
    pub async fn call(&self, kind: Kind, file: &File) -> io::Result<()> {
        let (reply, result) = oneshot::channel();
        let _ = self.0.send((kind, file.try_clone()?, reply));
        result.await.expect("the task runs as long as a client exists")
    }
}

/// Sends one control message.
pub(super) async fn send(socket: &UnixStream, kind: Kind, file: Option<&File>) -> io::Result<()> {
    socket.async_io(Interest::WRITABLE, || control::send(socket, kind, file)).await
}

async fn call(socket: &mut BufReader<UnixStream>, kind: Kind, file: File) -> io::Result<()> {
    send(socket.get_ref(), kind, Some(&file)).await?;
    let mut line = String::new();
    socket.take(MAX_LINE_BYTES).read_line(&mut line).await?;
    match line.strip_suffix('\n') {
        Some("") => Ok(()),
        Some(error) => {
            let (errno, text) = error.split_once(' ').unwrap_or_default();
            let kind = io::Error::from_raw_os_error(errno.parse().unwrap_or(0)).kind();
            Err(io::Error::new(kind, printable(text)))
        }
        None => Err(io::Error::other("the file server has ended")),
    }
}
