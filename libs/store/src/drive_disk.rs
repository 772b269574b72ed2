//! The filesystem that gives a drive its size: an ext4 in a file, which the host mounts.
//!
//! Only the host's kernel writes this filesystem's blocks. Guests reach its files through their file servers.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use nix::mount::{MsFlags, mount};

use crate::error::StoreError;
use crate::mount::is_mounted;
use crate::reserve::allocate;
use crate::{disk, lock_dir, loop_device};

/// The file in a drive's directory that holds the filesystem.
pub const DISK: &str = "disk.ext4";
/// The magic numbers of ext4, XFS, Btrfs, ZFS, F2FS, tmpfs and overlayfs.
const LOCAL_FILESYSTEMS: [i64; 7] =
    [0xef53, 0x5846_5342, 0x9123_683e, 0x2fc1_2fc1, 0xf2f5_2010, 0x0102_1994, 0x794c_7630];

/// Returns whether `dir` is on a filesystem that only this host has mounted.
pub fn is_local(dir: &Path) -> io::Result<bool> {
    Ok(LOCAL_FILESYSTEMS.contains(&rustix::fs::statfs(dir)?.f_type))
}

/// Makes the filesystem in the drive's directory `dir`, durably.
///
/// All of its space is allocated now. With a sparse file, a full disk would lose writes that had already succeeded.
pub fn create(dir: &Path, bytes: u64) -> io::Result<()> {
    let path = dir.join(DISK);
    let file = disk::create(&path, bytes)?;
    // There is an inode for each block, so that small files can fill the drive.
    disk::format(&path, &["-i", "4096"])?;
    allocate(&file, bytes)?;
    file.sync_all()
}

/// Returns the size of the drive in `dir`, if it has one.
pub fn size(dir: &Path) -> io::Result<Option<u64>> {
    match dir.join(DISK).metadata() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        metadata => Ok(Some(metadata?.len())),
    }
}

/// Mounts the filesystem of the drive in `dir` on `files`, unless it is mounted.
pub fn mount_on(dir: &Path, files: &Path) -> io::Result<()> {
    let _lock = lock_dir(dir)?;
    if is_mounted(files)? {
        return Ok(());
    }
    if !is_local(dir)? {
        return Err(StoreError::SizedDriveShared.into());
    }
    let disk = File::options().read(true).write(true).open(dir.join(DISK))?;
    // The loop device keeps this lock. It shows a mount that this process cannot see, and a second mount would corrupt the filesystem.
    disk.try_lock().or(Err(StoreError::DriveMountedElsewhere))?;
    let device = loop_device::attach_writable(&disk)?;
    // The kernel would initialize the inode tables by punching holes in the file. They read as zeros anyway.
    Ok(mount(
        Some(&device.path),
        files,
        Some("ext4"),
        MsFlags::MS_NODEV | MsFlags::MS_NOSUID,
        Some("noinit_itable"),
    )?)
}

/// Makes the root of a new filesystem, which is mounted on `files`, empty and writable for every user.
pub fn prepare_root(files: &Path) -> io::Result<()> {
    fs::remove_dir(files.join("lost+found"))?;
    fs::set_permissions(files, Permissions::from_mode(0o777))?;
    File::open(files)?.sync_all()
}
