//! The file operations of a suspend.
//!
//! Firecracker writes the VM's state and a diff file, while the shim writes the suspend record under a
//! temporary name. The snapshot is whole from the moment at which the record is renamed to `asleep.json`.
//!
//! The record is not an [`AtomicFile`](smolder_store::AtomicFile), which would sync it only at the commit.
//! Here the record's sync overlaps with Firecracker's work.

use std::io;
use std::os::unix::fs::fchown;

use rustix::fs::statvfs;
use rustix::io::Errno;
use smolder_store::layout::snapshot::SUSPEND_RECORD;
use smolder_store::sync_dirs;

use super::dir::Dir;
use super::layers;
use super::names::{BASE_MEMORY, DIFF, NEW_SUSPEND_RECORD, STATE};
use crate::memory::PAGE;

/// Creates the empty files that Firecracker, which runs as `uid`, is to write.
pub fn create_outputs(dir: Dir, uid: u32, keeps_diff: bool) -> io::Result<()> {
    let create = |name| fchown(dir.create(name)?, Some(uid), Some(uid));
    create(STATE)?;
    if keeps_diff { Ok(()) } else { create(DIFF) }
}

/// Returns whether the filesystem's holes are as fine as a page.
pub fn has_exact_holes(dir: Dir) -> io::Result<bool> {
    Ok(statvfs(dir.as_path())?.f_bsize <= PAGE)
}

/// Fails with `ENOSPC` unless the filesystem has room for a merge that shares no blocks with its inputs.
pub fn check_free_space(dir: Dir) -> io::Result<()> {
    let needed = layers::allocated_bytes(dir, &layers::list(dir))
        + dir.allocated_bytes(DIFF)
        + dir.allocated_bytes(BASE_MEMORY);
    let filesystem = statvfs(dir.as_path())?;
    if filesystem.f_bavail * filesystem.f_frsize < needed {
        return Err(Errno::NOSPC.into());
    }
    Ok(())
}

/// Writes and syncs the record under its temporary name.
pub fn stage_record(dir: Dir, json: &[u8]) -> io::Result<()> {
    dir.write_json(NEW_SUSPEND_RECORD, json)
}

/// Gives the staged record its real name, durably. A record that cannot be made durable is removed.
pub fn commit_record(dir: Dir) -> io::Result<()> {
    dir.rename(NEW_SUSPEND_RECORD, SUSPEND_RECORD)?;
    // Before the first merge, the sandbox's directory and its parent may be too new to be durable.
    let dirs_to_sync = if layers::is_merged(dir) { 1 } else { 3 };
    sync_dirs(dir.as_path(), dirs_to_sync).inspect_err(|_| drop(remove_record(dir)))
}

pub fn remove_record(dir: Dir) -> io::Result<()> {
    dir.remove(SUSPEND_RECORD)
}
