//! Writes a staged directory's changes to the host.
//!
//! Each step opens its directory afresh from the base, through no link, and acts on one name in it. A file appears by
//! rename, so nothing is ever written through a link of either kind.

use std::ffi::OsStr;
use std::fs::{File, FileTimes, Permissions};
use std::io;
use std::os::unix::fs::{FileExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use rustix::fs::{self, AtFlags, FileType, Gid, Mode, OFlags, Uid};

use crate::survey::{Stamp, stamp};
use crate::{Base, Baseline, Change, ChangeKind, Item};

/// The changes that are to be made in the directory which the container has on `place`.
pub struct Plan<'a> {
    pub base: &'a Base,
    pub place: &'a Path,
    pub changes: &'a [Change<'a>],
}

/// By their paths in the container.
#[derive(Default)]
pub struct Applied {
    pub done: Vec<(PathBuf, ChangeKind)>,
    /// Devices, sockets and set-ID programs, which would give a guest power on the host.
    pub passed_over: Vec<PathBuf>,
}

fn is_safe(item: &Item) -> bool {
    match item.kind() {
        FileType::RegularFile => item.entry.mode & 0o6000 == 0,
        kind => matches!(kind, FileType::Directory | FileType::Symlink | FileType::Fifo),
    }
}

impl Plan<'_> {
    fn wanted(&self) -> impl DoubleEndedIterator<Item = &Change<'_>> {
        self.changes.iter().filter(|change| change.leads_to(&change.after))
    }

    fn named(&self, path: &Path) -> PathBuf {
        self.place.join(path).components().collect()
    }

    fn stamp(&self, path: &Path) -> io::Result<Option<Stamp>> {
        Ok(self.base.find(path)?.map(|found| stamp(&found.status)))
    }

    /// The paths that the host has added, changed or removed since the survey.
    pub fn conflicts(&self, survey: &Baseline) -> io::Result<Vec<PathBuf>> {
        let mut conflicts = Vec::new();
        for Change { path, .. } in self.wanted() {
            let named = self.named(path);
            conflicts.extend((self.stamp(path)?.as_ref() != survey.0.get(&named)).then_some(named));
        }
        Ok(conflicts)
    }

    /// Takes the host's files as they are, so that none is in conflict.
    pub fn accept(&self, survey: &mut Baseline) -> io::Result<()> {
        self.wanted().try_for_each(|change| self.note(&change.path, survey))
    }

    fn note(&self, path: &Path, survey: &mut Baseline) -> io::Result<()> {
        match self.stamp(path)? {
            Some(stamp) => survey.0.insert(self.named(path), stamp),
            None => survey.0.remove(&self.named(path)),
        };
        Ok(())
    }

    /// Stops at the first path that fails, or that the host changes just then. `survey` and `applied` have all that was done.
    pub fn carry_out(&self, survey: &mut Baseline, applied: &mut Applied) -> io::Result<()> {
        let is_a_directory = |item: &Option<Item>| item.as_ref().map(|item| item.kind().is_dir());
        let is_allowed = |change: &&Change| change.after.as_ref().is_none_or(is_safe);
        applied.passed_over.extend(
            self.wanted().filter(|change| !is_allowed(change)).map(|change| self.named(&change.path)),
        );
        let goes = |change: &&Change| {
            change.before.is_some() && is_a_directory(&change.before) != is_a_directory(&change.after)
        };
        let removals = self.wanted().rev().filter(goes).map(|change| (change, None));
        let writes = self.wanted().filter_map(|change| Some((change, Some(change.after.as_ref()?))));
        for (Change { path, verdict, after, .. }, item) in
            removals.chain(writes).filter(|(change, _)| is_allowed(change))
        {
            let (named, now) = (self.named(path), self.stamp(path)?);
            let done = match item {
                _ if now.as_ref().map(|now| &now[..3]) != survey.0.get(&named).map(|then| &then[..3]) => {
                    Err(io::Error::other("the host has just changed it"))
                }
                Some(item) => self.write(path, item),
                None => self.remove(path),
            };
            done.map_err(|error| io::Error::new(error.kind(), format!("{named:?}: {error}")))?;
            self.note(path, survey)?;
            applied.done.extend((item.is_some() || after.is_none()).then_some((named, *verdict)));
        }
        Ok(fs::syncfs(self.base.open("".as_ref(), OFlags::DIRECTORY)?)?)
    }

    fn parent<'p>(&self, path: &'p Path) -> io::Result<(File, &'p OsStr)> {
        let (parent, name) = path.parent().zip(path.file_name()).ok_or(io::ErrorKind::InvalidInput)?;
        Ok((self.base.open(parent, OFlags::DIRECTORY)?, name))
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        let (parent, name) = self.parent(path)?;
        match fs::unlinkat(&parent, name, AtFlags::empty()) {
            Err(rustix::io::Errno::ISDIR) => Ok(fs::unlinkat(&parent, name, AtFlags::REMOVEDIR)?),
            removed => Ok(removed?),
        }
    }

    fn write(&self, path: &Path, item: &Item) -> io::Result<()> {
        let entry = &item.entry;
        let own = |file: &File| {
            fchown(file, Some(entry.uid), Some(entry.gid))?;
            file.set_permissions(Permissions::from_mode(entry.mode & 0o7777))
        };
        if item.kind().is_dir() {
            if self.base.find(path)?.is_none() {
                self.parent(path).and_then(|(parent, name)| Ok(fs::mkdirat(parent, name, Mode::RWXU)?))?;
            }
            return own(&self.base.open(path, OFlags::DIRECTORY)?);
        }
        let ((parent, name), draft) = (self.parent(path)?, format!(".smolder-apply-{}", std::process::id()));
        let make = || match item.kind() {
            FileType::Symlink => {
                fs::symlinkat(&entry.target[..], &parent, &draft)?;
                let (uid, gid) = (Uid::from_raw_unchecked(entry.uid), Gid::from_raw_unchecked(entry.gid));
                Ok(fs::chownat(&parent, &draft, Some(uid), Some(gid), AtFlags::SYMLINK_NOFOLLOW)?)
            }
            FileType::Fifo => {
                fs::mknodat(&parent, &draft, FileType::Fifo, Mode::empty(), 0)?;
                own(&self.base.open(&path.with_file_name(&draft), OFlags::NONBLOCK)?)
            }
            _ => {
                let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
                let file = File::from(fs::openat(&parent, &draft, flags, Mode::empty())?);
                file.set_len(entry.size)?;
                item.data(self.base, path)?.try_for_each(|extent| {
                    extent.and_then(|extent| file.write_all_at(&extent.bytes, extent.offset))
                })?;
                let since = Duration::new(
                    entry.mtime_seconds.try_into().unwrap_or(0),
                    entry.mtime_nanos % 1_000_000_000,
                );
                file.set_times(FileTimes::new().set_modified(SystemTime::UNIX_EPOCH + since))?;
                own(&file).and_then(|()| file.sync_all())
            }
        };
        let made = make().and_then(|()| Ok(fs::renameat(&parent, &draft, &parent, name)?));
        made.inspect_err(|_| fs::unlinkat(&parent, &draft, AtFlags::empty()).unwrap_or(()))
    }
}
