//! Tells other processes that the shares may have changed.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use rustix::io::retry_on_intr;

/// A pair of eventfds that nobody ever reads, so that any number of processes can wait for them.
pub struct ChangeSignal {
    changed: OwnedFd,
    /// This is readable for good once some part of a share could not be watched.
    unwatched: OwnedFd,
}

/// Waits for a [`ChangeSignal`].
pub(crate) struct ChangeListener(OwnedFd);

impl ChangeSignal {
    /// Creates a signal that has not been raised.
    pub fn new() -> io::Result<Self> {
        let new = || eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        Ok(Self { changed: new()?, unwatched: new()? })
    }

    /// Returns the descriptors that a forked process must keep in order to use the signal.
    pub fn descriptors(&self) -> [BorrowedFd<'_>; 2] {
        [self.changed.as_fd(), self.unwatched.as_fd()]
    }

    /// Signals a change. The kernel's cache of the shares must have been invalidated already.
    pub(crate) fn raise(&self) {
        increment(&self.changed);
    }

    /// Says that from now on, the shares can change without a signal.
    pub(crate) fn give_up(&self) {
        increment(&self.unwatched);
        self.raise();
    }

    /// Returns whether every change to the shares raises the signal.
    pub(crate) fn is_reliable(&self) -> bool {
        poll(&mut [PollFd::new(&self.unwatched, PollFlags::IN)], Some(&Timespec::default())) == Ok(0)
    }

    pub(crate) fn listen(&self) -> io::Result<ChangeListener> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        epoll::add(&epoll, &self.changed, EventData::new_u64(0), EventFlags::IN | EventFlags::ET)?;
        Ok(ChangeListener(epoll))
    }
}

impl ChangeListener {
    /// Waits until the signal has been raised since the last call.
    pub fn wait(&self) -> io::Result<()> {
        Ok(retry_on_intr(|| epoll::wait(&self.0, &mut [MaybeUninit::uninit()], None).map(drop))?)
    }
}

fn increment(eventfd: &OwnedFd) {
    // The write could fail only after 2^64 others.
    let _ = rustix::io::write(eventfd, &1_u64.to_ne_bytes());
}
