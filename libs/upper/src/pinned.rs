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

use crate::source::Found;

/// The size of a buffer that has room for the largest value, or the longest list, of extended attributes.
pub const XATTR_BUFFER_BYTES: usize = 64 << 10;
/// The prefix of the extended attributes that overlayfs keeps for itself.
pub const OVERLAY_XATTR_PREFIX: &[u8] = b"trusted.overlay.";
const CAPABILITIES_XATTR: &[u8] = b"security.capability";
/// The extended attributes that are read by name when a file's attributes cannot be listed. They are those
/// that change what the kernel does with the file.
const KNOWN_XATTRS: [&[u8]; 7] = [
    CAPABILITIES_XATTR,
    b"system.posix_acl_access",
    b"system.posix_acl_default",
    b"trusted.overlay.metacopy",
    b"trusted.overlay.opaque",
    b"trusted.overlay.origin",
    b"trusted.overlay.redirect",
];

/// A device number in the upper half, and an inode number in the lower half.
pub type InodeId = u128;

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

    pub(crate) fn id(&self) -> InodeId {
        u128::from(self.status.dev()) << 64 | u128::from(self.status.ino())
    }

    /// Returns what a [`Source`](crate::Source) reports when it finds this inode.
    pub(crate) fn found(&self) -> Found {
        let has_other_names = !self.status.is_dir() && self.status.nlink() > 1;
        Found { entry: self.status_entry(), link_id: has_other_names.then(|| self.id()) }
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

    /// Describes the inode as an entry at depth 0. `buffer` is scratch space of at least 64 KiB.
    pub fn entry(&self, name: Vec<u8>, buffer: &mut [u8]) -> io::Result<Entry> {
        let mut entry = Entry { name, ..self.status_entry() };
        self.describe(&mut entry, buffer)?;
        Ok(entry)
    }

    /// Returns an entry with only those fields that `stat` gives.
    pub fn status_entry(&self) -> Entry {
        let metadata = &self.status;
        Entry {
            mode: metadata.mode(),
            uid: metadata.uid(),
            gid: metadata.gid(),
            mtime_seconds: metadata.mtime(),
            mtime_nanos: metadata.mtime_nsec().try_into().unwrap_or(0),
            size: if metadata.is_file() { metadata.len() } else { 0 },
            device: metadata.rdev(),
            ..Entry::default()
        }
    }

    /// Adds the inode's link target, its extended attributes and what overlayfs has noted on it to `entry`.
    pub(crate) fn describe(&self, entry: &mut Entry, buffer: &mut [u8]) -> io::Result<()> {
        if self.status.is_symlink() {
            entry.target = readlinkat(&self.file, "", [])?.into_bytes();
        }
        let names = self.xattr_names(buffer)?;
        entry.has_unlisted_xattrs = names.is_none();
        for name in names.unwrap_or_else(|| KNOWN_XATTRS.map(Vec::from).into()) {
            let Some(xattr) = self.xattr(name, buffer)? else { continue };
            match xattr.name.strip_prefix(OVERLAY_XATTR_PREFIX) {
                Some(b"opaque") => entry.opaque = xattr.value == b"y",
                Some(b"redirect") => entry.redirect = xattr.value,
                Some(b"metacopy") => entry.is_metacopy = true,
                Some(b"origin") => entry.is_copied_up = self.status.is_dir(),
                // The overlay's other attributes are dropped. A name with a second `overlay.` is kept, since
                // it is the escaped form of an attribute that belongs to an overlay inside the container.
                Some(rest) if !rest.starts_with(b"overlay.") => {}
                _ => entry.xattrs.push(xattr),
            }
        }
        Ok(())
    }

    /// Returns the sorted names of the inode's extended attributes. `buffer` is scratch space of 64 KiB.
    ///
    /// Returns `None` if the names come to more than 64 KiB. A tmpfs allows that, but no system call can then
    /// list any of them.
    pub(crate) fn xattr_names(&self, buffer: &mut [u8]) -> io::Result<Option<Vec<Vec<u8>>>> {
        let length = match listxattr(self.path(), &mut *buffer) {
            Err(Errno::OPNOTSUPP) => 0,
            Err(Errno::TOOBIG) => return Ok(None),
            length => length?,
        };
        let names = buffer[..length].split(|&byte| byte == 0).filter(|name| !name.is_empty());
        let mut names: Vec<_> = names.map(Vec::from).collect();
        names.sort_unstable();
        Ok(Some(names))
    }

    /// Reads one extended attribute, or returns `None` if the inode does not have it.
    fn xattr(&self, name: Vec<u8>, buffer: &mut [u8]) -> io::Result<Option<Xattr>> {
        let length = match getxattr(self.path(), &name[..], &mut *buffer) {
            Err(Errno::NODATA | Errno::OPNOTSUPP) => return Ok(None),
            // The kernel lets a process set empty capabilities, and then refuses to read them.
            Err(Errno::INVAL) if name == CAPABILITIES_XATTR => 0,
            length => length?,
        };
        Ok(Some(Xattr { name, value: buffer[..length].into() }))
    }
}
