//! Serves the container's root to the host, which shows it as `/proc/PID/root` of the task.
//!
//! The server is a process of its own, since it may have to wait for a bind mount. It starts when
//! the host first looks, and is outside the container's namespaces and cgroup.

use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::SystemTime;

use anyhow::Result;
use rustix::fs::{Mode, OFlags};
use rustix::process::Pid;
use rustix::thread::{CapabilitiesSecureBits, set_capabilities_secure_bits};
use smolder_proto::VIEW;

use crate::process::Process;
use crate::{cgroup, sys};

pub fn start(first: Pid) -> Result<Process> {
    let (ours, theirs) = UnixStream::pair()?;
    let Some((pid, pidfd)) = sys::fork(File::open(cgroup::ROOT)?.as_fd(), 0)? else {
        let served = serve(first, &File::from(std::os::fd::OwnedFd::from(theirs)));
        sys::exit_now(served.inspect_err(|error| crate::log(&format!("{error:#}"))).is_err().into())
    };
    Process::behind(VIEW, Some((pid, pidfd)), ours.into())
}

fn serve(first: Pid, socket: &File) -> Result<()> {
    sys::close_all_but(socket.as_fd())?;
    sys::set_rlimit(libc::RLIMIT_NOFILE, 1 << 20, 1 << 20)?;
    set_capabilities_secure_bits(CapabilitiesSecureBits::NO_SETUID_FIXUP)?;
    let root = rustix::fs::open(format!("/proc/{}/root", first.as_raw_pid()), OFlags::PATH, Mode::empty())?;
    std::env::set_current_dir("/proc/self/fd")?;
    // After a rollback the host still knows the numbers that a later server gave out.
    let last = SystemTime::UNIX_EPOCH.elapsed()?.as_micros().try_into()?;
    Ok(smolder_fuse::Session::new(root, String::new())?.numbering_after(last).serve(socket, socket, None)?)
}
