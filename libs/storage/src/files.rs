//! Steps on files that the stores of volumes, drives and checkpoints have in common.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use serde::Serialize;

/// Waits for whoever has it locked.
pub fn lock_folder(folder: &Path) -> io::Result<File> {
    let lock = File::open(folder)?;
    lock.lock()?;
    still_at(folder, lock)
}

/// What was locked may have been removed meanwhile, and its name given to another.
pub(crate) fn still_at(path: &Path, lock: File) -> io::Result<File> {
    if path.metadata()?.ino() == lock.metadata()?.ino() { Ok(lock) } else { Err(ErrorKind::NotFound.into()) }
}

/// Durably, and by rename.
pub(crate) fn write_json(path: &Path, value: &impl Serialize) -> io::Result<()> {
    let draft = path.with_extension("new");
    fs::write(&draft, serde_json::to_vec(value)?).and_then(|()| File::open(&draft)?.sync_all())?;
    fs::rename(draft, path).and_then(|()| File::open(path.with_file_name(""))?.sync_all())
}
