//! Decides who may follow the symbolic links in the rootfs proxy.
//!
//! A guest's link could lead to any of the host's files, so the proxy is mounted with `nosymfollow`. `docker cp`, however, makes
//! the container's files the root of a new mount namespace, and no link leads out of such a root. That namespace has its own copy of the
//! mount, and only the copy loses the option.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;

use rustix::fs::{AtFlags, Mode, OFlags, StatxFlags, statx};
use rustix::mount::{MountAttrFlags, MountPropagationFlags};

use crate::host::{enter_mount_namespace, on_own_thread, set_mount_attributes};

pub struct LinkPolicy {
    proxy_device: (u32, u32),
}

impl LinkPolicy {
    pub fn new(proxy_root: impl AsFd) -> io::Result<Self> {
        Ok(Self { proxy_device: device_of(proxy_root)? })
    }

    /// Lets the mount namespace of the thread with this ID follow links, if the proxy is the root of that namespace. If that fails,
    /// the thread gets `ELOOP`.
    pub async fn allow_if_confined(&self, thread: u32) {
        let proxy_device = self.proxy_device;
        let allow = move || {
            enter_mount_namespace(File::open(format!("/proc/{thread}/ns/mnt"))?.as_fd())?;
            let root = rustix::fs::open("/", OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
            if device_of(&root)? != proxy_device {
                return Ok(());
            }
            let attributes = [MountAttrFlags::empty(), MountAttrFlags::MOUNT_ATTR_NOSYMFOLLOW];
            set_mount_attributes(root.as_fd(), attributes, MountPropagationFlags::empty())
        };
        let _ = on_own_thread(allow).await;
    }
}

/// Returns a file's device. This must send no FUSE request, because the proxy's relay is waiting for this call.
fn device_of(file: impl AsFd) -> io::Result<(u32, u32)> {
    let status = statx(file, c"", AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC, StatxFlags::empty())?;
    Ok((status.stx_dev_major, status.stx_dev_minor))
}
