//! A host directory or file that the file server offers to the guest.

use std::io;
use std::os::fd::OwnedFd;
use std::path::PathBuf;

use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, openat2};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Share {
    pub source: PathBuf,
    pub destination: PathBuf,
    pub readonly: bool,
    /// With the mounts beneath it.
    pub recursive: bool,
    /// And those that the host makes later.
    pub follows_host: bool,
}

impl Share {
    /// Its source had no link in it at Create. One that is there now may be the guest's.
    pub fn open(&self) -> io::Result<OwnedFd> {
        Ok(openat2(
            CWD,
            &self.source,
            OFlags::PATH | OFlags::CLOEXEC,
            Mode::empty(),
            ResolveFlags::NO_SYMLINKS,
        )?)
    }
}
