//! Makes, mounts and grows an XFS filesystem.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;

use rustix::mount::{
    FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsconfig_set_string, fsmount, fsopen,
};

use crate::disk::run_mkfs;

pub const MKFS: &str = "mkfs.xfs";
/// The package that has [`MKFS`].
const PACKAGE: &str = "xfsprogs";
const BLOCK_BYTES: u64 = 4096;

/// The kernel's `struct xfs_growfs_data`.
#[repr(C)]
pub struct Growth {
    blocks: u64,
    /// The percentage of the filesystem that inodes may take, or 0 for no limit.
    max_inode_percent: u32,
}

/// Makes a filesystem with reflinks on `device`, which must have at least 2 GiB.
pub fn format(device: &Path) -> io::Result<()> {
    let options = [
        ["-m", "reflink=1,rmapbt=0"],
        // The sizes of the allocation groups and of the log cannot change, so they must suit a much larger filesystem too.
        ["-d", "agsize=1g"],
        ["-l", "size=128m"],
        ["-i", "maxpct=0"],
        // `-K` keeps mkfs from discarding the device's blocks.
        ["-q", "-K"],
    ];
    run_mkfs(MKFS, PACKAGE, options.as_flattened(), device)
}

/// Mounts the filesystem on no directory, and returns its root. Closing the root unmounts the filesystem.
pub fn mount_detached(device: &Path) -> io::Result<File> {
    let context = fsopen("xfs", FsOpenFlags::FSOPEN_CLOEXEC)?;
    fsconfig_set_string(&context, "source", device)?;
    fsconfig_create(&context)?;
    Ok(fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty())?.into())
}

/// Grows the mounted filesystem of `file` to `bytes`.
#[expect(unsafe_code, reason = "an ioctl has no safe form")]
pub fn grow(file: &File, bytes: u64) -> io::Result<()> {
    nix::ioctl_write_ptr!(xfs_ioc_fsgrowfsdata, b'X', 110, Growth);
    let growth = Growth { blocks: bytes / BLOCK_BYTES, max_inode_percent: 0 };
    // SAFETY: the request reads one `xfs_growfs_data`.
    unsafe { xfs_ioc_fsgrowfsdata(file.as_raw_fd(), &raw const growth) }?;
    Ok(())
}
