//! The process whose PID containerd reports as the task's.
//!
//! Clients use that PID as a host PID, and it must outlive every VMM. So this process does nothing
//! but hold the sandbox's network namespace. Its root is a deleted folder: what reads or writes
//! `/proc/PID/root` finds nothing there, and can create nothing.

use std::fs::{self, File};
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
    pub(super) async fn spawn(footprint: &Footprint, uid: u32) -> io::Result<Self> {
        let empty = footprint.folder.join("empty");
        fs::create_dir(&empty)?;
        let root = File::open(&empty)?;
        fs::remove_dir(&empty)?;
        let (confining, mut confined) = tokio::net::unix::pipe::pipe()?;
        let (pid, pidfd) = sys::fork_idler(footprint.cgroup.open()?.as_fd(), root.as_fd(), uid)?;
        // Its last step is to close all that it inherited.
        drop(confining);
        confined.read_to_end(&mut Vec::new()).await?;
        Ok(Self { pid, pidfd: sys::awaitable(pidfd)? })
    }

    pub(super) fn pidfd(&self) -> BorrowedFd<'_> {
        self.pidfd.as_fd()
    }

    /// Whether something, such as CNI, has given its network namespace a route.
    pub fn has_network(&self) -> bool {
        let routes = |file| fs::read_to_string(format!("/proc/{}/net/{file}", self.pid)).unwrap_or_default();
        routes("route").lines().count() > 1
            || routes("ipv6_route").lines().any(|route| !route.ends_with(" lo"))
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
