//! The store's directories and files. A file is written in `tmp/` and appears by rename, whole or not at all.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use smolder_store::layout::{snapshot, store};
use smolder_store::{AtomicFile, Seal, ignore_not_found, integrity};
use tempfile::NamedTempFile;

use super::error::{Context, Error, Result};
use super::record::{Record, VersionedRecord};

/// The file in a snapshot's directory that holds its record.
const RECORD: &str = "snapshot.json";
/// The directory in a snapshot's directory that holds the overlay's upper and work directories.
pub const WRITABLE: &str = "rw";

/// The paths under the store's root directory.
#[derive(Clone)]
pub struct Layout {
    root: PathBuf,
}

/// Keeps other snapshotters out of the store until it is dropped.
pub struct RootLock(File);

impl Drop for RootLock {
    /// Closing the file would not be enough, because a parser process that is just starting has a copy of every descriptor.
    fn drop(&mut self) {
        let _ = self.0.unlock();
    }
}

impl Layout {
    pub fn new(root: &Path) -> Self {
        Self { root: root.into() }
    }

    /// Creates the store's directories, and returns a file that keeps other snapshotters out while it is
    /// open.
    pub fn create_and_lock(&self) -> Result<RootLock> {
        for dir in store::DIRECTORIES.map(|name| self.root.join(name)) {
            DirBuilder::new().recursive(true).mode(0o700).create(&dir).context("create", &dir)?;
        }
        let lock = File::create(self.root.join(store::LOCK)).context("create the lock in", &self.root)?;
        lock.try_lock().or(Err(Error::Locked))?;
        Ok(RootLock(lock))
    }

    pub fn temporary_dir(&self) -> PathBuf {
        self.root.join(store::TEMPORARY)
    }

    pub fn blobs_dir(&self) -> PathBuf {
        self.root.join(store::BLOBS)
    }

    pub fn blob(&self, name: &str) -> PathBuf {
        self.blobs_dir().join(format!("{name}.erofs"))
    }

    pub fn images_dir(&self) -> PathBuf {
        self.root.join(store::IMAGES)
    }

    pub fn image_dir(&self, name: &str) -> PathBuf {
        self.images_dir().join(name)
    }

    pub fn snapshots_dir(&self) -> PathBuf {
        self.root.join(snapshot::ALL)
    }

    pub fn snapshot_dir(&self, id: u64) -> PathBuf {
        self.snapshots_dir().join(id.to_string())
    }

    pub fn record(&self, id: u64) -> PathBuf {
        self.snapshot_dir(id).join(RECORD)
    }

    /// Returns the directory that holds a snapshot's upper and work directories. A tmpfs for them is mounted
    /// here.
    pub fn writable_dir(&self, id: u64) -> PathBuf {
        self.snapshot_dir(id).join(WRITABLE)
    }

    pub fn upper_dir(&self, id: u64) -> PathBuf {
        self.writable_dir(id).join("fs")
    }

    pub fn work_dir(&self, id: u64) -> PathBuf {
        self.writable_dir(id).join("work")
    }

    /// Creates a file for a blob or a disk. The file is removed unless it is given to [`publish`].
    pub fn create_temporary(&self) -> Result<NamedTempFile> {
        NamedTempFile::new_in(self.temporary_dir()).context("create a file in", &self.root)
    }

    /// Replaces a small file atomically and durably. Only one thread at a time may use a `temporary_name`.
    pub fn write_file(&self, path: &Path, temporary_name: &str, contents: &[u8]) -> Result<()> {
        let write = || {
            let replacement = AtomicFile::create_at(self.temporary_dir().join(temporary_name), path)?;
            replacement.file().write_all(contents)?;
            replacement.commit()
        };
        write().context("write", path)
    }

    /// Saves a record in its snapshot's directory, which must exist.
    pub fn save_record(&self, record: &Record) -> Result<()> {
        let path = self.record(record.id);
        let json = serde_json::to_vec(&VersionedRecord::V1(record.clone())).context("encode", &path)?;
        self.write_file(&path, &format!("record-{}", record.id), &json)
    }

    /// Removes a record durably. From then on the snapshot does not exist, and its directory is garbage.
    pub fn remove_record(&self, id: u64) -> Result<()> {
        let path = self.record(id);
        fs::remove_file(&path).context("remove", &path)?;
        sync(&self.snapshot_dir(id))
    }

    /// Reads a record. Returns `None` if the snapshot's directory has none, as after a crash in the middle of
    /// the snapshot's creation or removal.
    pub fn load_record(&self, id: u64) -> Result<Option<Record>> {
        let path = self.record(id);
        let is_not_found = |error: io::Error| error.kind() == ErrorKind::NotFound;
        if self.snapshot_dir(id).is_dir() && path.symlink_metadata().is_err_and(is_not_found) {
            return Ok(None);
        }
        let bad_record = |reason| Error::BadRecord { path: path.clone(), reason };
        // Reading a FIFO would block for ever.
        if !path.metadata().context("read", &path)?.is_file() {
            return Err(bad_record("it is not a regular file".into()));
        }
        let json = fs::read(&path).context("read", &path)?;
        let VersionedRecord::V1(record) =
            serde_json::from_slice(&json).map_err(|error| bad_record(error.to_string()))?;
        if record.id != id {
            return Err(bad_record(format!("it has the ID {}", record.id)));
        }
        Ok(Some(record))
    }
}

/// Removes a file or a whole directory, if it exists.
pub fn delete(path: &Path) -> Result<()> {
    ignore_not_found(smolder_upper::remove_tree(path)).context("remove", path)
}

/// Reads a finished blob, and returns the digest that [`publish`] takes.
pub fn digest(file: &NamedTempFile) -> Result<[u8; 32]> {
    smolder_sparse::Digest::default().of_file(file.as_file()).context("read", file.path())
}

/// Stores a finished blob or disk at `path`.
pub fn publish(file: NamedTempFile, seal: impl Into<Seal>, path: &Path) -> Result<()> {
    integrity::publish(file, seal, path).context("write", path)
}

/// Makes a file or a directory durable.
pub fn sync(path: &Path) -> Result<()> {
    File::open(path).and_then(|file| file.sync_all()).context("sync", path)
}

/// Returns the paths of a directory's entries.
pub fn list(dir: &Path) -> Result<Vec<PathBuf>> {
    let entries = fs::read_dir(dir).context("list", dir)?;
    entries.map(|entry| Ok(entry.context("list", dir)?.path())).collect()
}
