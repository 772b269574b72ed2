//! The checkpoints of one containerd namespace, at `checkpoints/NAMESPACE/NAME`.
//!
//! A checkpoint appears and disappears by one rename, so a crash leaves it whole or absent.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use rustix::fs::{CWD, RenameFlags, renameat_with};
use rustix::io::Errno;
use smolder_config::{Config, MIB, Size};
use smolder_sparse::UsageCounter;
use smolder_store::layout::TEMPORARY_PREFIX;
use smolder_store::{ignore_not_found, lock_dir, sync_dirs};

use crate::checkpoint::{Checkpoint, read_record};
use crate::error::CheckpointError;
use crate::files::{CACHED, DISK};
use crate::lineage::random_id;
use crate::name::Name;
use crate::record::Record;

/// The checkpoints of one containerd namespace.
#[derive(Clone)]
pub struct CheckpointStore {
    dir: PathBuf,
    /// The most disk space that the checkpoints of all namespaces may take together.
    quota: Option<Size>,
}

impl CheckpointStore {
    /// Names the checkpoints of `namespace`, which must be a single path component.
    pub fn new(config: &Config, namespace: &str) -> Self {
        Self { dir: config.checkpoints().join(namespace), quota: config.limits.checkpoints }
    }

    /// Lists the checkpoints: first those whose records cannot be read, then the others from the oldest on.
    pub fn list(&self) -> io::Result<Vec<(Name, io::Result<Record>)>> {
        let mut checkpoints = Vec::new();
        for dir in entries(&self.dir)? {
            let Some(name) = dir.file_name().and_then(Name::from_dir_name) else { continue };
            let record = read_record(&dir);
            // A checkpoint that was removed meanwhile is not damaged.
            if record.is_ok() || dir.exists() {
                checkpoints.push((name, record));
            }
        }
        checkpoints.sort_by_cached_key(|(name, record)| {
            (record.as_ref().ok().map(|record| record.origin.unix_millis), name.clone())
        });
        Ok(checkpoints)
    }

    /// Returns the disk space that a checkpoint adds to what `counter` has counted so far.
    pub fn disk_usage(&self, name: &Name, counter: &mut UsageCounter) -> io::Result<u64> {
        disk_usage(&counted_files(&self.path(name))?, counter)
    }

    /// Opens a checkpoint for reading. Any number of readers may have it open at once.
    pub fn open(&self, name: &Name) -> io::Result<Checkpoint> {
        Checkpoint::open(self.path(name)).map_err(|error| self.explain_not_found(name, error))
    }

    /// Fails if `name` is taken, so that a caller can refuse it before doing any work.
    pub fn check_free(&self, name: &Name) -> io::Result<()> {
        if self.path(name).exists() {
            return Err(CheckpointError::AlreadyExists(name.to_string()).into());
        }
        Ok(())
    }

    /// Creates a temporary checkpoint in the store, for a program that has no directory of its own.
    /// If that program crashes, [`Self::remove_abandoned`] removes what it leaves.
    pub fn create_temporary(&self) -> io::Result<Checkpoint> {
        // Without this lock, the new directory would look abandoned until it has its own lock.
        let _lock = self.lock()?;
        Checkpoint::create_temporary(self.temporary_path())
    }

    /// Takes the store's exclusive lock. Whoever changes which images containerd keeps for these
    /// checkpoints must hold it.
    pub fn lock(&self) -> io::Result<File> {
        self.create_dir()?;
        let lock = File::open(&self.dir)?;
        lock.lock()?;
        Ok(lock)
    }

    /// Fails if all checkpoints, with `temporary` and `extra_bytes` more, would exceed `limits.checkpoints`.
    pub fn check_quota(&self, temporary: &Checkpoint, extra_bytes: u64) -> io::Result<()> {
        let Some(limit) = self.quota else { return Ok(()) };
        let mut files = counted_files(&temporary.files.0)?;
        for namespace in entries(self.dir.parent().expect("a namespace's directory has a parent"))? {
            for checkpoint in entries(&namespace)? {
                files.extend(counted_files(&checkpoint)?);
            }
        }
        // This bound counts a shared block once for each file that has it, but is much quicker to compute.
        let upper_bound: u64 =
            files.iter().filter_map(|file| file.metadata().ok()).map(|file| file.blocks() * 512).sum();
        if upper_bound.saturating_add(extra_bytes) <= limit.0 {
            return Ok(());
        }
        let bytes = disk_usage(&files, &mut UsageCounter::default())?.saturating_add(extra_bytes);
        if bytes > limit.0 {
            return Err(
                CheckpointError::OverQuota { needed: Size(bytes.next_multiple_of(MIB)), limit }.into()
            );
        }
        Ok(())
    }

