//! An inode held by `O_PATH`, so that it stays the same one and opening it has no effect.

use std::fs::{File, Metadata};
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::PathBuf;

use rustix::fs::{Dir, Mode, OFlags, getxattr, listxattr, openat};
use smolder_proto::Xattr;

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

    /// `buffer` has room for the largest value.
    pub fn xattrs(&self, buffer: &mut [u8]) -> io::Result<Vec<Xattr>> {
        let path = self.path();
        let length = listxattr(&path, &mut *buffer)?;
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
