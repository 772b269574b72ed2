//! Drives: `NAMESPACE/NAME/files` under the drives' root, which other hosts may have too. Each sandbox
//! that has one holds a shared lock on its record.

use std::fs::{self, File, Permissions, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use smolder_config::{Config, StorageName};

use crate::files::still_at;
use crate::shelf::{self, Listed, RECORD, Shelf};

const FILES: &str = "files";

#[derive(Serialize, Deserialize)]
#[serde(tag = "format", rename = "smolder-drive-1")]
struct Record {
    created_unix_millis: u64,
}

pub struct Drives(Shelf);

/// It cannot be removed until this is dropped.
pub struct Drive {
    /// Without links.
    pub files: PathBuf,
    pub created_unix_millis: u64,
    _lock: File,
}

impl Drives {
    /// `namespace` must be one component of a path.
    pub fn new(config: &Config, namespace: &str) -> Self {
        Self(Shelf { folder: config.drives().join(namespace), kind: "drive" })
    }

    /// Any user of a sandbox may write to it. On the host only root can reach it.
    pub fn create(&self, name: &StorageName) -> io::Result<()> {
        self.0.create(name, &Record { created_unix_millis: shelf::now() }, |draft| {
            fs::set_permissions(draft, Permissions::from_mode(0o700))?;
            fs::create_dir(draft.join(FILES))?;
            fs::set_permissions(draft.join(FILES), Permissions::from_mode(0o777))
        })
    }

    /// NFS locks only a file that is open for the same access.
    fn record(&self, name: &StorageName) -> io::Result<File> {
        File::options().read(true).write(true).open(self.0.path(name).join(RECORD))
    }

    pub fn open(&self, name: &StorageName) -> io::Result<Drive> {
        let open = |folder: PathBuf| {
            let lock = self.record(name)?;
            lock.lock_shared()?;
            let lock = still_at(&folder.join(RECORD), lock)?;
            let Record { created_unix_millis } = shelf::read(&folder)?;
            Ok(Drive { files: folder.canonicalize()?.join(FILES), created_unix_millis, _lock: lock })
        };
        open(self.0.path(name)).map_err(self.0.missing(name))
    }

    pub fn list(&self) -> io::Result<Vec<Listed<Drive>>> {
        self.0.list(|name| self.open(name))
    }

    pub fn remove(&self, name: &StorageName) -> io::Result<()> {
        let lock = self.record(name).map_err(self.0.missing(name))?;
        lock.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => {
                io::Error::new(ErrorKind::ResourceBusy, format!("the drive {name} is in use"))
            }
            TryLockError::Error(error) => error,
        })?;
        self.0.remove(name, lock)
    }
}
