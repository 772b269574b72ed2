//! Recognises a directory or a file of the host's again, also after a reboot.

use std::fs::{File, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

/// The directory or the file that a cached item was made from.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Origin {
    inode: Inode,
    /// The highest ancestor on the same filesystem. While that is missing too, the filesystem is only unmounted.
    filesystem_root: Inode,
    is_in_memory: bool,
}

/// A path and the inode that it had. A device number can change at a reboot, so the inode's birth time stands in for it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Inode {
    path: PathBuf,
    number: u64,
    born_at: Option<SystemTime>,
}

impl Inode {
    fn at(path: &Path) -> io::Result<Self> {
        Ok(Self::of(path, &path.metadata()?))
    }

    fn of(path: &Path, metadata: &Metadata) -> Self {
        Self { path: path.into(), number: metadata.ino(), born_at: metadata.created().ok() }
    }

    /// Returns whether the path is known to name another inode or none.
    fn is_gone(&self) -> bool {
        Self::at(&self.path)
            .map_or_else(|error| error.kind() == io::ErrorKind::NotFound, |inode| inode != *self)
    }
}

impl Origin {
    pub fn of(path: &Path) -> io::Result<Self> {
        let path = path.canonicalize()?;
        let device = path.metadata()?.dev();
        let is_on_device =
            |ancestor: &&Path| ancestor.metadata().is_ok_and(|metadata| metadata.dev() == device);
        let root = path.ancestors().take_while(is_on_device).last().unwrap_or(&path);
        let is_in_memory =
            nix::sys::statfs::statfs(&path)?.filesystem_type() == nix::sys::statfs::TMPFS_MAGIC;
        Ok(Self { inode: Inode::at(&path)?, filesystem_root: Inode::at(root)?, is_in_memory })
    }

    pub fn path(&self) -> &Path {
        &self.inode.path
    }

    /// Returns a file name that stands for this origin.
    pub fn key(&self) -> String {
        digest_name(&self.inode)
    }

    /// Returns whether `file` is this origin, and not something else that has taken its path.
    pub fn is(&self, file: &File) -> io::Result<bool> {
        Ok(Inode::of(self.path(), &file.metadata()?) == self.inode)
    }

    /// Returns whether both origins are one directory, which bind mounts may show at several paths.
    pub fn is_same_inode(&self, other: &Self) -> bool {
        let device = |origin: &Self| origin.path().metadata().map(|metadata| metadata.dev()).ok();
        (self.inode.number, self.inode.born_at) == (other.inode.number, other.inode.born_at)
            && device(self) == device(other)
    }

    /// Returns whether the origin has been removed for good.
    pub fn is_gone(&self) -> bool {
        self.inode.is_gone() && (self.is_in_memory || !self.filesystem_root.is_gone())
    }
}

/// Returns a file name that is derived from `value`.
pub fn digest_name(value: &impl Serialize) -> String {
    hex::encode(&Sha256::digest(serde_json::to_vec(value).unwrap_or_default())[..20])
}
