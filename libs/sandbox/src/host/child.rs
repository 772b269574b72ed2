//! Processes that the shim forks into a sandbox's cgroup.

use std::ffi::OsStr;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use rustix::process::{Signal, WaitId, WaitIdOptions, pidfd_send_signal, waitid};
use smolder_bpf::seccomp::{Filter, Listener};
use tokio::io::AsyncReadExt;
use tokio::io::unix::AsyncFd;
use tokio::net::unix::pipe;

use super::cgroup::Cgroup;
use super::sys::{self, Exec, Forked};

/// A child process of the shim. Dropping it kills and reaps the process.
pub struct Child {
    /// The process's ID on the host.
    pub pid: u32,
    /// This receives the system calls that the program's filter holds, if the program has a filter.
    pub listener: Option<Listener>,
    pidfd: AsyncFd<OwnedFd>,
}

/// A program to run as a [`Child`], with an empty environment.
pub struct Program<'a> {
    /// The program's path, followed by its arguments.
    pub argv: &'a [&'a OsStr],
    /// The program's stdin, stdout and stderr.
    pub streams: [BorrowedFd<'a>; 3],
    /// The cgroup in which the program starts.
    pub cgroup: &'a Cgroup,
    /// Whether the program may use transparent huge pages. They speed up a guest's boot, but at other times
    /// they only make each thread's stack take 2 MiB.
    pub has_huge_pages: bool,
    /// A seccomp filter that holds some of the program's system calls for [`Child::listener`].
    pub filter: Option<&'a Filter>,
}

impl Child {
    /// Starts `program` in the network namespace of `placeholder`.
    pub(super) async fn spawn(
        program: Program<'_>,
        placeholder: &Self,
        oom_score_adj: i32,
    ) -> io::Result<Self> {
        let exec = Exec {
            argv: program.argv,
            streams: program.streams,
            network_of: placeholder.pidfd(),
            oom_score_adj,
            has_huge_pages: program.has_huge_pages,
        };
        let cgroup = program.cgroup.open()?;
        let mut listener = None;
        let fork = |error_pipe: BorrowedFd| {
            let fork = || sys::fork_program(cgroup.as_fd(), &exec, error_pipe);
            let Some(filter) = program.filter else { return fork() };
            // A thread can never drop its filter, so a new thread takes the filter, passes it on to the child, and ends.
            let fork_with_filter = || {
                listener = Some(Listener::load(filter)?);
                fork()
            };
            std::thread::scope(|scope| {
                std::thread::Builder::new()
                    .spawn_scoped(scope, fork_with_filter)?
                    .join()
                    .expect("a panic aborts the shim")
            })
        };
        let mut child = Self::fork_and_await_setup(fork).await?;
        child.listener = listener;
        Ok(child)
    }

    /// Starts the placeholder process, whose PID containerd reports as the task's.
    ///
    /// Clients use that PID as a host PID, so it must outlive every VMM. The placeholder does nothing but hold
    /// the sandbox's network namespace, and have the host's view of the container's files as its root.
    pub(super) async fn spawn_placeholder(
        cgroup: &Cgroup,
        network: Option<BorrowedFd<'_>>,
        root: BorrowedFd<'_>,
        uid: u32,
    ) -> io::Result<Self> {
        Self::fork_and_await_setup(|_| sys::fork_placeholder(cgroup.open()?.as_fd(), network, root, uid))
            .await
    }

    /// Calls `fork` with the write end of a pipe, and waits until the child has closed that end.
    ///
    /// A child closes all inherited descriptors when its set-up is complete. If it first writes an errno to the
    /// pipe, that error is returned.
    async fn fork_and_await_setup(fork: impl FnOnce(BorrowedFd) -> io::Result<Forked>) -> io::Result<Self> {
        let (writer, mut reader) = pipe::pipe()?;
        let Forked { pid, pidfd } = fork(writer.as_fd())?;
        drop(writer);
        let child = Self { pid, listener: None, pidfd: sys::awaitable(pidfd)? };
        let mut report = Vec::new();
        reader.read_to_end(&mut report).await?;
        match report.try_into() {
            Ok(errno) => Err(io::Error::from_raw_os_error(i32::from_ne_bytes(errno))),
            Err(_) => Ok(child),
        }
    }

    pub(super) fn pidfd(&self) -> BorrowedFd<'_> {
        self.pidfd.as_fd()
    }

    /// Waits for the process to exit, without reaping it, and describes its exit status.
    pub async fn exited(&self) -> String {
        let _ = self.pidfd.readable().await;
        match waitid(WaitId::PidFd(self.pidfd()), WaitIdOptions::EXITED | WaitIdOptions::NOWAIT) {
            Ok(Some(status)) => {
                let raw = status.terminating_signal().or(status.exit_status().map(|code| code << 8));
                ExitStatus::from_raw(raw.unwrap_or_default()).to_string()
            }
            _ => "killed".into(),
        }
    }

    /// Returns whether the process has not yet exited.
    pub fn is_alive(&self) -> bool {
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT | WaitIdOptions::NOHANG;
        matches!(waitid(WaitId::PidFd(self.pidfd()), options), Ok(None))
    }

    /// Sends SIGKILL to the process, and does not wait for it to exit.
    pub fn kill(&self) {
        let _ = pidfd_send_signal(self.pidfd(), Signal::KILL);
    }

    /// Returns a function that does [`Self::kill`], for a task that cannot borrow this value.
    pub fn killer(&self) -> io::Result<impl FnOnce() + use<>> {
        let pidfd = self.pidfd().try_clone_to_owned()?;
        Ok(move || {
            let _ = pidfd_send_signal(pidfd, Signal::KILL);
        })
    }

    /// Kills the process, waits for it to exit, and reaps it.
    pub async fn end(&self) {
        self.kill();
        let _ = self.pidfd.readable().await;
        let _ = waitid(WaitId::PidFd(self.pidfd()), WaitIdOptions::EXITED);
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        // The signal fails for a process that has been reaped, so a thread is only spawned for one that has not.
        if pidfd_send_signal(self.pidfd(), Signal::KILL).is_ok()
            && let Ok(pidfd) = self.pidfd().try_clone_to_owned()
        {
            std::thread::spawn(move || waitid(WaitId::PidFd(pidfd.as_fd()), WaitIdOptions::EXITED).is_ok());
        }
    }
}
