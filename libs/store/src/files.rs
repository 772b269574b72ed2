//! Steps on files that the stores of volumes, drives and checkpoints have in common.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use serde::Serialize;

/// Waits for whoever has it locked.
pub fn lock_dir(folder: &Path) -> io::Result<File> {
    let lock = File::open(folder)?;
    lock.lock()?;
    still_at(folder, lock)
}

/// Takes a shared `flock` on `dir`, and waits while another holds the exclusive one.
pub fn lock_dir_shared(dir: &Path) -> io::Result<File> {
    let lock = File::open(dir)?;
    lock.lock_shared()?;
    still_at(dir, lock)
}

/// What was locked may have been removed meanwhile, and its name given to another.
pub(crate) fn still_at(path: &Path, lock: File) -> io::Result<File> {
    if path.metadata()?.ino() == lock.metadata()?.ino() { Ok(lock) } else { Err(ErrorKind::NotFound.into()) }
}

/// Writes `value` as JSON, atomically and durably.
pub(crate) fn write_json(path: &Path, value: &impl Serialize) -> io::Result<()> {
    crate::write_atomically(path, &serde_json::to_vec(value)?)
}

/// Treats the removal of something that does not exist as a success.
pub fn ignore_not_found(removal: io::Result<()>) -> io::Result<()> {
    removal.or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
}
