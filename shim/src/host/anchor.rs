//! The process whose PID containerd reports as the task's.
//!
//! Clients use that PID as a host PID, and it must outlive every VMM. So this process does nothing
//! but hold the sandbox's network namespace, and have the host's view of the container as its root.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::process::{Signal, WaitId, WaitIdOptions, pidfd_send_signal, waitid};
use tokio::io::AsyncReadExt;
use tokio::io::unix::AsyncFd;

use super::{Footprint, sys};

pub struct Anchor {
    pub pid: u32,
    pidfd: AsyncFd<OwnedFd>,
}

impl Anchor {
    pub(super) async fn spawn(
        footprint: &Footprint,
        network: Option<BorrowedFd<'_>>,
        root: BorrowedFd<'_>,
        uid: u32,
    ) -> io::Result<Self> {
        let (confining, mut confined) = tokio::net::unix::pipe::pipe()?;
        let (pid, pidfd) = sys::fork_idler(footprint.cgroup.open()?.as_fd(), network, root, uid)?;
        // Its last step is to close all that it inherited.
        drop(confining);
        confined.read_to_end(&mut Vec::new()).await?;
        Ok(Self { pid, pidfd: sys::awaitable(pidfd)? })
    }

    pub(super) fn pidfd(&self) -> BorrowedFd<'_> {
        self.pidfd.as_fd()
    }

    pub async fn died(&self) {
        let _ = self.pidfd.readable().await;
    }

    pub async fn end(&self) {
        let _ = pidfd_send_signal(self.pidfd(), Signal::KILL);
        self.died().await;
        let _ = waitid(WaitId::PidFd(self.pidfd()), WaitIdOptions::EXITED);
    }
}
