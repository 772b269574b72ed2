//! Replaces a file so that a crash leaves either its old contents or its new ones.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

/// A file that is written under a temporary name, and gets its real name only when it is durable.
///
/// Dropping it without a call to [`Self::commit`] removes the temporary file.
pub struct AtomicFile {
    file: File,
    temporary: PathBuf,
    path: PathBuf,
    is_renamed: bool,
}

impl AtomicFile {
    /// Begins to replace `path`. The temporary file is `path` with `.new` appended, so only one writer at a
    /// time may replace a given path.
    pub fn create(path: &Path) -> io::Result<Self> {
        Self::create_at(path.with_added_extension("new"), path)
    }

    /// Begins to replace `path`, with a temporary file of the caller's choice on the same filesystem.
    pub fn create_at(temporary: PathBuf, path: &Path) -> io::Result<Self> {
        let file = File::options().read(true).write(true).create(true).truncate(true).open(&temporary)?;
        Ok(Self { file, temporary, path: path.into(), is_renamed: false })
    }

    /// Returns the temporary file, for the caller to fill.
    pub fn file(&self) -> &File {
        &self.file
    }

    /// Syncs the file, renames it into place, and syncs its directory.
    pub fn commit(mut self) -> io::Result<()> {
        self.file.sync_all()?;
        fs::rename(&self.temporary, &self.path)?;
        self.is_renamed = true;
        File::open(self.path.with_file_name("."))?.sync_all()
    }
}

impl Drop for AtomicFile {
    fn drop(&mut self) {
        if !self.is_renamed {
            let _ = fs::remove_file(&self.temporary);
        }
    }
}

/// Replaces the contents of `path` with `bytes`, atomically and durably.
pub fn write_atomically(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let replacement = AtomicFile::create(path)?;
    replacement.file().write_all(bytes)?;
    replacement.commit()
}
