//! The rootfs proxy: a FUSE server for the container's root, which the host shows as the task's
//! `/proc/PID/root`.
//!
//! The proxy may have to wait for a share, so it is a [`helper`] process. The host's first request starts it.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::time::SystemTime;

use anyhow::Result;
use rustix::fs::{Mode, OFlags};
use rustix::thread::{CapabilitiesSecureBits, set_capabilities_secure_bits};
use smolder_proto::ROOTFS_PROXY;

use crate::helper;
use crate::process::Process;

/// Starts a proxy for the directory `root`.
pub fn start(root: &str) -> Result<Process> {
    let (child, socket) = helper::spawn(&[], |socket| serve(root, &OwnedFd::from(socket).into()))?;
    Process::from_socket(ROOTFS_PROXY, Some(child), socket.into())
}

fn serve(root: &str, socket: &File) -> Result<()> {
    set_capabilities_secure_bits(CapabilitiesSecureBits::NO_SETUID_FIXUP)?;
    let root = rustix::fs::open(root, OFlags::PATH, Mode::empty())?;
    std::env::set_current_dir("/proc/self/fd")?;
    // After a rollback the host still holds node IDs from a later proxy. Numbering from the current time
    // keeps this proxy from using those IDs again.
    let last = SystemTime::UNIX_EPOCH.elapsed()?.as_micros().try_into()?;
    let session =
        smolder_fuse::Session::new(root, String::new())?.with_ids_after(last).with_real_trusted_xattrs();
    Ok(session.serve(socket, socket, None)?)
}
