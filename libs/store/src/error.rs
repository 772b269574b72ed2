//! The reasons for which the store refuses a request.

use std::ffi::OsString;
use std::fmt;
use std::io::{self, ErrorKind};

use smolder_config::{Size, StorageName};

/// The two kinds of named storage.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StorageKind {
    /// A disk that one sandbox at a time can have.
    Volume,
    /// A directory that many sandboxes can share.
    Drive,
}

impl fmt::Display for StorageKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Volume => "volume",
            Self::Drive => "drive",
        })
    }
}

/// A failure that is not a system call's. It travels inside an [`io::Error`] of the matching kind.
#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    /// The namespace, which is the last field, has no volume or drive of this name.
    #[error("there is no {0} {1} in namespace {2:?}; see `smolder {0} ls`")]
    NotFound(StorageKind, StorageName, OsString),
    /// A volume or a drive of this name exists already.
    #[error("there is already a {0} {1}")]
    AlreadyExists(StorageKind, StorageName),
    /// A drive with a size is on a network filesystem, so another host may have mounted its ext4.
    #[error("a drive on a network filesystem can have no size; create it with `--size unlimited`")]
    SizedDriveShared,
    /// A drive's ext4 is mounted, but not where this process can see it.
    #[error("the drive is mounted in another mount namespace, or was unmounted while it was in use")]
    DriveMountedElsewhere,
    /// A sandbox has the drive attached.
    #[error("the drive {0} is in use")]
    DriveInUse(StorageName),
    /// The sandbox with this ID has the volume attached.
    #[error("the volume {0} is in use by {1}")]
    VolumeInUse(StorageName, String),
    /// A suspended guest has the volume mounted, but the volume has had another holder or other data since.
    #[error("the volume {0} has been replaced or used by another sandbox since this sandbox went to sleep")]
    VolumeChanged(StorageName),
    /// The size that was asked for a volume or a drive is too small or too large.
    #[error("a {kind}'s size must be from {min} to {max}, not {size}")]
    Size {
        /// Whether it is a volume or a drive.
        kind: StorageKind,
        /// The size that was asked for.
        size: Size,
        /// The smallest size that it can have.
        min: Size,
        /// The largest size that it can have.
        max: Size,
    },
    /// A volume, which has this size, was asked to become smaller.
    #[error("the volume {0} has {1}, and never shrinks")]
    VolumeShrinks(StorageName, Size),
    /// The JSON file of this name does not parse.
    #[error("{0} is damaged, or of a later release: {1}")]
    Unreadable(&'static str, serde_json::Error),
    /// A program that makes filesystems could not be started.
    #[error("cannot run {program}; install {package}: {cause}")]
    MkfsMissing {
        /// The program's name.
        program: &'static str,
        /// The package that has the program.
        package: &'static str,
        /// Why it could not be started.
        cause: io::Error,
    },
    /// This program failed to make a filesystem, and printed this.
    #[error("{0}: {1}")]
    MkfsFailed(&'static str, String),
    /// The backing file is mounted, but not where this process can see it.
    #[error("the backing file is mounted in another mount namespace, or was unmounted while it was in use")]
    BackingFileMountedElsewhere,
    /// Mounting the backing file would hide another mount.
    #[error("another filesystem is mounted inside `root`, where the backing file would hide it; unmount it")]
    MountBeneathBackingFile,
    /// The attribute that holds a file's digest does not parse.
    #[error("its record is damaged, or of a later release")]
    DigestUnreadable,
    /// A file does not match its recorded digest.
    #[error("it has changed since it was made; see `smolder verify`")]
    DigestMismatch,
    /// A file has no recorded digest.
    #[error("it has no recorded digest; `smolder verify --record` takes it as it is")]
    DigestMissing,
}

impl From<StoreError> for io::Error {
    fn from(error: StoreError) -> Self {
        use StoreError::*;
        let kind = match error {
            NotFound(..) => ErrorKind::NotFound,
            AlreadyExists(..) => ErrorKind::AlreadyExists,
            DriveInUse(_)
            | DriveMountedElsewhere
            | BackingFileMountedElsewhere
            | MountBeneathBackingFile
            | VolumeInUse(..) => ErrorKind::ResourceBusy,
            Size { .. } | SizedDriveShared | VolumeShrinks(..) => ErrorKind::InvalidInput,
            Unreadable(..) | DigestUnreadable | DigestMismatch => ErrorKind::InvalidData,
            VolumeChanged(_) | MkfsMissing { .. } | MkfsFailed(..) | DigestMissing => ErrorKind::Other,
        };
        Self::new(kind, error)
    }
}
