//! Writes a staged directory's changes to the host.
//!
//! Each step opens its directory afresh from the base, following no link, and acts on one name in it. A file appears
//! by rename, so nothing is ever written through a symbolic link or a hard link.

use std::ffi::OsStr;
use std::fs::{File, FileTimes, Permissions};
use std::io;
use std::os::unix::fs::{FileExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use rustix::fs::{self, AtFlags, FileType, Gid, Mode, OFlags, Uid};
use smolder_proto::Entry;

use crate::base::Base;
use crate::baseline::{Baseline, Stamp};
use crate::compare::{Change, ChangeKind};
use crate::item::Item;

const SET_ID_BITS: u32 = 0o6000;

/// The changes that are to be made in one staged directory.
pub struct ApplyPlan<'a> {
    /// The directory on the host.
    pub base: &'a Base,
    /// Where the container has the directory.
    pub mount_path: &'a Path,
    /// The differences between the host's directory and the container's view of it.
    pub changes: &'a [Change<'a>],
}

/// What applying has done so far, by paths in the container.
#[derive(Default)]
pub struct Applied {
    /// The changes that were made.
    pub done: Vec<(PathBuf, ChangeKind)>,
    /// The devices, sockets and set-ID programs, which would give a guest privileges on the host.
    pub skipped: Vec<PathBuf>,
}

