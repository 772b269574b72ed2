//! The control socket: a stream socket on which a server's owner sends it control messages.
//!
//! A message is a [`Kind`], a number and an open file, because a confined server cannot open files itself.
//! The server answers with one line, which repeats the number. So an owner that has stopped waiting for one
//! answer can tell that answer from the next.

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::io::retry_on_intr;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags, recvmsg, sendmsg,
};

/// What the server is to do with the file of a control message.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// Replace the file's contents with the server's state.
    Save,
    /// Replace all path rules with those that are encoded in the file.
    SetRules,
    /// Write to the file the denials since the last report.
    ReportDenials,
    /// Take from the client all nodes, handles and locks on the mount that the file is on.
    Withdraw,
}

/// A control message: its kind, its number, and the file that came with it.
pub type ControlMessage = (Kind, u64, Option<File>);

/// Sends a control message. It has so few bytes that it is sent whole or not at all.
pub fn send(socket: impl AsFd, kind: Kind, number: u64, file: Option<&File>) -> io::Result<()> {
    let fd = file.map(File::as_fd);
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut ancillary = SendAncillaryBuffer::new(&mut space);
    if fd.is_some() {
        ancillary.push(SendAncillaryMessage::ScmRights(fd.as_slice()));
    }
    let kind = [kind as u8];
    let number = number.to_ne_bytes();
    sendmsg(socket, &[IoSlice::new(&kind), IoSlice::new(&number)], &mut ancillary, SendFlags::NOSIGNAL)?;
    Ok(())
}

/// Receives a control message. Returns `None` when the owner has closed the socket.
pub fn receive(socket: impl AsFd) -> io::Result<Option<ControlMessage>> {
    let mut bytes = [0; 1 + size_of::<u64>()];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut ancillary = RecvAncillaryBuffer::new(&mut space);
    let flags = RecvFlags::WAITALL | RecvFlags::CMSG_CLOEXEC;
    let received =
        retry_on_intr(|| recvmsg(&socket, &mut [IoSliceMut::new(&mut bytes)], &mut ancillary, flags))?;
    let file = ancillary.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut fds) => fds.next().map(File::from),
        _ => None,
    });
    if received.bytes != bytes.len() {
        return Ok(None);
    }
    let [kind, number @ ..] = bytes;
    let kind = [Kind::Save, Kind::SetRules, Kind::ReportDenials, Kind::Withdraw][usize::from(kind)];
    Ok(Some((kind, u64::from_ne_bytes(number), file)))
}

/// Returns the result of the control message `number`, if `line` is the answer to that message.
pub fn parse_answer(line: &str, number: u64) -> Option<Result<(), &str>> {
    let (answered, error) = line.split_once(' ')?;
    if answered.parse() != Ok(number) {
        return None;
    }
    Some(if error.is_empty() { Ok(()) } else { Err(error) })
}

/// The server's end of the control socket.
pub struct ControlSocket {
    socket: File,
    /// Reserves a descriptor for the file of the next message, because the client may use up all others.
    reserved_fd: Option<File>,
}

impl ControlSocket {
    /// Takes the server's end of a connected socket.
    pub fn new(socket: File) -> Self {
        Self { reserved_fd: socket.try_clone().ok(), socket }
    }

    pub(crate) fn receive(&mut self) -> io::Result<Option<ControlMessage>> {
        self.reserved_fd = None;
        receive(&self.socket)
    }

    /// Answers the message `number`, whose file must have been closed.
    pub(crate) fn answer(&mut self, number: u64, result: &io::Result<()>) -> io::Result<()> {
        self.reserved_fd = self.socket.try_clone().ok();
        let error = result.as_ref().err().map(io::Error::to_string).unwrap_or_default();
        self.socket.write_all(format!("{number} {error}\n").as_bytes())
    }
}

impl AsFd for ControlSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
