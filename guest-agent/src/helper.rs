//! A process of the agent's own, for work that may wait for a bind mount. It is outside every
//! container's namespaces and cgroup.

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

use anyhow::Result;
use rustix::process::Pid;

use crate::{cgroup, sys};

/// Returns its PID and pidfd, and the other end of its socket. It has no other of the agent's files.
pub fn start(serve: impl FnOnce(UnixStream) -> Result<()>) -> Result<(Pid, OwnedFd, UnixStream)> {
    let (ours, theirs) = UnixStream::pair()?;
    let Some((pid, pidfd)) = sys::fork(File::open(cgroup::ROOT)?.as_fd(), 0)? else {
        let run = || {
            sys::close_all_but(theirs.as_fd())?;
            sys::set_rlimit(libc::RLIMIT_NOFILE, 1 << 20, 1 << 20)?;
            serve(theirs)
        };
        sys::exit_now(run().inspect_err(|error| crate::log(&format!("{error:#}"))).is_err().into())
    };
    Ok((pid, pidfd, ours))
}
