//! The names of the files and directories that more than one of Smolder's programs uses.

use std::fs::File;
use std::os::fd::AsRawFd;

/// A socket's path holds 107 bytes, and a folder's may be longer.
pub fn proc_fd_path(folder: &File, name: &str) -> String {
    format!("/proc/self/fd/{}/{name}", folder.as_raw_fd())
}

/// Entries of a snapshot's folder that the shim relies on. Every mount of an image goes through
/// `LOWER`, so the shim finds the folder from the mount alone.
pub mod snapshot {
    /// The folder, under `root`, that holds one folder per snapshot.
    pub const ALL: &str = "snapshots";
    /// A link to the host's mount of the image.
    pub const LOWER: &str = "lower";
    /// A link to the image's disk.
    pub const DISK: &str = "disk";
    /// The shim's: a guest's upper as it was last saved, as a layer's blob.
    pub const SAVED_BLOB: &str = "saved.erofs";
    /// The shim's: the same for each staged directory, from 1.
    pub fn staged_blob(tree: u32) -> String {
        format!("staged{tree}.erofs")
    }
    /// And how the host's files were when they were staged. A checkpoint has it under this name too.
    pub const BASELINE: &str = "survey";
    /// The shim's: why a task that has ended could not save its upper. Blank if it could.
    pub const SAVE_FAILURE: &str = "save-failure";
    /// In a sandbox's folder: where its shim saves the upper for whoever connects. It answers with one
    /// line, which is empty unless that failed.
    pub const SAVE_SOCKET: &str = "save";
    /// The shim's: jails and VM snapshots, which thus never outlive their container.
    pub const SANDBOXES: &str = "sandboxes";
    /// In a sandbox's folder, `NAMESPACE+ID`: there while it sleeps. The container's next start continues it.
    pub const SUSPEND_RECORD: &str = "asleep.json";
}

/// Entries of `root` that more than one program uses.
pub mod store {
    /// Holds a file for each layer.
    pub const BLOBS: &str = "blobs";
    /// Holds a folder for each image.
    pub const IMAGES: &str = "images";
    /// In an image's folder.
    pub const IMAGE_DISK: &str = "disk.erofs";
    /// Beside that: the names of the files under [`BLOBS`] that it was made from, one on each line.
    pub const IMAGE_BLOBS: &str = "blobs";
    /// The snapshotter's files that have no name yet.
    pub const TEMPORARY: &str = "tmp";
    /// Held by the snapshotter that runs.
    pub const LOCK: &str = "lock";
    /// The folders that the snapshotter makes.
    pub const DIRECTORIES: [&str; 4] = [BLOBS, IMAGES, super::snapshot::ALL, TEMPORARY];
}
