//! A guest's upper, which its shim saves as a blob in the snapshot's folder and replaces by rename.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use smolder_store::layout::proc_fd_path;
use smolder_store::layout::snapshot::{SANDBOXES, SAVE_FAILURE, SAVE_SOCKET, SAVED_BLOB};

use super::error::{Doing, Error, Result};
use super::{host_mount, layout};

const MOUNT: &str = "saved";
/// A second name for the blob that is mounted, which tells when there is a newer one.
const MOUNTED_BLOB: &str = "mounted.erofs";

/// Has each guest that runs or sleeps on the snapshot save its upper, and waits for that.
pub fn refresh(folder: &Path) -> Result<()> {
    use ErrorKind::{ConnectionRefused, ConnectionReset, NotFound};
    let ask = |sandbox: &Path| {
        let (sandbox, mut failure) = (File::open(sandbox)?, String::new());
        UnixStream::connect(proc_fd_path(&sandbox, SAVE_SOCKET))?.read_to_string(&mut failure)?;
        match failure.strip_suffix('\n') {
            Some("") => Ok(()),
            failure => Err(io::Error::other(failure.unwrap_or("its shim stopped halfway"))),
        }
    };
    for sandbox in fs::read_dir(folder.join(SANDBOXES)).into_iter().flatten().flatten() {
        match ask(&sandbox.path()) {
            // A task saves its upper before it stops listening.
            Err(error) if matches!(error.kind(), NotFound | ConnectionRefused | ConnectionReset) => {}
            asked => asked.doing("get the files of", &sandbox.path())?,
        }
    }
    // Told once, so that nobody takes the older files for the latest, and anybody can go on with them.
    let cause = fs::read_to_string(folder.join(SAVE_FAILURE)).unwrap_or_default().trim().to_owned();
    if cause.is_empty() {
        return Ok(());
    }
    layout::delete(&folder.join(SAVE_FAILURE))?;
    Err(Error::Unsaved(cause))
}

/// Mounts the latest blob, if there is one. Overlays on an earlier one keep that.
pub fn mount(folder: &Path) -> Result<Option<PathBuf>> {
    let [latest, mounted, point] = [SAVED_BLOB, MOUNTED_BLOB, MOUNT].map(|name| folder.join(name));
    let inode = |path: &Path| path.metadata().map(|status| status.ino()).ok();
    if inode(&latest).is_none() {
        return Ok(None);
    }
    fs::create_dir_all(&point).doing("create", &point)?;
    if inode(&latest) != inode(&mounted) || !host_mount::is_mounted(&point).doing("inspect", &point)? {
        host_mount::unmount(&point).doing("unmount", &point)?;
        layout::delete(&mounted)?;
        fs::hard_link(&latest, &mounted)
            .and_then(|()| host_mount::erofs(&mounted, &point))
            .doing("mount", &latest)?;
    }
    Ok(Some(point))
}

pub fn bytes(folder: &Path) -> u64 {
    folder.join(SAVED_BLOB).metadata().map_or(0, |blob| blob.blocks() * 512)
}

pub fn discard(folder: &Path) -> Result<()> {
    host_mount::unmount(&folder.join(MOUNT)).doing("unmount the saved upper in", folder)?;
    [MOUNT, MOUNTED_BLOB, SAVED_BLOB, SAVE_FAILURE]
        .iter()
        .try_for_each(|name| layout::delete(&folder.join(name)))
}
