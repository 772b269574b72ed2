//! What the upper and the share each have at a name.

use std::ffi::{CStr, CString};
use std::os::fd::{AsFd, OwnedFd};
use std::time::SystemTime;

use rustix::fs::{Dir, FileType, Mode, OFlags, ResolveFlags, Statx, mknodat, openat, openat2};
use rustix::io::{Errno, Result};

use crate::nodes::{Node, metadata};

/// Two changes within one tick of the host's clock leave the same times. A stamp counts only if its file has not changed
/// for this long, which also allows for a guest's clock that is a little ahead.
const SETTLED_SECONDS: i64 = 2;

/// An inode of one layer, with its metadata.
pub struct Found {
    pub node: Node,
    pub metadata: Statx,
}

impl Found {
    /// Opens a path beneath `dir` without following any symbolic link. Returns `None` if nothing is there.
    pub fn open(dir: impl AsFd, path: impl rustix::path::Arg) -> Result<Option<Self>> {
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        match openat2(dir, path, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS) {
            Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP | Errno::NAMETOOLONG) => Ok(None),
            opened => Self::new(opened?).map(Some),
        }
    }

    pub fn new(fd: OwnedFd) -> Result<Self> {
        let metadata = metadata(&fd)?;
        Ok(Self { node: Node::with_metadata(fd, &metadata), metadata })
    }

    pub fn is_dir(&self) -> bool {
        self.node.kind.is_dir()
    }

    /// Returns whether this entry of the upper stands for a deleted name.
    pub fn is_whiteout(&self) -> bool {
        self.node.kind.is_char_device()
            && (self.metadata.stx_rdev_major, self.metadata.stx_rdev_minor) == (0, 0)
    }
}

/// What the share had at a name when the kernel was told of it.
#[derive(Clone, Copy, PartialEq)]
pub enum Stamp {
    Absent,
    /// The file had only just changed, so it may have changed again without any sign.
    Unsettled,
    /// The file's inode number, size, and times of modification and change.
    Settled(u64, u64, [(i64, u32); 2]),
}

impl Stamp {
    pub fn of(found: Option<&Found>) -> Self {
        let Some(Found { metadata, .. }) = found else { return Self::Absent };
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs().cast_signed();
        if now.saturating_sub(metadata.stx_ctime.tv_sec) <= SETTLED_SECONDS {
            return Self::Unsettled;
        }
        let times = [metadata.stx_mtime, metadata.stx_ctime].map(|time| (time.tv_sec, time.tv_nsec));
        Self::Settled(metadata.stx_ino, metadata.stx_size, times)
    }

    /// Replaces the stamp, and returns whether the file may have changed in between.
    pub fn update(&mut self, new: Self) -> bool {
        std::mem::replace(self, new) != new || new == Self::Unsettled
    }
}

/// Returns the name, the type and the inode number of each entry of a directory, without `.` and `..`.
pub fn list(dir: impl AsFd) -> Result<Vec<(CString, FileType, u64)>> {
    let mut entries = Vec::new();
    for entry in Dir::new(openat(dir, c".", OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?)? {
        let entry = entry?;
        if !matches!(entry.file_name().to_bytes(), b"." | b"..") {
            entries.push((entry.file_name().into(), entry.file_type(), entry.ino()));
        }
    }
    Ok(entries)
}

/// Hides the share's entry `name`, in the upper's directory `dir`.
pub fn make_whiteout(dir: impl AsFd, name: &CStr) -> Result<()> {
    mknodat(dir, name, FileType::CharacterDevice, Mode::empty(), 0)
}
