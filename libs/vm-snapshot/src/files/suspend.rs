//! The file operations of a suspend.
//!
//! Firecracker writes the VM's state and a diff file, while the shim writes the suspend record under a
//! temporary name. The snapshot is whole from the moment at which the record is renamed to `asleep.json`.
//!
//! The record is not an [`AtomicFile`](smolder_store::AtomicFile), which would sync it only at the commit.
//! Here the record's sync overlaps with Firecracker's work.

use std::io;
use std::os::unix::fs::fchown;

use rustix::io::Errno;
use smolder_store::layout::snapshot::SUSPEND_RECORD;
use smolder_store::reserve::{Reserve, allocate, is_disk_full};
use smolder_store::sync_dirs;

use super::checksum_list::{self, ChecksumList};
use super::dir::Dir;
use super::layers;
use super::names::{BASE_MEMORY, DIFF, MERGE_RESERVATION, NEW_SUSPEND_RECORD, SHARES, STATE};

/// Creates the empty files that Firecracker, which runs as `uid`, is to write.
pub fn create_outputs(dir: Dir, uid: u32, keeps_diff: bool) -> io::Result<()> {
    checksum_list::remove_states(dir, &[STATE, SHARES])?;
    let create = |name| fchown(dir.create(name)?, Some(uid), Some(uid));
    create(STATE)?;
    if keeps_diff { Ok(()) } else { create(DIFF) }
}

/// Fails with `ENOSPC` unless there is sure to be room for a merge that shares no blocks with its inputs.
///
/// The store's reserve is enough for a small merge. A larger one gets a file that holds the space for it.
pub fn reserve_for_merge(dir: Dir, reserve: &Reserve) -> io::Result<()> {
    let needed = layers::allocated_bytes(dir, &layers::list(dir))
        + dir.allocated_bytes(DIFF)
        + dir.allocated_bytes(BASE_MEMORY);
    if !reserve.make_room(needed)? {
        return Err(Errno::NOSPC.into());
    }
    if needed <= reserve.bytes() / 2 {
        return Ok(());
    }
    let allocated = reserve.while_held(|| allocate(&dir.create(MERGE_RESERVATION)?, needed));
    allocated.inspect_err(|_| drop(dir.remove(MERGE_RESERVATION)))
}

/// Runs `merge`. If it finds the disk full, it is run again with the space that was set aside for it.
pub fn with_room_to_merge<T>(
    dir: Dir,
    reserve: &Reserve,
    mut merge: impl FnMut() -> io::Result<T>,
) -> io::Result<T> {
    let merged = match reserve.while_held(&mut merge) {
        Err(error) if is_disk_full(&error) => {
            let reservation = dir.open(MERGE_RESERVATION).ok();
            let _released = reserve.release_with(reservation.as_ref())?;
            merge()
        }
        merged => merged,
    }?;
    dir.remove(MERGE_RESERVATION).map(|()| merged)
}

/// Writes and syncs the record under its temporary name, with the checksums of any layers.
pub fn stage_record(dir: Dir, json: &[u8]) -> io::Result<()> {
    if layers::has_any(dir) {
        return dir.write_json(NEW_SUSPEND_RECORD, &ChecksumList::read(dir)?.embed_in(json)?);
    }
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
