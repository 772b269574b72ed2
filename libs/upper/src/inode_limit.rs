//! Changes the inode limit of the tmpfs that holds an upper.

use std::io;
use std::path::Path;

use rustix::fs::statvfs;
use rustix::mount::{MountFlags, mount_remount};

/// Limits the tmpfs on `mount_point` to `inodes`, or to the inodes that are in use if those are more.
/// `more_options` are added to the mount options, and are either empty or begin with a comma.
///
/// Restoring an upper can take more inodes than the upper had, so the limit is raised for a restore and then
/// set back with this function. A staged directory is restored through its overlay, and to delete a directory
/// of the lower layer, overlayfs needs a whiteout for each of its entries for a moment. It also keeps a spare whiteout and some extended attributes of its own, which
/// a tmpfs counts toward the inodes, and which depend on the system calls that made the tree.
pub fn fit_inode_limit(mount_point: &Path, inodes: u64, more_options: &str) -> io::Result<()> {
    let stats = statvfs(mount_point)?;
    let limit = inodes.max(stats.f_files - stats.f_ffree);
    Ok(mount_remount(mount_point, MountFlags::empty(), format!("nr_inodes={limit}{more_options}"))?)
}
