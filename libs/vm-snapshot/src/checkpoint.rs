//! One checkpoint: a snapshot that never changes, except that its layers are merged once.
//!
//! Two `flock`s order the programs that use a checkpoint. The directory's is always taken first.
//!
//! | Lock on | Shared | Exclusive |
//! |---|---|---|
//! | the directory | Each reader: a clone, a rollback, a diff or an export | The creator, and a removal |
//! | `checkpoint.json` | A reader, while it checks that the checkpoint is loadable | The reader that merges it |
//!
//! A shim of release 0.1.0 takes the directory's exclusive lock for everything, and knows no other
//! lock. That is safe, because whoever holds the lock on `checkpoint.json` holds the directory's too.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use smolder_store::{ignore_not_found, lock_dir, lock_dir_shared};

use crate::error::Incompatibility;
use crate::files::checksum_list::{self, ChecksumList};
use crate::files::dir::Dir;
use crate::files::names::{CACHED, CHECKPOINT_RECORD, NEW_CHECKPOINT_RECORD};
use crate::files::{SnapshotDir, layers, merge, stamps};
use crate::record::Record;

/// An open checkpoint, which nobody can remove until this value is dropped.
///
/// A temporary checkpoint that was never committed to a store is removed on drop.
pub struct Checkpoint {
    /// The checkpoint's files. Until [`Self::make_loadable`] has succeeded, another reader may be merging
    /// the memory files, so a reader must not use those before then.
    pub files: SnapshotDir,
    is_temporary: bool,
    /// Whether other readers may have the checkpoint open too.
    is_shared: bool,
    _dir_lock: File,
}

impl Checkpoint {
    /// Creates an empty checkpoint in place of whatever is in `dir`, which must be on the store's filesystem.
    pub fn create_temporary(dir: PathBuf) -> io::Result<Self> {
        ignore_not_found(fs::remove_dir_all(&dir))?;
        fs::DirBuilder::new().mode(0o700).create(&dir)?;
        let lock = lock_dir(&dir)?;
        Ok(Self { files: SnapshotDir(dir), is_temporary: true, is_shared: false, _dir_lock: lock })
    }

    /// Takes over the temporary checkpoint that another process has left in `dir`, after its [`Self::persist`].
    pub fn take_temporary(dir: PathBuf) -> io::Result<Self> {
        let lock = lock_dir(&dir)?;
        Ok(Self { files: SnapshotDir(dir), is_temporary: true, is_shared: false, _dir_lock: lock })
    }

    /// Opens the checkpoint in `dir` for reading.
    pub(crate) fn open(dir: PathBuf) -> io::Result<Self> {
        let lock = lock_dir_shared(&dir)?;
        Ok(Self { files: SnapshotDir(dir), is_temporary: false, is_shared: true, _dir_lock: lock })
    }

    /// Reads `checkpoint.json`.
    pub fn record(&self) -> io::Result<Record> {
        read_record(&self.files.0)
    }

    /// Writes `checkpoint.json`, with the checksums of the checkpoint's files. This is the last step in
    /// filling a temporary checkpoint.
    pub fn write_record(&self, record: &Record) -> io::Result<()> {
        let dir = self.files.dir();
        layers::adopt_base_if_unchanged(dir)?;
        let mut list = ChecksumList::read(dir)?;
        list.add_states(dir)?;
        stamps::stamp_writable_disks(dir, &mut list)?;
        dir.write_json(CHECKPOINT_RECORD, &list.embed_in(&serde_json::to_vec(record)?)?)?;
        checksum_list::remove(dir)
    }

    /// Checks the checkpoint for damage, and merges its layers unless that is done.
    ///
    /// All of its memory is read only if something has written to the memory since it was last verified.
    pub fn make_loadable(&self) -> io::Result<()> {
        self.files.check_state()?;
        stamps::check_writable_disks(self.files.dir())?;
        if !self.is_shared {
            return self.merge_unless_loadable();
        }

        let merge_lock = File::open(self.files.path(CHECKPOINT_RECORD))?;
        merge_lock.lock_shared()?;
        if self.is_loadable() {
            return Ok(());
        }
        // Another reader may merge the checkpoint between these two calls.
        merge_lock.unlock()?;
        merge_lock.lock()?;
        self.merge_unless_loadable()
    }

    /// Notes that a clone has used the checkpoint, so that the cache removes others first. This does nothing to a checkpoint that
    /// is not in the cache.
    pub fn note_use(&self) {
        let _ = File::open(self.files.path(CACHED)).and_then(|marker| marker.set_modified(SystemTime::now()));
    }

    /// Keeps the directory when this value is dropped.
    pub fn persist(&mut self) {
        self.is_temporary = false;
    }

    fn is_loadable(&self) -> bool {
        self.files.is_merged() && self.files.is_verified()
    }

    fn merge_unless_loadable(&self) -> io::Result<()> {
        if self.is_loadable() {
            return Ok(());
        }
        merge::finish(self.files.dir(), self.files.merge()).map(drop)
    }
}

impl Drop for Checkpoint {
    fn drop(&mut self) {
        if self.is_temporary {
            let _ = fs::remove_dir_all(&self.files.0);
        }
    }
}

/// Reads the record of the checkpoint in `path`. A record is never written in place, so this needs no lock.
pub(crate) fn read_record(path: &Path) -> io::Result<Record> {
    let dir = Dir::new(path);
    // The record of a checkpoint that is too old to load lacks some fields, and its manifest tells why.
    dir.read_json(CHECKPOINT_RECORD).map_err(|error| match dir.manifest() {
        Err(too_old) if Incompatibility::of(&too_old).is_some() => too_old,
        _ => error,
    })
}

/// Durably replaces the record of the checkpoint in `path` by one with another time.
pub(crate) fn set_record_time(path: &Path, unix_millis: u64) -> io::Result<()> {
    let dir = Dir::new(path);
    let mut record = read_record(path)?;
    record.origin.unix_millis = unix_millis;
    dir.write_json(
        NEW_CHECKPOINT_RECORD,
        &ChecksumList::read(dir)?.embed_in(&serde_json::to_vec(&record)?)?,
    )?;
    dir.rename(NEW_CHECKPOINT_RECORD, CHECKPOINT_RECORD)?;
    dir.sync()
}
