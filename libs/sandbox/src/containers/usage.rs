//! Tells kubelet how much a pod's container has written, so that its limits on ephemeral storage hold.
//!
//! Kubelet cannot see the files in a guest. It counts the blocks in two directories of the host's: the container's directory
//! in the node's default snapshotter, and that of the container's logs. So Smolder preallocates a file in one of those
//! directories, as large as the guest's files together.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{FallocateFlags, fallocate};
use smolder_config::MIB;
use smolder_rootfs::{ConvertedRoot, USAGE_FILE};
use smolder_store::ignore_not_found;
use smolder_store::layout::proc_fd_path;

use crate::rootfs::{HostUpper, Rootfs};

/// Passes the size of one container's upper on to kubelet.
pub struct UsageReport {
    place: Place,
    reported_bytes: u64,
}

#[derive(Clone)]
enum Place {
    Root(Arc<ConvertedRoot>),
    /// containerd never asks Smolder's own snapshotter for a container's usage.
    LogDir(PathBuf),
}

impl UsageReport {
    /// Returns `None` if the container can write nothing, or if it has no directory that kubelet counts.
    pub fn new(rootfs: &Rootfs, log_dir: Option<PathBuf>) -> Option<Self> {
        let place = match rootfs.host_upper.as_ref()? {
            HostUpper::Converted(root) => Place::Root(Arc::clone(root)),
            HostUpper::Own(_) => Place::LogDir(log_dir.filter(|dir| dir.is_dir())?),
        };
        Some(Self { place, reported_bytes: 0 })
    }

    /// Reports `bytes` in the background, rounded down to whole MiB so that small changes cost nothing.
    pub fn update(&mut self, bytes: u64) {
        let bytes = bytes / MIB * MIB;
        if std::mem::replace(&mut self.reported_bytes, bytes) == bytes {
            return;
        }
        let place = self.place.clone();
        tokio::task::spawn_blocking(move || {
            let dir = match place {
                Place::Root(root) => root.open_written_dir(),
                Place::LogDir(dir) => File::open(dir),
            };
            if let Err(error) = dir.and_then(|dir| reserve(proc_fd_path(&dir, USAGE_FILE).as_ref(), bytes)) {
                tracing::warn!("cannot report the size of a container's files to kubelet: {error}");
            }
        });
    }
}

fn reserve(path: &Path, bytes: u64) -> io::Result<()> {
    // An image may have a symbolic link of this name, which must not be followed.
    ignore_not_found(fs::remove_file(path))?;
    if bytes > 0 {
        fallocate(File::create_new(path)?, FallocateFlags::KEEP_SIZE, 0, bytes)?;
    }
    Ok(())
}
