//! A guest's upper, which the guest's shim saves as a blob in the snapshot's directory and replaces by
//! rename.
//!
//! Every function here takes the snapshot's directory.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use smolder_store::layout::proc_fd_path;
use smolder_store::layout::snapshot::{SANDBOXES, SAVE_FAILURE, SAVE_SOCKET, SAVED_BLOB, UPPER_DISK};

use super::error::{Context, Error, Result};
use super::{host_mount, layout};

/// The directory on which the saved upper is mounted.
const MOUNT_POINT: &str = "saved";
/// A hard link to the blob that is mounted. If [`SAVED_BLOB`] is another inode, the shim has saved a newer
/// blob.
const MOUNTED_BLOB: &str = "mounted.erofs";

/// Has each sandbox on the snapshot, running or suspended, save its upper, and waits until they have.
pub fn refresh(dir: &Path) -> Result<()> {
    use ErrorKind::{ConnectionRefused, ConnectionReset, NotFound};
    for sandbox in fs::read_dir(dir.join(SANDBOXES)).into_iter().flatten().flatten() {
        match request_save(&sandbox.path()) {
            // A task that has ended saved its upper before its shim stopped listening.
            Err(error) if matches!(error.kind(), NotFound | ConnectionRefused | ConnectionReset) => {}
            saved => saved.context("get the files of", &sandbox.path())?,
        }
    }
    take_save_failure(dir)
}

/// Asks the shim of a sandbox to save the upper. The shim answers with one line, which is empty on success.
fn request_save(sandbox_dir: &Path) -> io::Result<()> {
    let sandbox_dir = File::open(sandbox_dir)?;
    let mut response = String::new();
    UnixStream::connect(proc_fd_path(&sandbox_dir, SAVE_SOCKET))?.read_to_string(&mut response)?;
    match response.strip_suffix('\n') {
        Some("") => Ok(()),
        Some(failure) => Err(io::Error::other(failure)),
        None => Err(io::Error::other("its shim stopped halfway")),
    }
}

/// Fails if the last task ended without saving its upper, and clears that failure.
///
/// The failure is reported so that nobody takes the older files for the latest. It is reported only once so
/// that a user can still go on with the older files.
fn take_save_failure(dir: &Path) -> Result<()> {
    let path = dir.join(SAVE_FAILURE);
    let contents = fs::read_to_string(&path).unwrap_or_default();
    let reason = contents.trim();
    if reason.is_empty() {
        return Ok(());
    }
    layout::delete(&path)?;
    Err(Error::UpperLost(reason.into()))
}

/// Mounts the latest saved upper, if there is one, and returns the mount point. An overlay that a client has
/// already mounted on an earlier blob keeps showing that earlier blob.
pub fn mount(dir: &Path) -> Result<Option<PathBuf>> {
    let latest = dir.join(SAVED_BLOB);
    let mounted = dir.join(MOUNTED_BLOB);
    let mount_point = dir.join(MOUNT_POINT);
    let inode = |path: &Path| path.metadata().map(|metadata| metadata.ino()).ok();
    if inode(&latest).is_none() {
        return Ok(None);
    }
    fs::create_dir_all(&mount_point).context("create", &mount_point)?;
    let is_stale = inode(&latest) != inode(&mounted);
    if is_stale || !host_mount::is_mounted(&mount_point).context("inspect", &mount_point)? {
        host_mount::unmount(&mount_point).context("unmount", &mount_point)?;
        layout::delete(&mounted)?;
        fs::hard_link(&latest, &mounted).context("mount", &latest)?;
        host_mount::mount_erofs(&mounted, &mount_point).context("mount", &latest)?;
    }
    Ok(Some(mount_point))
}

/// Returns the bytes that the saved upper takes on disk, with those of the upper's own disk if it has one.
pub fn disk_usage(dir: &Path) -> u64 {
    let bytes = |name| dir.join(name).metadata().map_or(0, |file| file.blocks() * 512);
    bytes(SAVED_BLOB) + bytes(UPPER_DISK)
}

/// Unmounts and removes the saved upper.
pub fn discard(dir: &Path) -> Result<()> {
    host_mount::unmount(&dir.join(MOUNT_POINT)).context("unmount the saved upper in", dir)?;
    for name in [MOUNT_POINT, MOUNTED_BLOB, SAVED_BLOB, SAVE_FAILURE, UPPER_DISK] {
        layout::delete(&dir.join(name))?;
    }
    Ok(())
}
