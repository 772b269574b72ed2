//! Adds up the space that several programs are about to write, so that the backing file grows enough for all of them.
//!
//! A claim is a sparse file under `STATE/claims`, whose length is the space. It counts for as long as its owner has it locked.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

/// Free space that the backing file keeps until this is dropped.
pub struct Claim {
    _file: NamedTempFile,
}

impl Claim {
    pub(super) fn new(dir: &Path, bytes: u64) -> io::Result<Self> {
        fs::create_dir_all(dir)?;
        let file = NamedTempFile::new_in(dir)?;
        file.as_file().lock()?;
        file.as_file().set_len(bytes)?;
        Ok(Self { _file: file })
    }
}

/// Returns the directory under `state` that holds the claims.
pub fn claims_dir(state: &Path) -> PathBuf {
    state.join("claims")
}

/// Returns the sum of the claims in `dir`, without those of programs that were killed.
pub(super) fn total_bytes(dir: &Path) -> u64 {
    let files =
        fs::read_dir(dir).into_iter().flatten().flatten().filter_map(|entry| File::open(entry.path()).ok());
    let held = files.filter(|file| file.try_lock_shared().is_err());
    held.filter_map(|file| file.metadata().ok()).map(|metadata| metadata.len()).sum()
}