    /// Gives a temporary checkpoint its name, durably. Its files must have been synced.
    ///
    /// Readers can open the checkpoint as soon as `temporary` is dropped.
    pub fn commit(&self, temporary: &mut Checkpoint, name: &Name) -> io::Result<()> {
        self.check_quota(temporary, 0)?;
        let is_new_namespace = !self.dir.exists();
        self.create_dir()?;
        temporary.files.sync_dir()?;
        match renameat_with(CWD, &temporary.files.0, CWD, self.path(name), RenameFlags::NOREPLACE) {
            Err(Errno::EXIST) => return Err(CheckpointError::AlreadyExists(name.to_string()).into()),
            renamed => renamed?,
        }
        temporary.files.0 = self.path(name);
        sync_dirs(&self.dir, if is_new_namespace { 3 } else { 1 })?;
        temporary.persist();
        Ok(())
    }

    /// Removes a checkpoint, after waiting for everyone who has it open. The sandboxes and checkpoints that
    /// descend from it have their own links to all that they need.
    pub fn remove(&self, name: &Name) -> io::Result<()> {
        self.remove_if(name, |_| true)
    }

    /// Does what [`Self::remove`] does, if the checkpoint is still one of [`Self::cached`].
    pub fn remove_if_cached(&self, name: &Name) -> io::Result<()> {
        self.remove_if(name, |dir| dir.join(CACHED).exists())
    }

    /// Returns whether this checkpoint was fetched only because a clone needed it.
    pub fn is_cached(&self, name: &Name) -> bool {
        self.path(name).join(CACHED).exists()
    }

    /// Lists the checkpoints that were fetched only because a clone needed them, each with the time of its last use.
    pub fn cached(&self) -> io::Result<Vec<(Name, SystemTime)>> {
        let describe = |dir: &PathBuf| {
            Some((Name::from_dir_name(dir.file_name()?)?, dir.join(CACHED).metadata().ok()?.modified().ok()?))
        };
        Ok(entries(&self.dir)?.iter().filter_map(describe).collect())
    }

    fn remove_if(&self, name: &Name, is_unwanted: impl Fn(&Path) -> bool) -> io::Result<()> {
        let dir = self.path(name);
        let _lock = lock_dir(&dir).map_err(|error| self.explain_not_found(name, error))?;
        if !is_unwanted(&dir) {
            return Ok(());
        }
        let temporary = self.temporary_path();
        fs::rename(&dir, &temporary)?;
        sync_dirs(&self.dir, 1)?;
        fs::remove_dir_all(temporary)
    }

    /// Removes the temporary directories that nobody has locked. A crash during a creation or a removal
    /// leaves those.
    pub fn remove_abandoned(&self) -> io::Result<()> {
        let _lock = self.lock()?;
        for dir in entries(&self.dir)? {
            if name_starts_with(&dir, TEMPORARY_PREFIX)
                && let Ok(lock) = File::open(&dir)
                && lock.try_lock().is_ok()
            {
                ignore_not_found(fs::remove_dir_all(dir))?;
            }
        }
        Ok(())
    }

    fn path(&self, name: &Name) -> PathBuf {
        self.dir.join(name.to_dir_name())
    }

    fn temporary_path(&self) -> PathBuf {
        self.dir.join(format!("{TEMPORARY_PREFIX}{}", random_id()))
    }

    fn create_dir(&self) -> io::Result<()> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.dir)
    }

    /// Replaces a `NotFound` error by one that names the missing checkpoint.
    fn explain_not_found(&self, name: &Name, error: io::Error) -> io::Error {
        if error.kind() != ErrorKind::NotFound {
            return error;
        }
        let namespace = self.dir.file_name().unwrap_or_default();
        CheckpointError::NotFound(name.to_string(), namespace.into()).into()
    }
}

fn name_starts_with(path: &Path, prefix: &str) -> bool {
    path.file_name().unwrap_or_default().as_encoded_bytes().starts_with(prefix.as_bytes())
}

/// Lists a directory. One that does not exist has no entries.
pub(crate) fn entries(dir: &Path) -> io::Result<Vec<PathBuf>> {
    match fs::read_dir(dir) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
        entries => entries?.map(|entry| Ok(entry?.path())).collect(),
    }
}

/// Lists the files that count as a checkpoint's disk usage. Image disks do not: they are the snapshotter's.
fn counted_files(checkpoint: &Path) -> io::Result<Vec<PathBuf>> {
    let mut files = entries(checkpoint)?;
    files.retain(|file| !name_starts_with(file, DISK));
    Ok(files)
}

fn disk_usage(files: &[PathBuf], counter: &mut UsageCounter) -> io::Result<u64> {
    // A file that does not open has been removed since it was listed.
    files.iter().filter_map(|file| File::open(file).ok()).map(|file| counter.add(&file)).sum()
}
