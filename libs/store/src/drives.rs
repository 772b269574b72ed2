//! Drives: directories that sandboxes share, at `NAMESPACE/NAME/files` under the drives' root.
//!
//! The root may be on a network filesystem that other hosts use too. Each sandbox that has a drive attached
//! holds a shared lock on the drive's record. A drive that has a size is a filesystem of its own, which is mounted on `files`.

use std::fs::{self, File, Permissions, TryLockError};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use smolder_config::{Config, Size, StorageName};

use crate::collection::{Collection, Listed, RECORD};
use crate::error::{StorageKind, StoreError};
use crate::files::{check_still_at, read_json};
use crate::mount::unmount;
use crate::reserve::Reserve;
use crate::time::now_millis;
use crate::volumes::MIN_VOLUME_SIZE;
use crate::{disk, drive_disk};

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
    /// The drive's size, if it has one.
    pub size_bytes: Option<u64>,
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
    pub fn create(&self, name: &StorageName, size: Option<Size>, reserve: &Reserve) -> io::Result<()> {
        self.0.create(name, &Record { created_unix_millis: now_millis() }, |dir| {
            fs::set_permissions(dir, Permissions::from_mode(0o700))?;
            fs::create_dir(dir.join(FILES))?;
            fs::set_permissions(dir.join(FILES), Permissions::from_mode(0o777))?;
            let Some(size) = size else { return Ok(()) };
            if !(MIN_VOLUME_SIZE.0..=disk::MAX_BYTES).contains(&size.0) {
                return Err(StoreError::Size {
                    kind: StorageKind::Drive,
                    size,
                    min: MIN_VOLUME_SIZE,
                    max: Size(disk::MAX_BYTES),
                }
                .into());
            }
            if !drive_disk::is_local(dir)? {
                return Err(StoreError::SizedDriveShared.into());
            }
            if reserve.shares_filesystem_with(dir) {
                reserve.check_free_space_for(size.0)?;
            }
            drive_disk::create(dir, size.0)
        })?;
        let drive = self.open(name)?;
        if size.is_some() { drive_disk::prepare_root(&drive.files) } else { Ok(()) }
    }

    /// Returns whether other hosts may have these drives too. Two hosts cannot mount one ext4, so such drives can have no size.
    pub fn may_be_shared(config: &Config) -> io::Result<bool> {
        let root = config.drives();
        Ok(!drive_disk::is_local(root.ancestors().find(|dir| dir.exists()).unwrap_or(&root))?)
    }

    /// Opens the drives of every namespace, which mounts those that have a size. Returns the errors.
    pub fn mount_all(config: &Config) -> Vec<io::Error> {
        if Self::may_be_shared(config).unwrap_or(true) {
            return Vec::new();
        }
        let namespaces = fs::read_dir(config.drives()).into_iter().flatten().flatten();
        let drives = namespaces.flat_map(|dir| Self::new(config, &dir.file_name().to_string_lossy()).list());
        drives.flatten().filter_map(|drive| drive.found.err()).collect()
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
            Ok(()) => unmount(&self.0.path(name).join(FILES)).and_then(|()| self.0.remove(name, lock)),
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
        let files = dir.canonicalize()?.join(FILES);
        let size_bytes = drive_disk::size(&dir)?;
        if size_bytes.is_some() {
            drive_disk::mount_on(&dir, &files)?;
        }
        Ok(Drive { files, size_bytes, created_unix_millis, _lock: lock })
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
