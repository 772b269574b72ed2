//! File operations that the stores of volumes, drives and checkpoints have in common.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::Path;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::atomic::write_atomically;
use crate::error::StoreError;

/// Takes the exclusive `flock` on `dir`, and waits while anyone else has it locked.
pub fn lock_dir(dir: &Path) -> io::Result<File> {
    let lock = File::open(dir)?;
    lock.lock()?;
    check_still_at(dir, &lock)?;
    Ok(lock)
}

/// Takes a shared `flock` on `dir`, and waits while another holds the exclusive one.
pub fn lock_dir_shared(dir: &Path) -> io::Result<File> {
    let lock = File::open(dir)?;
    lock.lock_shared()?;
    check_still_at(dir, &lock)?;
    Ok(lock)
}

/// Creates `dir` for its owner alone unless it exists, and locks it with `lock`. The lock's holder may remove the directory.
pub fn create_locked(dir: &Path, lock: impl Fn(&File) -> io::Result<()>) -> io::Result<File> {
    loop {
        fs::DirBuilder::new().recursive(true).mode(0o700).create(dir)?;
        let locked = File::open(dir)
            .and_then(|file| lock(&file).and_then(|()| check_still_at(dir, &file)).map(|()| file));
        match locked {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            locked => return locked,
        }
    }
}

/// Fails with `NotFound` unless `path` still names the `locked` file. While the caller waited for the
/// lock, the file may have been removed, and its name given to another.
pub(crate) fn check_still_at(path: &Path, locked: &File) -> io::Result<()> {
    if path.metadata()?.ino() == locked.metadata()?.ino() { Ok(()) } else { Err(ErrorKind::NotFound.into()) }
}

/// Syncs `dir` and then its ancestors, `count` directories in all. A new directory is durable only when
/// its parent has been synced too.
pub fn sync_dirs(dir: &Path, count: usize) -> io::Result<()> {
    dir.ancestors().take(count).try_for_each(|dir| File::open(dir)?.sync_all())
}

/// Reads the JSON file `name` in `dir`.
pub(crate) fn read_json<T: DeserializeOwned>(dir: &Path, name: &'static str) -> io::Result<T> {
    let text = fs::read(dir.join(name))?;
    serde_json::from_slice(&text).map_err(|error| StoreError::Unreadable(name, error).into())
}

/// Writes `value` to the JSON file `name` in `dir`, atomically and durably.
pub(crate) fn write_json(dir: &Path, name: &str, value: &impl Serialize) -> io::Result<()> {
    write_atomically(&dir.join(name), &serde_json::to_vec(value)?)
}

/// Treats the removal of something that does not exist as a success.
pub fn ignore_not_found(removal: io::Result<()>) -> io::Result<()> {
    removal.or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

/// Asserts that `json` parses as a `T`, and that the `T` serialises to exactly `json` again.
#[cfg(test)]
pub(crate) fn assert_round_trip<T: Serialize + DeserializeOwned>(json: &str) {
    let parsed: T = serde_json::from_str(json).unwrap();
    let expected: serde_json::Value = serde_json::from_str(json).unwrap();
    assert_eq!(serde_json::to_value(parsed).unwrap(), expected);
}
