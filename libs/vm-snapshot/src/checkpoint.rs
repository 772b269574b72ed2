//! One checkpoint: a snapshot that never changes, but for being merged once.
//!
//! Whoever merges, links to or removes it holds the lock on its folder.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;

use crate::{Record, SnapshotDir, ignore_not_found};

pub(crate) const RECORD: &str = "checkpoint.json";

/// It is locked until this is dropped. A draft that was never kept is removed then.
pub struct Checkpoint {
    pub files: SnapshotDir,
    pub(crate) is_draft: bool,
    _lock: File,
}

impl Checkpoint {
    /// An empty one, in place of whatever is in `folder`. That must be on the store's filesystem.
    pub fn create_temporary(folder: PathBuf) -> io::Result<Self> {
        ignore_not_found(fs::remove_dir_all(&folder))?;
        fs::DirBuilder::new().mode(0o700).create(&folder)?;
        let mut draft = Self::open(folder)?;
        draft.is_draft = true;
        Ok(draft)
    }

    pub(crate) fn open(folder: PathBuf) -> io::Result<Self> {
        let lock = smolder_store::lock_dir(&folder)?;
        Ok(Self { files: SnapshotDir(folder), is_draft: false, _lock: lock })
    }

    pub fn record(&self) -> io::Result<Record> {
        self.files.parse(RECORD)
    }

    /// The last step for a draft.
    pub fn write_record(&self, record: &Record) -> io::Result<()> {
        self.files.keep_as_it_is()?;
        self.files.seal_stores()?;
        self.files.write_json(RECORD, &serde_json::to_vec(record)?)
    }

    /// Merges it unless that is done, and reads all of it if something has written to it since.
    pub fn make_loadable(&self) -> io::Result<()> {
        let files = &self.files;
        files.check_state().and_then(|()| files.check_stores())?;
        if files.is_merged() && files.is_verified() {
            return Ok(());
        }
        files.complete(files.merge()).map(drop)
    }
}

impl Drop for Checkpoint {
    fn drop(&mut self) {
        if self.is_draft {
            let _ = fs::remove_dir_all(&self.files.0);
        }
    }
}
