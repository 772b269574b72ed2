//! The socket on which a child reports how its set-up went, on which an init process waits for Start, and
//! on which the command server gets its connections.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use anyhow::{Result, bail};
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketFlags, SocketType, recvmsg, sendmsg, socketpair,
};
use smolder_bpf::seccomp::Listener;

/// The report of a successful set-up. Any other report is the text of an error.
const READY: &[u8] = b"\0";
/// The message that carries a seccomp listener. The report is still to follow.
const SYNC_LISTENER: &[u8] = b"\x01";
/// The agent's signal to an init process to run its program.
const START: &[u8] = b"\0";
/// The message that carries a connection for the command server.
const CONNECTION: &[u8] = b"\0";
const MAX_REPORT_BYTES: usize = 4096;

/// What a child has sent during its set-up.
pub enum Report {
    /// The listener for the calls of `sync` that the child and its descendants make.
    SyncListener(Listener),
    /// The set-up has succeeded. This has the master side of the child's terminal, if it has one.
    Ready(Option<OwnedFd>),
}

/// One end of the socket pair between the agent and a child.
pub struct Channel(OwnedFd);

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Channel {
    pub fn pair() -> Result<(Self, Self)> {
        let (a, b) = socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
        Ok((Self(a), Self(b)))
    }

    /// In the child: reports success, and passes the master side of the child's terminal to the agent.
    pub fn report_ready(&self, terminal: Option<OwnedFd>) -> Result<()> {
        let Some(terminal) = terminal else {
            rustix::io::write(self, READY)?;
            return Ok(());
        };
        self.send_descriptor(READY, terminal.as_fd())
    }

    /// In the child: passes a seccomp listener to the agent. This is a message of its own, because the container's
    /// filter may forbid passing a descriptor by the time of the report.
    pub fn send_sync_listener(&self, listener: &Listener) -> Result<()> {
        self.send_descriptor(SYNC_LISTENER, listener.as_fd())
    }

    /// In the agent: passes a connection to the command server. Fails if too many wait for the server.
    pub fn send_connection(&self, socket: BorrowedFd) -> Result<()> {
        self.send_descriptor(CONNECTION, socket)
    }

    fn send_descriptor(&self, message: &[u8], fd: BorrowedFd) -> Result<()> {
        let rights = [fd];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&rights));
        sendmsg(self, &[IoSlice::new(message)], &mut control, SendFlags::DONTWAIT)?;
        Ok(())
    }

    /// In the child: reports why the set-up failed.
    pub fn report_failure(&self, error: &anyhow::Error) {
        let text = format!("{error:#}");
        let _ = rustix::io::write(self, &text.as_bytes()[..text.len().min(MAX_REPORT_BYTES)]);
    }

    /// In the agent: reads the child's next message, or fails with the child's error.
    pub fn receive_report(&self) -> Result<Report> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let mut report = [0; MAX_REPORT_BYTES];
        let received =
            recvmsg(self, &mut [IoSliceMut::new(&mut report)], &mut control, RecvFlags::CMSG_CLOEXEC)?;
        let descriptor = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut rights) => rights.next(),
            _ => None,
        });
        match (&report[..received.bytes], descriptor) {
            ([], _) => bail!("the process was killed while it was being set up"),
            (READY, terminal) => Ok(Report::Ready(terminal)),
            (SYNC_LISTENER, Some(listener)) => Ok(Report::SyncListener(Listener(listener))),
            (SYNC_LISTENER, None) => bail!("the guest agent has too many open files"),
            (error, _) => bail!("{}", String::from_utf8_lossy(error)),
        }
    }

    /// In the agent: lets the init process run its program.
    pub fn send_start(self) -> Result<()> {
        rustix::io::write(&self, START)?;
        Ok(())
    }

    /// In the child: waits for [`Self::send_start`]. Returns false if the agent closes the channel instead.
    pub fn wait_for_start(&self) -> bool {
        rustix::io::retry_on_intr(|| rustix::io::read(self, &mut [0])) == Ok(START.len())
    }
}
