//! Tells, without reading them, that something has written to a snapshot's large files.
//!
//! A mark is a digest of their sizes and times as of when they were last known to be sound. It is an
//! attribute of the inode, so it holds for every snapshot that links to the file.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::{XattrFlags, getxattr, setxattr};
use rustix::io::Errno;
use sha2::{Digest, Sha256};

use super::{MEMORY, SUMS, SnapshotDir, writable_disk_name};

const ATTRIBUTE: &str = "user.smolder.sound";

type Mark = [u8; 32];

fn set(path: &Path, mark: io::Result<Mark>) {
    // A full disk is no reason to give up a snapshot that is whole.
    let _ = mark.map(|mark| setxattr(path, ATTRIBUTE, &mark, XattrFlags::empty()));
}

fn get(path: &Path) -> rustix::io::Result<Mark> {
    let mut mark = Mark::default();
    getxattr(path, ATTRIBUTE, &mut mark).map(|_| mark)
}

impl SnapshotDir {
    fn mark(&self, names: &[&str], with_inodes: bool) -> io::Result<Mark> {
        let mut hash = Sha256::new();
        for name in names {
            let status = self.path(name).metadata();
            let status = status.map_err(|error| io::Error::new(error.kind(), format!("{name}: {error}")))?;
            let inode = if with_inodes { status.ino() } else { 0 };
            hash.update(format!("{inode} {} {}.{} ", status.len(), status.mtime(), status.mtime_nsec()));
        }
        Ok(hash.finalize().into())
    }

    /// Says that its own memory is sound as it is. If that is lost, it is only read once more.
    pub(super) fn vouch(&self) {
        set(&self.path(MEMORY), self.mark(&[MEMORY, SUMS], true));
    }

    /// Whether the memory that it stands on is as it was when it was last merged or read.
    pub fn is_verified(&self) -> bool {
        let names = self.base();
        match get(&self.path(names[0])) {
            Ok(mark) => self.mark(&names, true).ok() == Some(mark),
            Err(error) => error == Errno::OPNOTSUPP,
        }
    }

    /// For a checkpoint's disks. They have no checksum, which would have each checkpoint read all of them.
    pub(crate) fn seal_stores(&self) -> io::Result<()> {
        for name in (0..self.manifest()?.writable_disks).map(writable_disk_name) {
            set(&self.path(&name), self.mark(&[&name], false));
        }
        Ok(())
    }

    /// A disk with no mark is taken as it is.
    pub(crate) fn check_stores(&self) -> io::Result<()> {
        for name in (0..self.manifest()?.writable_disks).map(writable_disk_name) {
            let now = self.mark(&[&name], false)?;
            if get(&self.path(&name)).is_ok_and(|then| then != now) {
                return Err(io::Error::other(format!("{name} is damaged: its size or its time has changed")));
            }
        }
        Ok(())
    }
}
