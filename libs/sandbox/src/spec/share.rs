//! A host directory or file that the file server offers to the guest.

use std::io;
use std::os::fd::OwnedFd;
use std::path::PathBuf;

use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, openat2};
use serde::{Deserialize, Serialize};
use smolder_proto::SHARES_DIR;

/// A host path that a container mounts through the file server.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Share {
    /// The path on the host, with its symbolic links resolved.
    pub source: PathBuf,
    /// The mount point in the container.
    pub destination: PathBuf,
    /// Whether the host refuses the guest's writes.
    pub readonly: bool,
    /// Whether the share includes the host's mounts beneath `source`.
    pub recursive: bool,
    /// Whether the share also includes the mounts that the host makes beneath `source` later.
    pub follows_host: bool,
}

impl Share {
    /// Opens the source with `O_PATH`, and fails if its path has a symbolic link.
    ///
    /// The path had no link when the container was created, so a link in it may have been made by the guest.
    pub fn open(&self) -> io::Result<OwnedFd> {
        let flags = OFlags::PATH | OFlags::CLOEXEC;
        Ok(openat2(CWD, &self.source, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)?)
    }
}

/// Returns the path in the guest of the share with this index.
pub fn guest_path(index: usize) -> String {
    format!("{SHARES_DIR}/{index}")
}
