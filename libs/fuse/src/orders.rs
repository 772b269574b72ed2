//! The stream socket on which a server's owner gives it orders.
//!
//! An order is a kind, a number and a file, since a confined server can open none. Its answer is a line
//! with that number, so an owner that gave up on one order can tell its answer from the next one's.

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::io::retry_on_intr;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags, recvmsg, sendmsg,
};

/// What is to be done with the file.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// Its content is replaced with the server's state.
    Save,
    /// It has all the gates from now on.
    Gate,
    /// It gets what the gates have refused since the last such order.
    Report,
    /// The client loses what it has of the mount that it is on.
    Withdraw,
}

pub type ControlMessage = (Kind, u64, Option<File>);

/// So few bytes go whole or not at all.
pub fn send(socket: impl AsFd, kind: Kind, number: u64, file: Option<&File>) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let (file, mut attached) = (file.map(File::as_fd), SendAncillaryBuffer::new(&mut space));
    if file.is_some() {
        attached.push(SendAncillaryMessage::ScmRights(file.as_slice()));
    }
    sendmsg(
        socket,
        &[IoSlice::new(&[kind as u8]), IoSlice::new(&number.to_ne_bytes())],
        &mut attached,
        SendFlags::NOSIGNAL,
    )?;
    Ok(())
}

/// `None` at the socket's end.
pub fn receive(socket: impl AsFd) -> io::Result<Option<ControlMessage>> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let (mut bytes, mut attached) = ([0; 9], RecvAncillaryBuffer::new(&mut space));
    let flags = RecvFlags::WAITALL | RecvFlags::CMSG_CLOEXEC;
    let received =
        retry_on_intr(|| recvmsg(&socket, &mut [IoSliceMut::new(&mut bytes)], &mut attached, flags))?;
    let file = attached.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut files) => files.next().map(File::from),
        _ => None,
    });
    let [kind, number @ ..] = bytes;
    let kind = [Kind::Save, Kind::Gate, Kind::Report, Kind::Withdraw][usize::from(kind)];
    Ok((received.bytes == bytes.len()).then(|| (kind, u64::from_ne_bytes(number), file)))
}

/// How order `number` went, if `line` answers that one.
pub fn outcome(line: &str, number: u64) -> Option<Result<(), &str>> {
    let (_, error) = line.split_once(' ').filter(|(answered, _)| answered.parse() == Ok(number))?;
    Some(if error.is_empty() { Ok(()) } else { Err(error) })
}

/// The server's end.
pub struct ControlSocket {
    socket: File,
    /// Keeps a descriptor free for an order's file, as the client may use up all others.
    spare: Option<File>,
}

impl ControlSocket {
    pub fn new(socket: File) -> Self {
        Self { spare: socket.try_clone().ok(), socket }
    }

    pub(crate) fn next_order(&mut self) -> io::Result<Option<ControlMessage>> {
        self.spare = None;
        receive(&self.socket)
    }

    pub(crate) fn answer(&mut self, number: u64, outcome: &io::Result<()>) -> io::Result<()> {
        self.spare = self.socket.try_clone().ok();
        let error = outcome.as_ref().err().map(io::Error::to_string).unwrap_or_default();
        self.socket.write_all(format!("{number} {error}\n").as_bytes())
    }
}

impl AsFd for ControlSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
