//! The socket on which a child reports how its set-up went, and is told to start.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use anyhow::{Result, bail};
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketFlags, SocketType, recvmsg, sendmsg, socketpair,
};

/// Any other report is an error's text.
const READY: &[u8] = b"\0";
const MAX_REPORT: usize = 4096;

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

    pub fn report_ready(&self, terminal: Option<OwnedFd>) -> Result<()> {
        let Some(terminal) = terminal else { return Ok(rustix::io::write(self, READY).map(drop)?) };
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let (mut control, rights) = (SendAncillaryBuffer::new(&mut space), [terminal.as_fd()]);
        control.push(SendAncillaryMessage::ScmRights(&rights));
        Ok(sendmsg(self, &[IoSlice::new(READY)], &mut control, SendFlags::empty()).map(drop)?)
    }

    /// Returns the child's exit status.
    pub fn report_failure(&self, error: &anyhow::Error) -> i32 {
        let text = format!("{error:#}");
        let _ = rustix::io::write(self, &text.as_bytes()[..text.len().min(MAX_REPORT)]);
        1
    }

    /// The child's terminal, if it is ready and has one.
    pub fn receive_report(&self) -> Result<Option<OwnedFd>> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let (mut control, mut text) = (RecvAncillaryBuffer::new(&mut space), [0; MAX_REPORT]);
        let received =
            recvmsg(self, &mut [IoSliceMut::new(&mut text)], &mut control, RecvFlags::CMSG_CLOEXEC)?;
        match &text[..received.bytes] {
            [] => bail!("the process was killed while it was being set up (is its memory limit too low?)"),
            READY => Ok(control.drain().find_map(|message| match message {
                RecvAncillaryMessage::ScmRights(mut rights) => rights.next(),
                _ => None,
            })),
            error => bail!("{}", String::from_utf8_lossy(error)),
        }
    }

    pub fn release(self) -> Result<()> {
        Ok(rustix::io::write(&self, READY).map(drop)?)
    }

    pub fn await_release(&self) -> bool {
        rustix::io::retry_on_intr(|| rustix::io::read(self, &mut [0])) == Ok(1)
    }
}
