//! Drives: directories that sandboxes share, at `NAMESPACE/NAME/files` under the drives' root.
//!
//! The root may be on a network filesystem that other hosts use too. Each sandbox that has a drive attached
//! holds a shared lock on the drive's record.

use std::fs::{self, File, Permissions, TryLockError};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use smolder_config::{Config, StorageName};

use crate::collection::{Collection, Listed, RECORD, unix_millis};
use crate::error::{StorageKind, StoreError};
use crate::files::{check_still_at, read_json};

/// The directory, in a drive's own, that sandboxes see.
const FILES: &str = "files";

#[derive(Serialize, Deserialize)]
#[serde(tag = "format", rename = "smolder-drive-1")]
struct Record {
    created_unix_millis: u64,
}

/// The drives of one containerd namespace.
pub struct Drives(Collection);

/// An open drive, which nobody can remove until this value is dropped.
pub struct Drive {
    /// The directory that sandboxes see. The path has no symbolic links in it.
    pub files: PathBuf,
    /// When the drive was created.
    pub created_unix_millis: u64,
    _lock: File,
}

impl Drives {
    /// Names the drives of `namespace`, which must be a single path component.
    pub fn new(config: &Config, namespace: &str) -> Self {
        Self(Collection::new(config.drives().join(namespace), StorageKind::Drive))
    }

    /// Creates an empty drive. Any user in a sandbox may write to it, but on the host only root can reach it.
    pub fn create(&self, name: &StorageName) -> io::Result<()> {
        self.0.create(name, &Record { created_unix_millis: unix_millis() }, |dir| {
            fs::set_permissions(dir, Permissions::from_mode(0o700))?;
            fs::create_dir(dir.join(FILES))?;
            fs::set_permissions(dir.join(FILES), Permissions::from_mode(0o777))
        })
    }

    /// Opens a drive. Any number of sandboxes may have it open at once.
    pub fn open(&self, name: &StorageName) -> io::Result<Drive> {
        self.lock_and_read(name).map_err(|error| self.0.explain_not_found(name, error))
    }

    /// Opens every drive, in the order of their names.
    pub fn list(&self) -> io::Result<Vec<Listed<Drive>>> {
        self.0.list(|name| self.open(name))
    }

    /// Removes a drive with its files, unless someone has it open.
    pub fn remove(&self, name: &StorageName) -> io::Result<()> {
        let lock = self.open_record(name).map_err(|error| self.0.explain_not_found(name, error))?;
        match lock.try_lock() {
            Ok(()) => self.0.remove(name, lock),
            Err(TryLockError::WouldBlock) => Err(StoreError::DriveInUse(name.clone()).into()),
            Err(TryLockError::Error(error)) => Err(error),
        }
    }

    fn lock_and_read(&self, name: &StorageName) -> io::Result<Drive> {
        let dir = self.0.path(name);
        let lock = self.open_record(name)?;
        lock.lock_shared()?;
        check_still_at(&dir.join(RECORD), &lock)?;
        let Record { created_unix_millis } = read_json(&dir, RECORD)?;
        Ok(Drive { files: dir.canonicalize()?.join(FILES), created_unix_millis, _lock: lock })
    }

    /// Opens a drive's record in order to lock it. NFS grants a shared lock only on a file that is open for
    /// reading, and an exclusive lock only on a file that is open for writing.
    fn open_record(&self, name: &StorageName) -> io::Result<File> {
        File::options().read(true).write(true).open(self.0.path(name).join(RECORD))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::files::assert_round_trip;

    #[test]
    fn the_released_format_keeps_its_field_names() {
        assert_round_trip::<Record>(r#"{"format":"smolder-drive-1","created_unix_millis":1798528000000}"#);
    }
}
