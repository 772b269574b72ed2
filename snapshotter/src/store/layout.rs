//! The store's folders. Files are written in `tmp/` and appear by rename, whole or not at all.

use std::fs::{self, DirBuilder, File};
use std::io::ErrorKind;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use smolder_store::layout::{snapshot, store};
use tempfile::NamedTempFile;

use super::error::{Doing, Error, Result};
use super::record::{Record, Stored};

const RECORD: &str = "snapshot.json";

pub struct Layout {
    root: PathBuf,
    _lock: File,
}

impl Layout {
    pub fn open(root: &Path) -> Result<Self> {
        for folder in store::DIRECTORIES.map(|name| root.join(name)) {
            DirBuilder::new().recursive(true).mode(0o700).create(&folder).doing("create", &folder)?;
        }
        let lock = File::create(root.join(store::LOCK)).doing("create the lock in", root)?;
        lock.try_lock().or(Err(Error::Locked))?;
        let layout = Self { root: root.into(), _lock: lock };
        for leftover in list(&layout.root.join(store::TEMPORARY))? {
            delete(&leftover)?;
        }
        Ok(layout)
    }

    pub fn blobs(&self) -> PathBuf {
        self.root.join(store::BLOBS)
    }

    pub fn blob(&self, name: &str) -> PathBuf {
        self.blobs().join(format!("{name}.erofs"))
    }

    pub fn images(&self) -> PathBuf {
        self.root.join(store::IMAGES)
    }

    pub fn snapshots(&self) -> PathBuf {
        self.root.join(snapshot::ALL)
    }

    pub fn snapshot(&self, id: u64) -> PathBuf {
        self.snapshots().join(id.to_string())
    }

    /// Holds the overlay's upper and work directories, and is where a tmpfs for them goes.
    pub fn writable(&self, id: u64) -> PathBuf {
        self.snapshot(id).join("rw")
    }

    pub fn upper(&self, id: u64) -> PathBuf {
        self.writable(id).join("fs")
    }

    /// A new file, which is removed unless it is published.
    pub fn draft(&self) -> Result<NamedTempFile> {
        NamedTempFile::new_in(self.root.join(store::TEMPORARY)).doing("create a file in", &self.root)
    }

    pub fn save(&self, record: &Record) -> Result<()> {
        let path = self.snapshot(record.id).join(RECORD);
        let draft = self.draft()?;
        let json = serde_json::to_vec(&Stored::V1(record.clone())).doing("encode", &path)?;
        fs::write(draft.path(), json).doing("write", &path)?;
        publish(draft, &path)
    }

    /// Ends a snapshot's existence, so that what remains of its folder is garbage.
    pub fn forget(&self, id: u64) -> Result<()> {
        let folder = self.snapshot(id);
        fs::remove_file(folder.join(RECORD)).doing("remove", &folder)?;
        sync(&folder)
    }

    /// `None` if a crash cut the snapshot's creation or removal short.
    pub fn load(folder: &Path) -> Result<Option<Record>> {
        let path = folder.join(RECORD);
        let json = match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            read => read.doing("read", &path)?,
        };
        let Stored::V1(record) =
            serde_json::from_slice(&json).map_err(|e| Error::Record(path, e.to_string()))?;
        Ok(Some(record))
    }
}

pub fn delete(path: &Path) -> Result<()> {
    match if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) } {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        removed => removed.doing("remove", path),
    }
}

/// Gives a draft its name, durably.
pub fn publish(draft: NamedTempFile, path: &Path) -> Result<()> {
    draft.as_file().sync_all().doing("write", path)?;
    draft.persist(path).map_err(|error| error.error).doing("create", path)?;
    sync(path.parent().unwrap_or(path))
}

pub fn digest(draft: &NamedTempFile) -> Result<[u8; 32]> {
    smolder_sparse::Digest::default().of_file(draft.as_file()).doing("read", draft.path())
}

/// As [`publish`], for a blob or a disk, whose digest is recorded.
pub fn publish_sealed(draft: NamedTempFile, digest: [u8; 32], path: &Path) -> Result<()> {
    smolder_store::integrity::record_known(draft.as_file(), digest)
        .and_then(|()| draft.as_file().sync_all())
        .doing("write", path)?;
    let draft = draft.into_temp_path();
    if smolder_store::integrity::protect(&draft).doing("protect", path)? {
        sync(&draft)?;
    }
    draft.persist(path).map_err(|error| error.error).doing("create", path)?;
    sync(path.parent().unwrap_or(path))
}

pub fn sync(folder: &Path) -> Result<()> {
    File::open(folder).and_then(|folder| folder.sync_all()).doing("sync", folder)
}

pub fn list(folder: &Path) -> Result<Vec<PathBuf>> {
    fs::read_dir(folder)
        .and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect())
        .doing("list", folder)
}
