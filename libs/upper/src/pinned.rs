//! An inode that is held open with `O_PATH`.
//!
//! The inode cannot be swapped for another by a rename, and opening it this way has no side effect, even if
//! it is a device or a FIFO.

use std::fs::{File, Metadata};
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use rustix::fs::{Dir, Mode, OFlags, getxattr, listxattr, openat, readlinkat};
use rustix::io::Errno;
use smolder_proto::{Entry, Xattr};

/// The size of a buffer that has room for the largest value, or the longest list, of extended attributes.
pub const XATTR_BUFFER_BYTES: usize = 64 << 10;
/// The prefix of the extended attributes that overlayfs keeps for itself.
pub const OVERLAY_XATTR_PREFIX: &[u8] = b"trusted.overlay.";

/// An open inode of any type, with its metadata.
pub struct Pinned {
    /// The open inode, which cannot be read or written if it was opened with `O_PATH`.
    pub file: File,
    /// The inode's metadata at the time when it was opened.
    pub status: Metadata,
}

impl Pinned {
    /// Pins the inode that `file` has open.
    pub fn new(file: File) -> io::Result<Self> {
        Ok(Self { status: file.metadata()?, file })
    }

    /// Pins the entry `name` of the directory `parent`, without following a symbolic link. Returns `None` if
    /// there is no such entry.
    pub fn open(parent: impl AsFd, name: &[u8]) -> io::Result<Option<Self>> {
        match openat(parent, name, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty()) {
            Err(Errno::NOENT) => Ok(None),
            opened => Self::new(opened?.into()).map(Some),
        }
    }

    /// Returns a path that names the inode itself, even if the inode is a symbolic link.
    pub fn path(&self) -> PathBuf {
        format!("/proc/self/fd/{}", self.file.as_raw_fd()).into()
    }

    /// Lists the entries of a directory, without `.` and `..`.
    pub fn names(&self) -> io::Result<Vec<Vec<u8>>> {
        let mut names = Vec::new();
        for entry in Dir::new(OwnedFd::from(File::open(self.path())?))? {
            let entry = entry?;
            let name = entry.file_name().to_bytes();
            if !matches!(name, b"." | b"..") {
                names.push(name.to_vec());
            }
        }
        Ok(names)
    }

    /// Describes the inode as an entry at depth 0, without overlayfs's own extended attributes. `buffer` is
    /// scratch space of at least 64 KiB.
    pub fn entry(&self, name: Vec<u8>, buffer: &mut [u8]) -> io::Result<Entry> {
        let metadata = &self.status;
        let mut entry = Entry {
            name,
            mode: metadata.mode(),
            uid: metadata.uid(),
            gid: metadata.gid(),
            mtime_seconds: metadata.mtime(),
            mtime_nanos: metadata.mtime_nsec().try_into().unwrap_or(0),
            size: if metadata.is_file() { metadata.len() } else { 0 },
            device: metadata.rdev(),
            ..Entry::default()
        };
        if metadata.is_symlink() {
            entry.target = readlinkat(&self.file, "", [])?.into_bytes();
        }
        for xattr in self.xattrs(buffer)? {
            match xattr.name.strip_prefix(OVERLAY_XATTR_PREFIX) {
                Some(b"opaque") => entry.opaque = xattr.value == b"y",
                Some(b"redirect" | b"metacopy") => {
                    let name = entry.name.escape_ascii();
                    return Err(io::Error::other(format!(
                        "\"{name}\" was written by an overlay with redirect_dir or metacopy on"
                    )));
                }
                // The overlay's other attributes are dropped. A name with a second `overlay.` is kept, since
                // it is the escaped form of an attribute that belongs to an overlay inside the container.
                Some(rest) if !rest.starts_with(b"overlay.") => {}
                _ => entry.xattrs.push(xattr),
            }
        }
        Ok(entry)
    }

    /// Reads all of the inode's extended attributes. `buffer` is scratch space of at least 64 KiB.
    pub fn xattrs(&self, buffer: &mut [u8]) -> io::Result<Vec<Xattr>> {
        let path = self.path();
        let length = match listxattr(&path, &mut *buffer) {
            Err(Errno::OPNOTSUPP) => 0,
            length => length?,
        };
        let names = buffer[..length].to_vec();
        let mut xattrs = Vec::new();
        for name in names.split(|&byte| byte == 0).filter(|name| !name.is_empty()) {
            match getxattr(&path, name, &mut *buffer) {
                // The attribute was removed after it was listed.
                Err(Errno::NODATA) => {}
                length => xattrs.push(Xattr { name: name.into(), value: buffer[..length?].into() }),
            }
        }
        Ok(xattrs)
    }
}
