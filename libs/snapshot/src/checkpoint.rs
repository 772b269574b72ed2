//! One checkpoint: a snapshot that never changes, but for being merged once.
//!
//! Whoever merges, links to or removes it holds the lock on its folder.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;

use crate::files::Stamp;
use crate::{Files, Record, absent};

pub(crate) const RECORD: &str = "checkpoint.json";
/// The stamp that its memory had when that was last known to be sound.
const SOUND: &str = "sound.json";

/// It is locked until this is dropped. A draft that was never kept is removed then.
pub struct Checkpoint {
    pub files: Files,
    pub(crate) is_draft: bool,
    _lock: File,
}

impl Checkpoint {
    /// An empty one, in place of whatever is in `folder`. That must be on the store's filesystem.
    pub fn draft(folder: PathBuf) -> io::Result<Self> {
        absent(fs::remove_dir_all(&folder))?;
        fs::DirBuilder::new().mode(0o700).create(&folder)?;
        let mut draft = Self::open(folder)?;
        draft.is_draft = true;
        Ok(draft)
    }

    pub(crate) fn open(folder: PathBuf) -> io::Result<Self> {
        let lock = smolder_storage::lock_folder(&folder)?;
        Ok(Self { files: Files(folder), is_draft: false, _lock: lock })
    }

    pub fn record(&self) -> io::Result<Record> {
        self.files.parse(RECORD)
    }

    /// The last step for a draft.
    pub fn describe(&self, record: &Record) -> io::Result<()> {
        if self.files.keep_as_it_is()? {
            self.vouch();
        }
        self.files.write_json(RECORD, &serde_json::to_vec(record)?)
    }

    /// Merges it unless that is done, and reads all of it if something has written to it since.
    pub fn make_loadable(&self) -> io::Result<()> {
        let files = &self.files;
        files.check_state()?;
        if !files.is_merged() {
            let merged = files.merge().and_then(|memory| {
                memory.thin(|| false)?;
                files.conclude(&memory)
            });
            merged.inspect_err(|_| drop(files.undo_merge()))?;
        } else if files.parse::<Stamp>(SOUND).ok() == Some(files.stamp()?) {
            return Ok(());
        } else {
            files.verify()?;
        }
        self.vouch();
        Ok(())
    }

    /// Says that its memory is sound as it is. If that is lost, it is only read once more.
    pub fn vouch(&self) {
        let _ = self
            .files
            .stamp()
            .and_then(|stamp| fs::write(self.files.path(SOUND), serde_json::to_vec(&stamp)?));
    }
}

impl Drop for Checkpoint {
    fn drop(&mut self) {
        if self.is_draft {
            let _ = fs::remove_dir_all(&self.files.0);
        }
    }
}