impl ApplyPlan<'_> {
    /// Returns the paths to be written that the host has added, changed or removed since the baseline.
    pub fn conflicts(&self, baseline: &Baseline) -> io::Result<Vec<PathBuf>> {
        let mut conflicts = Vec::new();
        for change in self.needed_changes() {
            let container_path = self.container_path(&change.path);
            if self.host_stamp(&change.path)? != baseline.get(&container_path) {
                conflicts.push(container_path);
            }
        }
        Ok(conflicts)
    }

    /// Records the host's files in the baseline as they are, so that none is in conflict.
    pub fn accept_host_changes(&self, baseline: &mut Baseline) -> io::Result<()> {
        self.needed_changes().try_for_each(|change| self.update_baseline(&change.path, baseline))
    }

    /// Makes the changes durably: first the removals, deepest first, and then the writes.
    ///
    /// Stops at the first path that fails, or that the host changes just then. `baseline` and `applied` then have
    /// everything that was done.
    pub fn execute(&self, baseline: &mut Baseline, applied: &mut Applied) -> io::Result<()> {
        let (changes, skipped): (Vec<_>, Vec<_>) =
            self.needed_changes().partition(|change| change.after.as_ref().is_none_or(is_safe));
        applied.skipped.extend(skipped.iter().map(|change| self.container_path(&change.path)));

        for change in changes.iter().rev().filter(|change| needs_removal(change)) {
            self.step(&change.path, baseline, || self.remove(&change.path))?;
            if change.after.is_none() {
                applied.done.push((self.container_path(&change.path), change.kind));
            }
        }
        for change in changes {
            if let Some(item) = &change.after {
                self.step(&change.path, baseline, || self.write(&change.path, item))?;
                applied.done.push((self.container_path(&change.path), change.kind));
            }
        }
        Ok(fs::syncfs(self.base.open("".as_ref(), OFlags::DIRECTORY)?)?)
    }

    fn needed_changes(&self) -> impl Iterator<Item = &Change<'_>> {
        self.changes.iter().filter(|change| change.is_needed_for(&change.after))
    }

    fn container_path(&self, path: &Path) -> PathBuf {
        self.mount_path.join(path).components().collect()
    }

    fn host_stamp(&self, path: &Path) -> io::Result<Option<Stamp>> {
        Ok(self.base.find(path)?.map(|found| Stamp::of(&found.status)))
    }

    fn update_baseline(&self, path: &Path, baseline: &mut Baseline) -> io::Result<()> {
        baseline.set(self.container_path(path), self.host_stamp(path)?);
        Ok(())
    }

    /// Runs `action` if the host's file at `path` still matches the baseline, and records the result there.
    fn step(
        &self,
        path: &Path,
        baseline: &mut Baseline,
        action: impl FnOnce() -> io::Result<()>,
    ) -> io::Result<()> {
        let container_path = self.container_path(path);
        let expected = baseline.get(&container_path).map(Stamp::without_ctime);
        let outcome = if self.host_stamp(path)?.map(Stamp::without_ctime) == expected {
            action()
        } else {
            Err(io::Error::new(io::ErrorKind::ResourceBusy, "the host has just changed it"))
        };
        outcome.map_err(|error| io::Error::new(error.kind(), format!("{container_path:?}: {error}")))?;
        self.update_baseline(path, baseline)
    }

    /// Opens the directory that holds `path`, and returns it with the last component of `path`.
    fn open_parent<'p>(&self, path: &'p Path) -> io::Result<(File, &'p OsStr)> {
        let (parent, name) = path.parent().zip(path.file_name()).ok_or(io::ErrorKind::InvalidInput)?;
        Ok((self.base.open(parent, OFlags::DIRECTORY)?, name))
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        let (parent, name) = self.open_parent(path)?;
        match fs::unlinkat(&parent, name, AtFlags::empty()) {
            Err(rustix::io::Errno::ISDIR) => Ok(fs::unlinkat(&parent, name, AtFlags::REMOVEDIR)?),
            removed => Ok(removed?),
        }
    }

    fn write(&self, path: &Path, item: &Item) -> io::Result<()> {
        if item.is_dir() {
            return self.write_directory(path, &item.entry);
        }
        // `AtomicFile` would resolve a path, which the guest's changes could lead through a link.
        let (parent, name) = self.open_parent(path)?;
        let temporary = format!(".smolder-apply-{}", std::process::id());
        let written = self
            .create_temporary(&parent, &temporary, path, item)
            .and_then(|()| Ok(fs::renameat(&parent, &temporary, &parent, name)?));
        if written.is_err() {
            let _ = fs::unlinkat(&parent, &temporary, AtFlags::empty());
        }
        written
    }

    fn write_directory(&self, path: &Path, entry: &Entry) -> io::Result<()> {
        if self.base.find(path)?.is_none() {
            let (parent, name) = self.open_parent(path)?;
            fs::mkdirat(parent, name, Mode::RWXU)?;
        }
        set_owner_and_mode(&self.base.open(path, OFlags::DIRECTORY)?, entry)
    }

    /// Creates the link, FIFO or regular file that belongs at `path` under the name `temporary` in `parent`.
    fn create_temporary(&self, parent: &File, temporary: &str, path: &Path, item: &Item) -> io::Result<()> {
        let entry = &item.entry;
        match item.file_type() {
            FileType::Symlink => {
                fs::symlinkat(&entry.target[..], parent, temporary)?;
                let uid = Uid::from_raw_unchecked(entry.uid);
                let gid = Gid::from_raw_unchecked(entry.gid);
                Ok(fs::chownat(parent, temporary, Some(uid), Some(gid), AtFlags::SYMLINK_NOFOLLOW)?)
            }
            FileType::Fifo => {
                fs::mknodat(parent, temporary, FileType::Fifo, Mode::empty(), 0)?;
                set_owner_and_mode(&self.base.open(&path.with_file_name(temporary), OFlags::NONBLOCK)?, entry)
            }
            _ => {
                let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
                self.fill_file(&fs::openat(parent, temporary, flags, Mode::empty())?.into(), path, item)
            }
        }
    }

    fn fill_file(&self, file: &File, path: &Path, item: &Item) -> io::Result<()> {
        let entry = &item.entry;
        file.set_len(entry.size)?;
        for extent in item.extents(self.base, path)? {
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

/// Whether an item can be created on the host without giving the guest privileges there.
fn is_safe(item: &Item) -> bool {
    match item.file_type() {
        FileType::RegularFile => item.entry.mode & SET_ID_BITS == 0,
        file_type => matches!(file_type, FileType::Directory | FileType::Symlink | FileType::Fifo),
    }
}

/// Whether the host's file must be removed: it is deleted, or it turns into or from a directory, which a rename
/// cannot do.
fn needs_removal(change: &Change) -> bool {
    change
        .before
        .as_ref()
        .is_some_and(|before| Some(before.is_dir()) != change.after.as_ref().map(Item::is_dir))
}

fn set_owner_and_mode(file: &File, entry: &Entry) -> io::Result<()> {
    fchown(file, Some(entry.uid), Some(entry.gid))?;
    file.set_permissions(Permissions::from_mode(entry.mode & 0o7777))
}
