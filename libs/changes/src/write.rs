//! Creates and removes single files in a staged directory on the host.
//!
//! Each operation opens its directory afresh from the base, following no link, and acts on one name in it. A file or a
//! directory appears by rename, so it is whole when it appears, and nothing is ever written through a symbolic link or
//! a hard link.

use std::ffi::OsStr;
use std::fs::{File, FileTimes, Permissions};
use std::io;
use std::os::unix::fs::{FileExt, PermissionsExt, fchown};
use std::path::Path;
use std::time::{Duration, SystemTime};

use rustix::fs::{self, AtFlags, FileType, Gid, Mode, OFlags, Uid};
use rustix::io::Errno;
use smolder_proto::Entry;

use crate::base::Base;
use crate::item::Item;

/// The name under which a file is made. Applies to one directory exclude each other, so one name is enough.
pub(crate) const TEMPORARY_NAME: &str = ".smolder-apply.tmp";

/// Writes to one staged directory.
pub(crate) struct Writer<'a>(pub &'a Base);

impl Writer<'_> {
    /// Removes a file or an empty directory.
    pub fn remove(&self, path: &Path) -> io::Result<()> {
        let (parent, name) = self.open_parent(path)?;
        Ok(unlink(&parent, name)?)
    }

    /// Removes the temporary file from a directory, if an interrupted apply has left it there.
    pub fn remove_temporary(&self, directory: &Path) -> io::Result<()> {
        let temporary = directory.join(TEMPORARY_NAME);
        if self.0.find(&temporary)?.is_some() { self.remove(&temporary) } else { Ok(()) }
    }

    /// Puts `item` at `path`. A directory that exists keeps its entries.
    pub fn write(&self, path: &Path, item: &Item) -> io::Result<()> {
        if item.is_dir() && self.0.find(path)?.is_some() {
            return set_owner_and_mode(&self.0.open(path, OFlags::DIRECTORY)?, &item.entry);
        }
        self.replace(path, |parent| self.create_temporary(parent, path, item))
    }

    /// Makes `path` a hard link to the file at `source`.
    pub fn link(&self, path: &Path, source: &Path) -> io::Result<()> {
        let (source_parent, source_name) = self.open_parent(source)?;
        self.replace(path, |parent| {
            Ok(fs::linkat(source_parent, source_name, parent, TEMPORARY_NAME, AtFlags::empty())?)
        })
    }

    /// Lets `create` make the temporary file in the directory of `path`, and renames that file to `path`.
    fn replace(&self, path: &Path, create: impl FnOnce(&File) -> io::Result<()>) -> io::Result<()> {
        // `AtomicFile` would resolve a path, which the guest's changes could lead through a link.
        let (parent, name) = self.open_parent(path)?;
        let remove_temporary = || unlink(&parent, TEMPORARY_NAME.as_ref());
        // Another sandbox's apply may have been interrupted here. If the name stays taken, `create` reports that.
        let _ = remove_temporary();
        let written =
            create(&parent).and_then(|()| Ok(fs::renameat(&parent, TEMPORARY_NAME, &parent, name)?));
        // The name remains after a failure, and after a rename between two links to one file.
        let _ = remove_temporary();
        written
    }

    /// Opens the directory that holds `path`, and returns it with the last component of `path`.
    fn open_parent<'p>(&self, path: &'p Path) -> io::Result<(File, &'p OsStr)> {
        let (parent, name) = path.parent().zip(path.file_name()).ok_or(io::ErrorKind::InvalidInput)?;
        Ok((self.0.open(parent, OFlags::DIRECTORY)?, name))
    }

    /// Creates the item that belongs at `path` under the temporary name in `parent`.
    fn create_temporary(&self, parent: &File, path: &Path, item: &Item) -> io::Result<()> {
        let entry = &item.entry;
        match item.file_type() {
            FileType::Symlink => {
                fs::symlinkat(&entry.target[..], parent, TEMPORARY_NAME)?;
                let uid = Uid::from_raw_unchecked(entry.uid);
                let gid = Gid::from_raw_unchecked(entry.gid);
                Ok(fs::chownat(parent, TEMPORARY_NAME, Some(uid), Some(gid), AtFlags::SYMLINK_NOFOLLOW)?)
            }
            FileType::Directory => {
                fs::mkdirat(parent, TEMPORARY_NAME, Mode::RWXU)?;
                set_owner_and_mode(
                    &self.0.open(&path.with_file_name(TEMPORARY_NAME), OFlags::DIRECTORY)?,
                    entry,
                )
            }
            FileType::Fifo => {
                fs::mknodat(parent, TEMPORARY_NAME, FileType::Fifo, Mode::empty(), 0)?;
                set_owner_and_mode(
                    &self.0.open(&path.with_file_name(TEMPORARY_NAME), OFlags::NONBLOCK)?,
                    entry,
                )
            }
            _ => {
                let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
                self.fill_file(&fs::openat(parent, TEMPORARY_NAME, flags, Mode::empty())?.into(), path, item)
            }
        }
    }

    fn fill_file(&self, file: &File, path: &Path, item: &Item) -> io::Result<()> {
        let entry = &item.entry;
        file.set_len(entry.size)?;
        for extent in item.extents(self.0, path)? {
            let extent = extent?;
            file.write_all_at(&extent.bytes, extent.offset)?;
        }
        let mtime =
            Duration::new(entry.mtime_seconds.try_into().unwrap_or(0), entry.mtime_nanos % 1_000_000_000);
        file.set_times(FileTimes::new().set_modified(SystemTime::UNIX_EPOCH + mtime))?;
        set_owner_and_mode(file, entry)?;
        file.sync_all()
    }
}

fn unlink(parent: &File, name: &OsStr) -> rustix::io::Result<()> {
    match fs::unlinkat(parent, name, AtFlags::empty()) {
        Err(Errno::ISDIR) => fs::unlinkat(parent, name, AtFlags::REMOVEDIR),
        removed => removed,
    }
}

fn set_owner_and_mode(file: &File, entry: &Entry) -> io::Result<()> {
    fchown(file, Some(entry.uid), Some(entry.gid))?;
    file.set_permissions(Permissions::from_mode(entry.mode & 0o7777))
}
