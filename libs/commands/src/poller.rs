//! Waits for any of a set of descriptors.

use std::collections::BTreeSet;
use std::io;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::time::Instant;

use rustix::event::{PollFd, PollFlags, poll};

/// The descriptors to wait for.
#[derive(Default)]
pub struct Poller<'a>(Vec<PollFd<'a>>);

/// The descriptors that were ready. None of them blocks, so it is harmless if a number has been reused since.
pub struct Ready(BTreeSet<RawFd>);

impl<'a> Poller<'a> {
    pub fn add(&mut self, fd: &'a impl AsFd, flags: PollFlags) {
        self.0.push(PollFd::new(fd, flags));
    }

    pub fn wait(mut self, deadline: Option<Instant>) -> io::Result<Ready> {
        rustix::io::retry_on_intr(|| {
            let timeout = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            poll(&mut self.0, timeout.and_then(|timeout| timeout.try_into().ok()).as_ref())
        })?;
        let ready = self.0.iter().filter(|fd| !fd.revents().is_empty());
        Ok(Ready(ready.map(|fd| fd.as_fd().as_raw_fd()).collect()))
    }
}

impl Ready {
    pub fn has(&self, fd: &impl AsFd) -> bool {
        self.0.contains(&fd.as_fd().as_raw_fd())
    }
}
