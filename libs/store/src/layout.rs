//! The names of the files and directories that more than one of Smolder's programs uses.

use std::fs::File;
use std::os::fd::AsRawFd;

/// Begins the name of the directory of a checkpoint, a volume or a drive while it is created or removed.
pub const TEMPORARY_PREFIX: &str = ".passing-";

/// Returns a short path to the entry `name` of the open directory `dir`. The path of a Unix socket may have
/// only 107 bytes, and the directory's real path may be longer.
pub fn proc_fd_path(dir: &File, name: &str) -> String {
    format!("/proc/self/fd/{}/{name}", dir.as_raw_fd())
}

/// The entries of a containerd snapshot's directory that the shim relies on. Every mount of an image goes
/// through `LOWER`, so the shim finds the directory from the mount alone.
pub mod snapshot {
    /// The directory, under `root`, that holds one directory for each snapshot.
    pub const ALL: &str = "snapshots";
    /// A symbolic link to the host's mount of the image.
    pub const LOWER: &str = "lower";
    /// A symbolic link to the image disk.
    pub const DISK: &str = "disk";
    /// The journal of a guest's uppers. While it exists, an index or any blobs beside it are out of date.
    pub const JOURNAL: &str = "upper.journal";
    /// A journal that holds no data, and says where [`UPPER_DISK`] has the data instead.
    pub const UPPER_INDEX: &str = "upper.index";
    /// Returns the name of the blob in which release 0.1.0 saved one upper. Overlay 0 is the container's root, and its
    /// staged directories follow.
    pub fn blob_name(overlay: u32) -> String {
        if overlay == 0 { "saved.erofs".into() } else { format!("staged{overlay}.erofs") }
    }
    /// A file that exists from a task's start until the save at its end. A later task that finds it knows that the
    /// saved files may not be the last that the container had.
    pub const UNSAVED: &str = "unsaved";
    /// A file that stands in for the saved upper in a mount, so that the mount fails with this name in its message.
    /// Only a guest can read an upper on disk, and after a crash the host has no current copy.
    pub const STALE_UPPER: &str = "start-the-container-to-read-its-files";
    /// The disk of an upper on disk. While it exists, a new guest mounts it and is not given the saved files.
    pub const UPPER_DISK: &str = "upper.ext4";
    /// How the host's files were when they were staged. A checkpoint has the file under this name too.
    pub const BASELINE: &str = "survey";
    /// The entries of the staged directories' uppers that have been applied, and that the guest has yet to release. A
    /// checkpoint has the file under this name too.
    pub const APPLIED: &str = "applied";
    /// The name servers that the container was given for its first task, as the lines of a `resolv.conf`.
    pub const RESOLVERS: &str = "resolvers";
    /// Why the shim could not save the upper of a task that has ended. The file is blank if it could.
    pub const SAVE_FAILURE: &str = "save-failure";
    /// A socket in a sandbox's directory. The shim saves the upper for whoever connects, and answers with
    /// one line, which is empty unless the save failed.
    pub const SAVE_SOCKET: &str = "save";
    /// Holds a directory `NAMESPACE+ID` for each sandbox, with its jails and its VM snapshot. Because they
    /// are in here, those never outlive their container.
    pub const SANDBOXES: &str = "sandboxes";
    /// A file that is in a sandbox's directory while the sandbox is suspended. If the container is started
    /// while the file is there, the suspended guest is resumed.
    pub const SUSPEND_RECORD: &str = "asleep.json";
    /// A file in a sandbox's directory that holds the disk space for a large merge, until that merge is done.
    pub const MERGE_RESERVATION: &str = "reservation";
}

/// The entries of `root` that more than one program uses.
pub mod store {
    /// The directory that holds a file for each layer.
    pub const BLOBS: &str = "blobs";
    /// The directory that holds a directory for each image.
    pub const IMAGES: &str = "images";
    /// The image disk, in an image's directory.
    pub const IMAGE_DISK: &str = "disk.erofs";
    /// A file in an image's directory. Each line names a file under [`BLOBS`] that the disk was made from.
    pub const IMAGE_BLOBS: &str = "blobs";
    /// The directory that holds a copy of the installed disk of kernel modules, to which templates link.
    pub const MODULES: &str = "modules";
    /// The directory of the files that the snapshotter is still writing.
    pub const TEMPORARY: &str = "tmp";
    /// The file that the running snapshotter keeps locked.
    pub const LOCK: &str = "lock";
    /// The directory that holds a directory for each template.
    pub const TEMPLATES: &str = "templates";
    /// The directory in which the default template is built ahead of the first container.
    pub const TEMPLATE_BUILD: &str = "template-build";
    /// The directory that holds a directory of downloaded chunks for each unfinished pull.
    pub const PULLS: &str = "pulls";
    /// The directory that holds a directory for each name in `smolder.resume`.
    pub const STATES: &str = "states";
    /// The directory that holds a file for each sleeping sandbox whose memory has gone to the bucket.
    pub const OFFLOADED: &str = "offloaded";
    /// The file that holds the [reserve](crate::reserve).
    pub const RESERVE: &str = "reserve";
    /// The directories that the snapshotter creates.
    pub const DIRECTORIES: [&str; 4] = [BLOBS, IMAGES, super::snapshot::ALL, TEMPORARY];
    /// Every entry that Smolder creates directly under `root`, other than the backing file and temporary files.
    pub const ENTRIES: [&str; 17] = [
        BLOBS,
        IMAGES,
        super::snapshot::ALL,
        TEMPORARY,
        MODULES,
        LOCK,
        TEMPLATES,
        TEMPLATE_BUILD,
        RESERVE,
        PULLS,
        STATES,
        OFFLOADED,
        super::converted::ALL,
        "checkpoints",
        "volumes",
        "drives",
        "keys",
    ];
}

/// The directories under `root` for root filesystems that do not come from Smolder's snapshotter.
pub mod converted {
    /// The directory that holds the others. It also has a `blobs` and an `images`, as `root` does.
    pub const ALL: &str = "converted";
    /// Holds a directory for each container, with the entries of a [snapshot's](super::snapshot).
    pub const CONTAINERS: &str = "converted/containers";
}
