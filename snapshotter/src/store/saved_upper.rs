//! A guest's upper, which the guest's shim saves in the snapshot's directory.
//!
//! Every function here takes the snapshot's directory.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};

use smolder_erofs::may_fail_lookups;
use smolder_journal::{SavedUpper, SavedUppers};
use smolder_store::layout::snapshot::{
    JOURNAL, SANDBOXES, SAVE_FAILURE, STALE_UPPER, UNSAVED, UPPER_DISK, UPPER_INDEX, blob_name,
};
use smolder_store::{mount as host_mount, request_save};
use walkdir::WalkDir;

use super::error::{Context, Error, Result};
use super::layout;

/// The directory on which the saved upper is mounted.
const MOUNT_POINT: &str = "saved";
/// The filesystem that is mounted: a hard link to the blob, or a view of the journal.
const MOUNTED: &str = "mounted.erofs";
/// A symbolic link whose target is the [version](SavedUppers::version) of the upper that is mounted.
const MOUNTED_VERSION: &str = "mounted.version";

/// Has each sandbox on the snapshot, running or suspended, save its upper, and waits until they have. Returns whether
/// the saved upper is as recent as anything that the container's next task would get.
pub fn refresh(dir: &Path) -> Result<bool> {
    use ErrorKind::{ConnectionRefused, ConnectionReset, NotFound};
    let mut has_saved = false;
    for sandbox in fs::read_dir(dir.join(SANDBOXES)).into_iter().flatten().flatten() {
        match request_save(&sandbox.path()) {
            // A task that has ended saved its upper before its shim stopped listening.
            Err(error) if matches!(error.kind(), NotFound | ConnectionRefused | ConnectionReset) => {}
            saved => has_saved = saved.context("get the files of", &sandbox.path()).map(|()| true)?,
        }
    }
    take_save_failure(dir)?;
    Ok(has_saved || !(dir.join(UNSAVED).exists() && dir.join(UPPER_DISK).exists()))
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
/// already mounted on an earlier save keeps showing that earlier save.
pub fn mount(dir: &Path) -> Result<Option<PathBuf>> {
    let saved = open_all(dir)?;
    let Some(version) = saved.version() else { return Ok(None) };
    let mount_point = dir.join(MOUNT_POINT);
    let version_link = dir.join(MOUNTED_VERSION);
    fs::create_dir_all(&mount_point).context("create", &mount_point)?;
    let is_current = fs::read_link(&version_link).is_ok_and(|mounted| mounted == Path::new(&version));
    if !is_current || !host_mount::is_mounted(&mount_point).context("inspect", &mount_point)? {
        host_mount::unmount(&mount_point).context("unmount", &mount_point)?;
        layout::delete(&version_link)?;
        layout::delete(&dir.join(MOUNTED))?;
        mount_saved(dir, &saved, &mount_point).context("mount the saved upper in", dir)?;
        symlink(version, &version_link).context("create", &version_link)?;
    }
    Ok(Some(mount_point))
}

fn mount_saved(dir: &Path, saved: &SavedUppers, mount_point: &Path) -> io::Result<()> {
    let path = dir.join(MOUNTED);
    if saved.commit().is_none() {
        fs::hard_link(dir.join(blob_name(0)), &path)?;
        return host_mount::mount_erofs(&path, mount_point);
    }
    let output = File::create_new(&path)?;
    let devices = saved.write_view(&output)?;
    match host_mount::mount_erofs_view(&path, &devices, mount_point) {
        // Before Linux 5.16, EROFS has no option for a second device.
        Err(error) if error.kind() == ErrorKind::InvalidInput => {
            output.set_len(0)?;
            saved.write_copy(&output)?;
            host_mount::mount_erofs(&path, mount_point)
        }
        mounted => mounted,
    }
}

/// Returns whether the kernel refuses to look up a file of the saved upper that [`mount`] has mounted. The format rules
/// that out for nearly every upper, and only the others are searched.
pub fn has_failing_lookup(dir: &Path) -> Result<bool> {
    let path = dir.join(MOUNTED);
    let may_fail = File::open(&path).and_then(|file| may_fail_lookups(&file)).context("read", &path)?;
    let mut entries = WalkDir::new(dir.join(MOUNT_POINT)).into_iter();
    Ok(may_fail && entries.any(|entry| entry.and_then(|entry| entry.metadata()).is_err()))
}

/// Returns a path to put in the place of the saved upper's mount point. The shim ignores it, and any mount with it
/// fails, so that no program takes older files for the container's.
pub fn stale_placeholder(dir: &Path) -> Result<PathBuf> {
    let placeholder = dir.join(STALE_UPPER);
    File::create(&placeholder).context("create", &placeholder)?;
    Ok(placeholder)
}

/// Opens the latest saved upper, if there is one. Unlike its mount, the result has all of the upper. The upper may
/// refer to the image, so `mount_image` is called first.
pub fn open(dir: &Path, mount_image: impl FnOnce() -> Result<()>) -> Result<Option<SavedUpper>> {
    let saved = open_all(dir)?;
    if saved.version().is_none() {
        return Ok(None);
    }
    mount_image()?;
    saved.resolved_root().context("read the saved upper in", dir)
}

fn open_all(dir: &Path) -> Result<SavedUppers> {
    SavedUppers::open(dir).map_err(io::Error::from).context("read the saved upper in", dir)
}

/// Returns the bytes that the saved upper takes on disk, with those of the upper's own disk if it has one.
pub fn disk_usage(dir: &Path) -> u64 {
    let bytes = |name| dir.join(name).metadata().map_or(0, |file| file.blocks() * 512);
    bytes(JOURNAL) + bytes(UPPER_INDEX) + bytes(&blob_name(0)) + bytes(UPPER_DISK)
}

/// Unmounts and removes the saved upper.
pub fn discard(dir: &Path) -> Result<()> {
    host_mount::unmount(&dir.join(MOUNT_POINT)).context("unmount the saved upper in", dir)?;
    let mounted = [MOUNT_POINT, MOUNTED, MOUNTED_VERSION, STALE_UPPER];
    let saved = [JOURNAL, UPPER_INDEX, &blob_name(0), SAVE_FAILURE, UNSAVED, UPPER_DISK];
    for name in mounted.into_iter().chain(saved) {
        layout::delete(&dir.join(name))?;
    }
    Ok(())
}
