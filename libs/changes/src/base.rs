//! The directory on the host that lies beneath an upper.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::path::{Component, Path, PathBuf};

use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, openat2, readlinkat};
use rustix::io::Errno;
use smolder_upper::Pinned;

/// The most symbolic links that Linux follows in one path.
const MAX_SYMLINKS: usize = 40;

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

    /// Reads a regular file. Returns `None` if there is none at `path`, or if it is larger than `max_bytes`.
    pub(crate) fn read(&self, path: &Path, max_bytes: usize) -> io::Result<Option<Vec<u8>>> {
        let is_readable = |found: &Pinned| found.status.is_file() && found.status.len() <= max_bytes as u64;
        let Some(found) = self.find(path)?.filter(is_readable) else { return Ok(None) };
        let mut bytes = Vec::new();
        File::open(found.path())?.take(max_bytes as u64).read_to_end(&mut bytes)?;
        Ok(Some(bytes))
    }

    /// Works out which path of the base a program on the host would reach through `path`, which is either relative to
    /// the base or absolute on the host. The path need not exist. Returns `None` if it ends outside the base.
    ///
    /// The base's symbolic links are read and passed to `visit_link`, and nothing outside the base is opened.
    pub(crate) fn resolve(
        &self,
        path: &Path,
        mut visit_link: impl FnMut(&Path),
    ) -> io::Result<Option<PathBuf>> {
        let root = fs::read_link(format!("/proc/self/fd/{}", self.root.as_raw_fd()))?;
        let mut resolved = root.clone();
        let mut rest = path.to_owned();
        let mut link_count = 0;
        while let Some(component) = rest.components().next() {
            let mut next: PathBuf = rest.components().skip(1).collect();
            match component {
                Component::CurDir => {}
                Component::ParentDir => drop(resolved.pop()),
                name => resolved.push(name),
            }
            if let Ok(inside) = resolved.strip_prefix(&root)
                && let Some(link) = self.find(inside)?.filter(|found| found.status.is_symlink())
            {
                link_count += 1;
                if link_count > MAX_SYMLINKS {
                    return Ok(None);
                }
                visit_link(inside);
                next = PathBuf::from(OsString::from_vec(readlinkat(&link.file, "", [])?.into_bytes()))
                    .join(next);
                resolved.pop();
            }
            rest = next;
        }
        Ok(resolved.strip_prefix(&root).ok().map(Into::into))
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
