//! The two messages on the socket between a caller and its parser process.
//!
//! The request has the lengths of its three parts, the [`Header`] in JSON, the arguments in JSON, and one byte for each file, to
//! which the file's descriptor is attached. The reply is the function's result in JSON, and ends when the process does.

use std::fs::File;
use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use rustix::io::retry_on_intr;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags, recvmsg, sendmsg,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::confinement::Access;
use crate::entry::Job;

const MAX_REPLY_BYTES: u64 = 1 << 20;
/// The kinds of error that reach the caller as they are. Any other kind becomes the first.
const KINDS: [ErrorKind; 7] = [
    ErrorKind::Other,
    ErrorKind::InvalidData,
    ErrorKind::InvalidInput,
    ErrorKind::NotFound,
    ErrorKind::QuotaExceeded,
    ErrorKind::StorageFull,
    ErrorKind::Unsupported,
];

/// What a parser process is to do.
#[derive(Serialize, Deserialize)]
pub struct Header {
    pub job: Job,
    pub access: Access,
    /// The caller's PID, if the process must not outlive the thread that has started it.
    pub dies_with: Option<u32>,
}

/// A request whose arguments are not decoded yet.
pub struct Request {
    pub header: Header,
    pub arguments: Vec<u8>,
    pub files: Vec<File>,
}

#[derive(Serialize, Deserialize)]
struct Failure {
    /// An index in [`KINDS`].
    kind: usize,
    message: String,
}

impl Request {
    pub fn send(&self, mut socket: &UnixStream) -> io::Result<()> {
        let header = serde_json::to_vec(&self.header)?;
        let lengths = [header.len(), self.arguments.len(), self.files.len()].map(usize::to_ne_bytes);
        socket.write_all(&[lengths.as_flattened(), &header, &self.arguments].concat())?;
        self.files.iter().try_for_each(|file| send_file(socket, file))
    }

    pub fn receive(mut socket: &UnixStream) -> io::Result<Self> {
        let mut lengths = [0_usize.to_ne_bytes(); 3];
        socket.read_exact(lengths.as_flattened_mut())?;
        let [header_bytes, argument_bytes, file_count] = lengths.map(usize::from_ne_bytes);
        let mut header = vec![0; header_bytes + argument_bytes];
        socket.read_exact(&mut header)?;
        let arguments = header.split_off(header_bytes);
        let files = (0..file_count).map(|_| receive_file(socket)).collect::<io::Result<_>>()?;
        Ok(Self { header: serde_json::from_slice(&header)?, arguments, files })
    }
}

fn send_file(socket: &UnixStream, file: &File) -> io::Result<()> {
    let fds = [file.as_fd()];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&fds));
    retry_on_intr(|| sendmsg(socket, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL))?;
    Ok(())
}

fn receive_file(socket: &UnixStream) -> io::Result<File> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    recvmsg(socket, &mut [IoSliceMut::new(&mut [0])], &mut control, RecvFlags::empty())?;
    let fd = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut fds) => fds.next(),
        _ => None,
    });
    fd.map(File::from).ok_or_else(|| io::Error::other("the parser process cannot take another file"))
}

pub fn send_reply(mut socket: &UnixStream, result: io::Result<impl Serialize>) -> io::Result<()> {
    let reply = result.map_err(|error| Failure {
        kind: KINDS.iter().position(|&kind| kind == error.kind()).unwrap_or(0),
        message: error.to_string(),
    });
    socket.write_all(&serde_json::to_vec(&reply)?)
}

/// Returns the function's result, or `None` if the process has ended without a valid reply.
pub fn receive_reply<T: DeserializeOwned>(socket: &UnixStream) -> Option<io::Result<T>> {
    let mut json = Vec::new();
    socket.take(MAX_REPLY_BYTES).read_to_end(&mut json).ok()?;
    let reply: Result<T, Failure> = serde_json::from_slice(&json).ok()?;
    // The message may end up on a terminal, and a parser that has been taken over could have written it.
    Some(reply.map_err(|Failure { kind, message }| {
        io::Error::new(*KINDS.get(kind).unwrap_or(&KINDS[0]), message.replace(char::is_control, " "))
    }))
}
