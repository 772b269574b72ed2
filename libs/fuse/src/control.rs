//! The control socket: a stream socket on which a server's owner sends it control messages.
//!
//! A message is a [`Kind`] and an open file, because a confined server cannot open files itself. The server
//! answers each message with one line, which is empty unless the message has failed. The line then has the error's
//! `errno` or 0, a space, and the error's text.

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::io::retry_on_intr;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags, recvmsg, sendmsg,
};
use zerocopy::IntoBytes;

/// What the server is to do with the file of a control message.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// Begin to serve, from the state in the file if there is one. The server's settings follow this message.
    Start {
        /// The length of the settings.
        settings_bytes: u64,
    },
    /// Replace the file's contents with the server's state.
    Save {
        /// The save fails with `ENOSPC` if the deleted files that are open have more data than this.
        max_data_bytes: u64,
    },
    /// Replace all path rules with those that are encoded in the file.
    SetRules,
    /// Write to the file the denials since the last report.
    ReportDenials,
    /// Take from the client all nodes, handles and locks on the mount that the file is on.
    Withdraw,
    /// Keep the file as a direct connection to the client, which the client can switch to.
    AddDirect,
    /// Connect the file, which is a Unix socket, to a socket that the client has looked up.
    Connect(Caller),
    /// Restore the saved records that have waited for the share with this number. The file is not used.
    RestoreShare(u64),
    /// Write to the file the client's inode number of each file that is locked through a restored handle, as eight bytes each.
    ReportRestoredLocks,
}

/// A user who connects to a socket.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Caller {
    /// The socket's node.
    pub node: u64,
    /// The user's ID.
    pub uid: u32,
    /// The ID of the user's group.
    pub gid: u32,
}

/// A control message: its kind, and the file that came with it.
pub type ControlMessage = (Kind, Option<File>);

impl Kind {
    fn encode(self) -> [u64; 4] {
        match self {
            Self::Start { settings_bytes } => [0, settings_bytes, 0, 0],
            Self::Save { max_data_bytes } => [1, max_data_bytes, 0, 0],
            Self::SetRules => [2, 0, 0, 0],
            Self::ReportDenials => [3, 0, 0, 0],
            Self::Withdraw => [4, 0, 0, 0],
            Self::AddDirect => [5, 0, 0, 0],
            Self::Connect(Caller { node, uid, gid }) => [6, node, uid.into(), gid.into()],
            Self::RestoreShare(number) => [7, number, 0, 0],
            Self::ReportRestoredLocks => [8, 0, 0, 0],
        }
    }

    fn decode(words: [u64; 4]) -> Option<Self> {
        Some(match words {
            [0, settings_bytes, ..] => Self::Start { settings_bytes },
            [1, max_data_bytes, ..] => Self::Save { max_data_bytes },
            [2, ..] => Self::SetRules,
            [3, ..] => Self::ReportDenials,
            [4, ..] => Self::Withdraw,
            [5, ..] => Self::AddDirect,
            [6, node, uid, gid] => {
                Self::Connect(Caller { node, uid: uid.try_into().ok()?, gid: gid.try_into().ok()? })
            }
            [7, number, ..] => Self::RestoreShare(number),
            [8, ..] => Self::ReportRestoredLocks,
            _ => return None,
        })
    }
}

/// Sends a control message. It has so few bytes that it is sent whole or not at all.
pub fn send(socket: impl AsFd, kind: Kind, file: Option<&File>) -> io::Result<()> {
    let fd = file.map(File::as_fd);
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut ancillary = SendAncillaryBuffer::new(&mut space);
    if fd.is_some() {
        ancillary.push(SendAncillaryMessage::ScmRights(fd.as_slice()));
    }
    sendmsg(socket, &[IoSlice::new(kind.encode().as_bytes())], &mut ancillary, SendFlags::NOSIGNAL)?;
    Ok(())
}

/// Receives a control message. Returns `None` when the sender has closed the socket.
pub fn receive(socket: impl AsFd) -> io::Result<Option<ControlMessage>> {
    let mut words = [0_u64; 4];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut ancillary = RecvAncillaryBuffer::new(&mut space);
    let flags = RecvFlags::WAITALL | RecvFlags::CMSG_CLOEXEC;
    let received = retry_on_intr(|| {
        recvmsg(&socket, &mut [IoSliceMut::new(words.as_mut_bytes())], &mut ancillary, flags)
    })?;
    let file = ancillary.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut fds) => fds.next().map(File::from),
        _ => None,
    });
    if received.bytes != size_of_val(&words) {
        return Ok(None);
    }
    Ok(Some((Kind::decode(words).ok_or(io::ErrorKind::InvalidData)?, file)))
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

    /// Answers the last message, whose file must have been closed.
    pub(crate) fn answer(&mut self, result: &io::Result<()>) -> io::Result<()> {
        self.reserved_fd = self.socket.try_clone().ok();
        let describe = |error: &io::Error| format!("{} {error}", error.raw_os_error().unwrap_or(0));
        let error = result.as_ref().err().map(describe).unwrap_or_default();
        self.socket.write_all(format!("{error}\n").as_bytes())
    }
}

impl AsFd for ControlSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
