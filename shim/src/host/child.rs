//! A process that the shim has forked into a sandbox's cgroup. It is killed and reaped when it is dropped.

use std::ffi::OsStr;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use rustix::process::{Signal, WaitId, WaitIdOptions, pidfd_send_signal, waitid};
use tokio::io::AsyncReadExt;
use tokio::io::unix::AsyncFd;
use tokio::net::unix::pipe;

use super::{Cgroup, CleanupRecord, Host, sys};

pub struct Child {
    pub pid: u32,
    pidfd: AsyncFd<OwnedFd>,
}

pub struct Program<'a> {
    /// Its path, and then its arguments.
    pub argv: &'a [&'a OsStr],
    pub streams: [BorrowedFd<'a>; 3],
    pub cgroup: &'a Cgroup,
    /// They speed up a boot. Otherwise they only make each thread's stack take 2 MiB.
    pub has_huge_pages: bool,
}

impl Child {
    /// Starts it in the sandbox's network namespace, and as ready a victim for the host's OOM killer as the
    /// container would be. The shim itself is shielded from that.
    pub async fn run(program: Program<'_>, host: &Host) -> io::Result<Self> {
        Self::prepared(|failure| {
            sys::fork_program(&program, host.placeholder.pidfd(), host.oom_score_adj, failure)
        })
        .await
    }

    /// The process whose PID containerd reports as the task's.
    ///
    /// Clients use that PID as a host PID, and it must outlive every VMM. So this process does nothing
    /// but hold the sandbox's network namespace, and have the host's view of the container as its root.
    pub(super) async fn anchor(
        footprint: &CleanupRecord,
        network: Option<BorrowedFd<'_>>,
        root: BorrowedFd<'_>,
        uid: u32,
    ) -> io::Result<Self> {
        Self::prepared(|_| sys::fork_idler(footprint.cgroup.open()?.as_fd(), network, root, uid)).await
    }

    /// Waits for the child to close the pipe that `fork` is given, as it does with all that it inherited.
    async fn prepared(fork: impl FnOnce(BorrowedFd) -> io::Result<(u32, OwnedFd)>) -> io::Result<Self> {
        let ((theirs, mut ours), mut failure) = (pipe::pipe()?, Vec::new());
        let (pid, pidfd) = fork(theirs.as_fd())?;
        drop(theirs);
        let child = Self { pid, pidfd: sys::awaitable(pidfd)? };
        ours.read_to_end(&mut failure).await?;
        failure
            .try_into()
            .map_or(Ok(child), |number| Err(io::Error::from_raw_os_error(i32::from_ne_bytes(number))))
    }

    pub(super) fn pidfd(&self) -> BorrowedFd<'_> {
        self.pidfd.as_fd()
    }

    /// Returns how it ended.
    pub async fn exited(&self) -> String {
        let _ = self.pidfd.readable().await;
        match waitid(WaitId::PidFd(self.pidfd()), WaitIdOptions::EXITED | WaitIdOptions::NOWAIT) {
            Ok(Some(end)) => {
                let raw = end.terminating_signal().or(end.exit_status().map(|code| code << 8));
                ExitStatus::from_raw(raw.unwrap_or_default()).to_string()
            }
            _ => "killed".into(),
        }
    }

    pub fn is_alive(&self) -> bool {
        let look = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT | WaitIdOptions::NOHANG;
        matches!(waitid(WaitId::PidFd(self.pidfd()), look), Ok(None))
    }

    pub fn kill(&self) {
        let _ = pidfd_send_signal(self.pidfd(), Signal::KILL);
    }

    pub async fn end(&self) {
        self.kill();
        let _ = self.pidfd.readable().await;
        let _ = waitid(WaitId::PidFd(self.pidfd()), WaitIdOptions::EXITED);
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        // Only one that is still to be reaped takes a signal.
        if pidfd_send_signal(self.pidfd(), Signal::KILL).is_ok()
            && let Ok(pidfd) = self.pidfd().try_clone_to_owned()
        {
            std::thread::spawn(move || waitid(WaitId::PidFd(pidfd.as_fd()), WaitIdOptions::EXITED).is_ok());
        }
    }
}
