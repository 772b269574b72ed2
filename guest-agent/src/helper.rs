//! Helper processes, which do the agent's work that may have to wait for a share.
//!
//! The agent relays the FUSE messages of the shares, so it would deadlock if it waited for one itself. A
//! helper runs outside the namespaces and cgroups of all containers.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::os::unix::net::UnixStream;

use anyhow::Result;
use nix::sched::CloneFlags;
use nix::sys::resource::{Resource, setrlimit};

use crate::sys::{self, Child};
use crate::{cgroup, kmsg};

const MAX_OPEN_FILES: u64 = 1 << 20;

/// Forks a helper that runs `serve` on one end of a socket pair, and returns the helper with the other end.
///
/// Apart from the standard streams, the helper keeps only those of the agent's descriptors that are in `kept`.
pub fn spawn(kept: &[RawFd], serve: impl FnOnce(UnixStream) -> Result<()>) -> Result<(Child, UnixStream)> {
    let (agent_end, helper_end) = UnixStream::pair()?;
    let Some(child) = sys::fork(File::open(cgroup::ROOT)?.as_fd(), CloneFlags::empty())? else {
        if let Err(error) = run(helper_end, kept, serve) {
            kmsg::log(&format!("{error:#}"));
            sys::exit_immediately(1);
        }
        sys::exit_immediately(0)
    };
    Ok((child, agent_end))
}

fn run(socket: UnixStream, kept: &[RawFd], serve: impl FnOnce(UnixStream) -> Result<()>) -> Result<()> {
    sys::close_all_except([kept, &[socket.as_raw_fd()]].concat())?;
    setrlimit(Resource::RLIMIT_NOFILE, MAX_OPEN_FILES, MAX_OPEN_FILES)?;
    serve(socket)
}
