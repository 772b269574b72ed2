//! An overlay's upper directory becomes a blob.
//!
//! A container wrote it and may still be writing, so every step is relative to an open directory
//! and no link is followed.

use std::collections::HashMap;
use std::ffi::{CStr, CString, OsStr};
use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, Dir, FileType, Mode, OFlags, getxattr, listxattr, major, minor, openat, readlinkat};

use crate::budget::{Budget, Limits};
use crate::data::DataWriter;
use crate::error::{EntryError, Error};
use crate::tree::{Attributes, Content, Inherits, Node, NodeId, Time, Tree};
use crate::{Summary, format, writer};

/// Writes the blob to the empty file `output`. Equal directories give equal blobs.
pub fn blob_from_directory(directory: &Path, output: &File, limits: Limits) -> Result<Summary, Error> {
    let mut buffer = vec![0; 1 << 16];
    let root = Pinned::open(CWD, directory)?;
    let (attributes, _) = root.attributes(b".", &mut buffer)?;
    let mut walk = Walk {
        tree: Tree::new(attributes, Inherits::Nothing),
        data: DataWriter::new(output),
        budget: Budget::new(limits),
        linked: HashMap::new(),
        buffer,
    };
    let mut open = vec![(Tree::ROOT, root.names()?, root)];
    while let Some((parent, names, directory)) = open.last_mut() {
        let Some(name) = names.pop() else {
            open.pop();
            continue;
        };
        let entry = Pinned::open(&directory.file, Path::new(OsStr::from_bytes(name.to_bytes())))?;
        if let Some(id) = walk.add(*parent, &name, &entry)? {
            open.push((id, entry.names()?, entry));
        }
    }
    writer::write(&walk.tree, output, walk.data.finish()?, format::BLOB_V1)
}

struct Walk<'a> {
    tree: Tree,
    data: DataWriter<'a>,
    budget: Budget,
    /// Files with several names, by inode number.
    linked: HashMap<u64, NodeId>,
    buffer: Vec<u8>,
}

impl Walk<'_> {
    /// Returns the new node if it is a directory.
    fn add(&mut self, parent: NodeId, name: &CStr, entry: &Pinned) -> Result<Option<NodeId>, Error> {
        let name = name.to_bytes();
        let at = |error: EntryError| error.at(name);
        self.budget.entry(name.len())?;
        if let Some(&id) = self.linked.get(&entry.status.ino()) {
            return self.tree.link(parent, name, id).map(|()| None).map_err(at);
        }
        let (attributes, opaque) = entry.attributes(name, &mut self.buffer)?;
        self.budget.metadata(attributes.xattr_bytes())?;
        let device = || {
            let number = entry.status.rdev();
            format::encode_device(major(number).into(), minor(number).into()).ok_or(at(EntryError::BadDevice))
        };
        let content = match FileType::from_raw_mode(entry.status.mode()) {
            FileType::Directory => {
                let id = self.tree.add_directory(parent, name, attributes, Inherits::Nothing).map_err(at)?;
                self.tree.directory_mut(id).opaque = opaque;
                return Ok(Some(id));
            }
            FileType::RegularFile => self.file(entry)?,
            FileType::Symlink => {
                let target = readlinkat(&entry.file, "", []).map_err(Error::reading)?.into_bytes();
                self.budget.metadata(target.len())?;
                Content::Symlink(target.into())
            }
            FileType::CharacterDevice => Content::CharDevice(device()?),
            FileType::BlockDevice => Content::BlockDevice(device()?),
            FileType::Fifo => Content::Fifo,
            FileType::Socket | FileType::Unknown => Content::Socket,
        };
        let id = self.tree.add(parent, name, Node { attributes, content }).map_err(at)?;
        if entry.status.nlink() > 1 {
            self.linked.insert(entry.status.ino(), id);
        }
        Ok(None)
    }

    fn file(&mut self, entry: &Pinned) -> Result<Content, Error> {
        let size = entry.status.len();
        self.budget.file(size)?;
        let (content, base) = self.data.allocate(size)?;
        let file = File::open(entry.path()).map_err(Error::Read)?;
        for extent in smolder_sparse::extents(&file, 0..size) {
            let extent = extent.map_err(Error::Read)?;
            (&file).seek(SeekFrom::Start(extent.start)).map_err(Error::Read)?;
            self.data.fill(base, extent, &mut &file)?;
        }
        Ok(content)
    }
}

/// An inode held by `O_PATH`, so that it stays the same one and opening it has no effect.
struct Pinned {
    file: File,
    status: std::fs::Metadata,
}

impl Pinned {
    fn open(parent: impl std::os::fd::AsFd, name: &Path) -> Result<Self, Error> {
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let file = File::from(openat(parent, name, flags, Mode::empty()).map_err(Error::reading)?);
        Ok(Self { status: file.metadata().map_err(Error::Read)?, file })
    }

    /// Names the inode itself, even if that is a symbolic link.
    fn path(&self) -> PathBuf {
        format!("/proc/self/fd/{}", self.file.as_raw_fd()).into()
    }

    /// Last name first.
    fn names(&self) -> Result<Vec<CString>, Error> {
        let list = || -> io::Result<Vec<CString>> {
            let entries = Dir::new(OwnedFd::from(File::open(self.path())?))?;
            entries.map(|entry| Ok(entry?.file_name().to_owned())).collect()
        };
        let mut names = list().map_err(Error::Read)?;
        names.retain(|name| !matches!(name.to_bytes(), b"." | b".."));
        names.sort_unstable_by(|a, b| b.cmp(a));
        Ok(names)
    }

    /// Its attributes without the overlay's own, and whether those make it opaque.
    fn attributes(&self, shown: &[u8], buffer: &mut [u8]) -> Result<(Attributes, bool), Error> {
        let mut attributes = Attributes {
            permissions: (self.status.mode() & 0o7777) as u16,
            uid: self.status.uid(),
            gid: self.status.gid(),
            mtime: Time {
                seconds: self.status.mtime(),
                nanos: self.status.mtime_nsec().try_into().unwrap_or(0),
            },
            ..Attributes::default()
        };
        let mut opaque = false;
        let path = self.path();
        let length = listxattr(&path, &mut *buffer).map_err(Error::reading)?;
        let names = buffer[..length].to_vec();
        for name in names.split(|&byte| byte == 0).filter(|name| format::split_xattr_name(name).is_some()) {
            let length = getxattr(&path, name, &mut *buffer).map_err(Error::reading)?;
            match name.strip_prefix(b"trusted.overlay.") {
                Some(b"opaque") => opaque = buffer[..length] == *b"y",
                Some(b"redirect" | b"metacopy") => return Err(EntryError::Redirected.at(shown)),
                // A second `overlay.` escapes an attribute of an overlay inside the container.
                Some(rest) if !rest.starts_with(b"overlay.") => {}
                _ if name.starts_with(b"trusted.smolder.") => {}
                _ => drop(attributes.xattrs.insert(name.into(), buffer[..length].into())),
            }
        }
        attributes.check_xattr_sizes().map_err(|error| error.at(shown))?;
        Ok((attributes, opaque))
    }
}
