//! Serves the container's root to the host, which shows it as `/proc/PID/root` of the task.
//!
//! The server is a process of its own, since it may have to wait for a bind mount. It starts when
//! the host first looks, and is outside the container's namespaces and cgroup.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::time::SystemTime;

use anyhow::Result;
use rustix::fs::{Mode, OFlags};
use rustix::process::Pid;
use rustix::thread::{CapabilitiesSecureBits, set_capabilities_secure_bits};
use smolder_proto::ROOTFS_PROXY;

use crate::helper;
use crate::process::Process;

pub fn start(first: Pid) -> Result<Process> {
    let (pid, pidfd, ours) = helper::start(|theirs| serve(first, &OwnedFd::from(theirs).into()))?;
    Process::behind(ROOTFS_PROXY, Some((pid, pidfd)), ours.into())
}

fn serve(first: Pid, socket: &File) -> Result<()> {
    set_capabilities_secure_bits(CapabilitiesSecureBits::NO_SETUID_FIXUP)?;
    let root = rustix::fs::open(format!("/proc/{}/root", first.as_raw_pid()), OFlags::PATH, Mode::empty())?;
    std::env::set_current_dir("/proc/self/fd")?;
    // After a rollback the host still knows the numbers that a later server gave out.
    let last = SystemTime::UNIX_EPOCH.elapsed()?.as_micros().try_into()?;
    Ok(smolder_fuse::Session::new(root, String::new())?.numbering_after(last).serve(socket, socket, None)?)
}
