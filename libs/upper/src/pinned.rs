//! An inode held by `O_PATH`, so that it stays the same one and opening it has no effect.

use std::fs::{File, Metadata};
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use rustix::fs::{Dir, Mode, OFlags, getxattr, listxattr, openat, readlinkat};
use smolder_proto::{Entry, Xattr};

pub struct Pinned {
    pub file: File,
    pub status: Metadata,
}

impl Pinned {
    pub fn new(file: File) -> io::Result<Self> {
        Ok(Self { status: file.metadata()?, file })
    }

    /// `None` if there is no such entry.
    pub fn open(parent: impl AsFd, name: &[u8]) -> io::Result<Option<Self>> {
        match openat(parent, name, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty()) {
            Err(rustix::io::Errno::NOENT) => Ok(None),
            opened => Self::new(opened?.into()).map(Some),
        }
    }

    /// Names the inode itself, even if that is a symbolic link.
    pub fn path(&self) -> PathBuf {
        format!("/proc/self/fd/{}", self.file.as_raw_fd()).into()
    }

    pub fn names(&self) -> io::Result<Vec<Vec<u8>>> {
        let entries = Dir::new(OwnedFd::from(File::open(self.path())?))?;
        let names = entries.map(|entry| Ok(entry?.file_name().to_bytes().to_vec()));
        names.filter(|name| !matches!(name.as_deref(), Ok(b"." | b".."))).collect()
    }

    /// At depth 0, and without the overlay's own attributes.
    pub fn entry(&self, name: Vec<u8>, buffer: &mut [u8]) -> io::Result<Entry> {
        let status = &self.status;
        let mut entry = Entry {
            name,
            mode: status.mode(),
            uid: status.uid(),
            gid: status.gid(),
            mtime_seconds: status.mtime(),
            mtime_nanos: status.mtime_nsec().try_into().unwrap_or(0),
            size: if status.is_file() { status.len() } else { 0 },
            device: status.rdev(),
            ..Entry::default()
        };
        if status.is_symlink() {
            entry.target = readlinkat(&self.file, "", [])?.into_bytes();
        }
        for xattr in self.xattrs(buffer)? {
            match xattr.name.strip_prefix(b"trusted.overlay.") {
                Some(b"opaque") => entry.opaque = xattr.value == b"y",
                Some(b"redirect" | b"metacopy") => {
                    let name = entry.name.escape_ascii();
                    return Err(io::Error::other(format!(
                        "\"{name}\" was written by an overlay with redirect_dir or metacopy on"
                    )));
                }
                // A second `overlay.` escapes an attribute of an overlay inside the container.
                Some(rest) if !rest.starts_with(b"overlay.") => {}
                _ => entry.xattrs.push(xattr),
            }
        }
        Ok(entry)
    }

    /// `buffer` has room for the largest value.
    pub fn xattrs(&self, buffer: &mut [u8]) -> io::Result<Vec<Xattr>> {
        let path = self.path();
        let length = match listxattr(&path, &mut *buffer) {
            Err(rustix::io::Errno::OPNOTSUPP) => 0,
            length => length?,
        };
        let (names, mut xattrs) = (buffer[..length].to_vec(), Vec::new());
        for name in names.split(|&byte| byte == 0).filter(|name| !name.is_empty()) {
            match getxattr(&path, name, &mut *buffer) {
                Err(rustix::io::Errno::NODATA) => {}
                length => xattrs.push(Xattr { name: name.into(), value: buffer[..length?].into() }),
            }
        }
        Ok(xattrs)
    }
}
