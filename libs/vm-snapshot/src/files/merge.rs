//! Merges a snapshot's base, layers and diff file into a memory file of its own.
//!
//! The inputs are removed only when the result is durable, and a merge gives the same result however often
//! it is repeated. So merging again repairs a crash at any point.

use std::io;

use rustix::fs::statvfs;

use super::checksum_list::{self, ChecksumList};
use super::dir::{Dir, make_readonly};
use super::names::{BASE_CHECKSUMS, BASE_MEMORY, CHECKSUMS, DIFF, MANIFEST, MEMORY, OWN_AND_BASE, PAGE_MAP};
use super::{layers, stamps, state};
use crate::error::Damage;
use crate::manifest::Manifest;
use crate::memory::{Memory, PAGE, PageMap};

/// Opens the snapshot's own memory.
pub fn open_memory(dir: Dir) -> io::Result<Memory> {
    Ok(Memory::new(dir.open(MEMORY)?, dir.open(CHECKSUMS)?, state::page_map(dir)?))
}

/// Merges the snapshot. All of its memory is verified if something else has written to that memory.
pub fn merge(dir: Dir) -> io::Result<Memory> {
    if stamps::is_memory_verified(dir) { merge_unverified(dir) } else { merge_and_verify(dir) }
}

/// Merges the snapshot, and then checks every page. The merge comes first, because the layers or the diff
/// file may replace the pages that are damaged.
pub fn merge_and_verify(dir: Dir) -> io::Result<Memory> {
    let bytes = dir.manifest()?.memory_bytes();
    let merged = merge_unverified(dir)?;
    let [memory, checksums] = layers::lowest_files(dir);
    merged.verify(bytes).map_err(|cause| Damage::Memory { memory, checksums, cause })?;
    Ok(merged)
}

/// Makes a merge durable, and then removes its inputs.
pub fn commit(dir: Dir, memory: &Memory) -> io::Result<()> {
    memory.sync()?;
    stamps::mark_memory_verified(dir);
    checksum_list::replace_after_merge(dir)?;
    if !layers::is_merged(dir) {
        // The entries of the new files must be durable before the base goes,
        dir.sync()?;
        dir.remove(BASE_MEMORY)?;
        dir.remove(BASE_CHECKSUMS)?;
        // and the base must be gone for good before the layers go, or a crash would leave the base alone.
        dir.sync()?;
    }
    layers::remove_all(dir).and(dir.remove(DIFF))
}

/// Punches out the free pages of a merge that succeeded, and commits it. If anything failed, this gives
/// back the disk space of a first merge instead.
pub fn finish(dir: Dir, merged: io::Result<Memory>) -> io::Result<Memory> {
    let finished = merged.and_then(|memory| {
        // This also repairs a free page that disagrees with its checksum, as a crash in this step leaves it.
        memory.punch_free_pages(|| false)?;
        commit(dir, &memory)?;
        Ok(memory)
    });
    if finished.is_err() && !layers::is_merged(dir) {
        let _ = layers::remove_own_memory(dir);
    }
    finished
}

/// Makes a merged snapshot out of a VM state and a diff file that holds all of the guest's memory.
pub fn init_base(dir: Dir, manifest: &Manifest, map: PageMap) -> io::Result<()> {
    dir.write_json(PAGE_MAP, &serde_json::to_vec(&map)?)?;
    dir.write_json(MANIFEST, &serde_json::to_vec(manifest)?)?;
    create_blank_memory(dir)?;
    commit(dir, &merge_unverified(dir)?)?;
    dir.sync()
}

/// Replaces the snapshot's memory by a base of zeros, for a diff file that will hold all of the guest's
/// memory. A page of zeros then comes out right even if the filesystem stores it as a hole, whichever
/// release merges it. The new base is durable once the directory is synced.
pub fn reset_base(dir: Dir) -> io::Result<()> {
    checksum_list::remove(dir)?;
    dir.remove(BASE_MEMORY)?;
    create_blank_memory(dir)?.sync()?;
    stamps::mark_memory_verified(dir);
    layers::share_as_base(dir)
}

fn merge_unverified(dir: Dir) -> io::Result<Memory> {
    // Where blocks are larger than a page, as they usually are on ZFS, every release writes only full
    // snapshots. Release 0.1.0 does not reset the base for them.
    merge_diffs(dir, statvfs(dir.as_path())?.f_bsize > PAGE)
}

/// Merges the layers and the diff file. If they `are_full`, the newest replaces all that lies under it, and
/// its holes are zeros.
pub fn merge_diffs(dir: Dir, are_full: bool) -> io::Result<Memory> {
    // Layers beside a merged memory file are left over from a commit, and that file has their pages already.
    let is_merged = layers::is_merged(dir);
    let mut diffs = if is_merged { Vec::new() } else { ChecksumList::read(dir)?.open_layers(dir)? };
    if dir.has(DIFF) {
        diffs.push((DIFF.into(), dir.open(DIFF)?));
    }
    if !diffs.is_empty() {
        state::finalize(dir)?;
    }

    if are_full && let Some(newest) = diffs.pop() {
        diffs = vec![newest];
        create_blank_memory(dir)?;
    } else if !is_merged {
        copy_base(dir)?;
    }
    let memory = open_memory(dir)?;
    for (name, diff) in diffs {
        if diff.metadata()?.len() != memory.pages.metadata()?.len() {
            let [lowest, _] = layers::lowest_files(dir);
            return Err(Damage::DiffLength { diff: name, memory: lowest }.into());
        }
        memory.merge(&diff)?;
    }
    Ok(memory)
}

/// Gives the snapshot a new memory file of its own, which holds only zeros.
fn create_blank_memory(dir: Dir) -> io::Result<Memory> {
    let map = state::page_map(dir)?;
    let bytes = dir.manifest()?.memory_bytes();
    let memory = Memory::blank(dir.create(MEMORY)?, dir.create(CHECKSUMS)?, map, bytes)?;
    make_readonly(&memory.pages)?;
    Ok(memory)
}

/// Copies the base and its checksums to new files of the snapshot's own.
fn copy_base(dir: Dir) -> io::Result<()> {
    for (own, base) in OWN_AND_BASE {
        let copy = dir.create(own)?;
        smolder_sparse::copy_on_write_by_page(&copy);
        smolder_sparse::copy(&dir.open(base)?, &copy)?;
        make_readonly(&copy)?;
    }
    Ok(())
}
