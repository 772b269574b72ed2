//! A directory on the host, beneath which no link is ever followed and no mount entered.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;

use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, openat2};
use rustix::io::Errno;
use smolder_upper::Pinned;

pub struct Base {
    root: OwnedFd,
    /// The host's extended attributes are then neither compared nor written.
    pub(crate) is_staged: bool,
}

impl Base {
    pub fn image(mount: &Path) -> io::Result<Self> {
        Ok(Self { root: File::open(mount)?.into(), is_staged: false })
    }

    /// `source` had no link in it when it was staged.
    pub fn staged(source: &Path) -> io::Result<Self> {
        let root = openat2(
            CWD,
            source,
            OFlags::DIRECTORY | OFlags::CLOEXEC,
            Mode::empty(),
            ResolveFlags::NO_SYMLINKS,
        )?;
        Ok(Self { root, is_staged: true })
    }

    pub(crate) fn open(&self, path: &Path, flags: OFlags) -> rustix::io::Result<File> {
        let (path, resolve) = (
            Path::new(".").join(path),
            ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS | ResolveFlags::NO_XDEV,
        );
        openat2(&self.root, path, flags | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty(), resolve)
            .map(Into::into)
    }

    pub(crate) fn find(&self, path: &Path) -> io::Result<Option<Pinned>> {
        match self.open(path, OFlags::PATH) {
            Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP | Errno::XDEV | Errno::NAMETOOLONG) => Ok(None),
            found => Pinned::new(found?).map(Some),
        }
    }

    /// Never opens a device or a FIFO that has taken the file's place.
    pub(crate) fn read(&self, path: &Path) -> io::Result<File> {
        let file = self.find(path)?.filter(|found| found.status.is_file());
        File::open(
            file.ok_or_else(|| io::Error::other(format!("{path:?} has just changed on the host")))?.path(),
        )
    }
}
