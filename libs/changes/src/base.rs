//! The directory on the host that lies beneath an upper.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, openat2};
use rustix::io::Errno;
use smolder_upper::Pinned;

/// An open directory, beneath which no symbolic link is ever followed and no mount is entered.
pub struct Base {
    root: OwnedFd,
    is_staged: bool,
}

impl Base {
    /// Opens the mount of an image.
    pub fn image(mount: &Path) -> io::Result<Self> {
        Ok(Self { root: File::open(mount)?.into(), is_staged: false })
    }

    /// Opens a staged directory. Its path had no symbolic link when it was staged, so one is refused here.
    pub fn staged(source: &Path) -> io::Result<Self> {
        let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
        let root = openat2(CWD, source, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)?;
        Ok(Self { root, is_staged: true })
    }

    /// Whether this is a staged directory, whose extended attributes are neither compared nor written.
    pub(crate) fn is_staged(&self) -> bool {
        self.is_staged
    }

    /// Opens a path that is relative to the base.
    pub(crate) fn open(&self, path: &Path, flags: OFlags) -> rustix::io::Result<File> {
        let flags = flags | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS | ResolveFlags::NO_XDEV;
        openat2(&self.root, Path::new(".").join(path), flags, Mode::empty(), resolve).map(Into::into)
    }

    /// Returns the file at `path`, or `None` if there is none that can be reached without a link or a mount.
    pub(crate) fn find(&self, path: &Path) -> io::Result<Option<Pinned>> {
        match self.open(path, OFlags::PATH) {
            Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP | Errno::XDEV | Errno::NAMETOOLONG) => Ok(None),
            found => Pinned::new(found?).map(Some),
        }
    }

    /// Opens a regular file for reading. Never opens a device or a FIFO that has taken the file's place.
    pub(crate) fn open_regular(&self, path: &Path) -> io::Result<File> {
        match self.find(path)? {
            Some(found) if found.status.is_file() => File::open(found.path()),
            _ => Err(io::Error::new(
                io::ErrorKind::ResourceBusy,
                format!("{path:?} has just changed on the host"),
            )),
        }
    }
}

impl AsFd for Base {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.root.as_fd()
    }
}
