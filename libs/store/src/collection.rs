//! The directory that holds one namespace's volumes, or its drives.
//!
//! Each entry is a directory with a `record.json`. An entry appears and disappears by one rename, so a
//! crash leaves it whole or absent.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use serde::Serialize;
use smolder_config::StorageName;
use tempfile::TempDir;

use crate::error::{StorageKind, StoreError};
use crate::files::{sync_dirs, write_json};
use crate::layout::TEMPORARY_PREFIX;

/// The file that describes an entry.
pub(crate) const RECORD: &str = "record.json";

/// The volumes or the drives in one directory.
#[derive(Clone)]
pub(crate) struct Collection {
    dir: PathBuf,
    kind: StorageKind,
}

/// One volume or drive in a listing. An entry that cannot be read does not hide the others.
pub struct Listed<T> {
    /// The entry's name.
    pub name: StorageName,
    /// What was read of the entry, or why it could not be read.
    pub found: io::Result<T>,
}

impl Collection {
    /// Names the collection in `dir`, which is created with the first entry.
    pub fn new(dir: PathBuf, kind: StorageKind) -> Self {
        Self { dir, kind }
    }

    /// Returns the directory of the entry `name`. It has a plus sign in place of the name's slash.
    pub fn path(&self, name: &StorageName) -> PathBuf {
        self.dir.join(name.to_string().replace('/', "+"))
    }

    /// Replaces a `NotFound` error by one that names the missing entry. Other errors stay as they are.
    pub fn explain_not_found(&self, name: &StorageName, error: io::Error) -> io::Error {
        if error.kind() != ErrorKind::NotFound {
            return error;
        }
        let namespace = self.dir.file_name().unwrap_or_default();
        StoreError::NotFound(self.kind, name.clone(), namespace.into()).into()
    }

    /// Creates the entry `name`, durably. `fill` is given a temporary directory to put the contents in.
    pub fn create(
        &self,
        name: &StorageName,
        record: &impl Serialize,
        fill: impl FnOnce(&Path) -> io::Result<()>,
    ) -> io::Result<()> {
        let _lock = self.lock_for_change()?;
        let mut temporary = self.temporary_dir()?;
        fill(temporary.path())?;
        write_json(temporary.path(), RECORD, record)?;
        // Network filesystems lack RENAME_NOREPLACE, but no rename replaces a directory that has entries.
        fs::rename(&temporary, self.path(name)).map_err(|error| match error.kind() {
            ErrorKind::DirectoryNotEmpty | ErrorKind::AlreadyExists => {
                StoreError::AlreadyExists(self.kind, name.clone()).into()
            }
            _ => error,
        })?;
        temporary.disable_cleanup(true);
        // The collection's directory and its parent may be as new as the entry.
        sync_dirs(&self.dir, 3)
    }

    /// Removes the entry `name`, durably. `entry_lock` is released as soon as nobody can find the entry.
    pub fn remove(&self, name: &StorageName, entry_lock: File) -> io::Result<()> {
        let _lock = self.lock_for_change()?;
        let temporary = self.temporary_dir()?;
        fs::rename(self.path(name), &temporary)?;
        drop(entry_lock);
        sync_dirs(&self.dir, 1)?;
        temporary.close()
    }

    /// Calls `read` for each entry, in the order of their names.
    pub fn list<T>(&self, read: impl Fn(&StorageName) -> io::Result<T>) -> io::Result<Vec<Listed<T>>> {
        let entries = match fs::read_dir(&self.dir) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries?.collect::<io::Result<Vec<_>>>()?,
        };
        let mut names: Vec<StorageName> = entries
            .iter()
            .filter_map(|entry| entry.file_name().to_str()?.replace('+', "/").parse().ok())
            .collect();
        names.sort();
        Ok(names.into_iter().map(|name| Listed { found: read(&name), name }).collect())
    }

    /// Takes the shared lock that a caller holds for as long as it has a temporary directory. A caller
    /// that finds nobody else holding the lock first removes the temporary directories that a crash left.
    fn lock_for_change(&self) -> io::Result<File> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.dir)?;
        let lock = File::open(&self.dir)?;
        if lock.try_lock().is_ok() {
            self.remove_abandoned()?;
        }
        lock.lock_shared()?;
        Ok(lock)
    }

    fn remove_abandoned(&self) -> io::Result<()> {
        for entry in fs::read_dir(&self.dir)?.collect::<io::Result<Vec<_>>>()? {
            if entry.file_name().to_string_lossy().starts_with(TEMPORARY_PREFIX) {
                // Another host does not see the lock, and may still be filling this directory. Renaming it
                // before the removal makes that host's own rename fail, so no half-removed entry appears.
                let _ = self.temporary_dir().and_then(|temporary| fs::rename(entry.path(), &temporary));
            }
        }
        Ok(())
    }

    fn temporary_dir(&self) -> io::Result<TempDir> {
        tempfile::Builder::new().prefix(TEMPORARY_PREFIX).tempdir_in(&self.dir)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_temporary_directory_is_removed_after_a_crash_but_not_while_it_is_being_filled() {
        let root = tempfile::tempdir().unwrap();
        let dir = root.path().join("volumes/default");
        fs::create_dir_all(dir.join(".passing-crashed/data")).unwrap();
        let collection = Collection::new(dir.clone(), StorageKind::Volume);
        let [outer, inner] = ["a", "b"].map(|name| name.parse().unwrap());
        collection.create(&outer, &0, |_| collection.create(&inner, &0, |_| Ok(()))).unwrap();

        let mut names: Vec<_> = fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().file_name()).collect();
        names.sort();
        assert_eq!(names, ["a", "b"]);
    }
}
