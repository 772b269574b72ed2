//! How snapshots share their memory: a base, and layers over it.
//!
//! A guest runs on after a checkpoint, so its diff file cannot be merged into the file that the guest has
//! mapped. The diff file becomes a layer instead. `changes.0`, `changes.1` and so on lie over the base in
//! that order and, like the base, are never written again. A checkpoint is a directory of links to them.

use std::io;

use super::dir::Dir;
use super::names::{
    BASE_CHECKSUMS, BASE_MEMORY, CHECKSUM_LIST, CHECKSUMS, DIFF, FIRECRACKER, JAILER, MANIFEST, MEMORY,
    MODULES, NEW_BASE, OWN_AND_BASE, PAGE_MAP, SHARES, STATE, image_disk_name, layer_name,
};
use super::{checksum_list, state};

/// The number of layers at which a merge is always worth its cost. Each layer costs every later checkpoint
/// a link.
const MAX_LAYERS: usize = 32;

/// Returns whether the snapshot has its own memory file, and so needs no base.
pub fn is_merged(dir: Dir) -> bool {
    !dir.has(BASE_MEMORY)
}

/// Returns whether the snapshot's memory is its base and nothing more.
pub fn is_unchanged(dir: Dir) -> bool {
    !is_merged(dir) && !dir.has(DIFF) && !has_any(dir)
}

/// Returns the names of the memory file that lies under the layers and the diff file, and of its checksums.
pub fn lowest_files(dir: Dir) -> [&'static str; 2] {
    if is_merged(dir) { [MEMORY, CHECKSUMS] } else { [BASE_MEMORY, BASE_CHECKSUMS] }
}

/// Returns the names of the layers, from the oldest on.
pub fn list(dir: Dir) -> Vec<String> {
    (0..).map(layer_name).take_while(|name| dir.has(name)).collect()
}

/// Returns whether the snapshot has a layer.
pub fn has_any(dir: Dir) -> bool {
    dir.has(&layer_name(0))
}

/// Returns the disk space that the layers take.
pub fn allocated_bytes(dir: Dir, layers: &[String]) -> u64 {
    layers.iter().map(|name| dir.allocated_bytes(name)).sum()
}

/// Removes the layers. The newest goes first, so that [`list`] still finds whatever a failure leaves.
pub fn remove_all(dir: Dir) -> io::Result<()> {
    list(dir).iter().rev().try_for_each(|name| dir.remove(name))
}

/// Removes the snapshot's own memory file and its checksums. Both removals are tried, even if one fails.
pub fn remove_own_memory(dir: Dir) -> io::Result<()> {
    dir.remove(MEMORY).and(dir.remove(CHECKSUMS))
}

/// Replaces the snapshot in `dir` by links to the merged snapshot `source`, whose memory becomes the base.
pub fn link_from(dir: Dir, source: Dir) -> io::Result<()> {
    link_without_memory(dir, source)?;
    link_base(dir, source)
}

/// Replaces the snapshot in `dir` by links to all of `source` but its memory.
pub fn link_without_memory(dir: Dir, source: Dir) -> io::Result<()> {
    for name in [MEMORY, CHECKSUMS, DIFF, BASE_MEMORY, BASE_CHECKSUMS] {
        dir.remove(name)?;
    }
    link_all_but_memory(dir, source)?;
    remove_all(dir)
}

/// Turns the snapshot's own memory file, if it has one, into its base.
pub fn share_as_base(dir: Dir) -> io::Result<()> {
    if is_merged(dir) {
        remove_all(dir)?;
        link_base(dir, dir)?;
    }
    remove_own_memory(dir)
}

/// Turns the diff file into the newest layer.
pub fn push(dir: Dir) -> io::Result<()> {
    share_as_base(dir)?;
    dir.rename(DIFF, &layer_name(list(dir).len()))
}

/// Fills the empty `dir` with links to the base, the layers and the other files of `source`.
pub fn link_layers_from(dir: Dir, source: Dir) -> io::Result<()> {
    checksum_list::add_layers(source)?;
    link_all_but_memory(dir, source)?;
    state::finalize(dir)?;
    for name in list(source).iter().map(String::as_str).chain([BASE_CHECKSUMS, BASE_MEMORY]) {
        dir.link(&source.path(name), name)?;
    }
    Ok(())
}

/// Renames the base into the place of the snapshot's own memory, if nothing lies over the base. That merges
/// the snapshot without copying any data, and is only for a snapshot that will never get a diff file.
pub fn adopt_base_if_unchanged(dir: Dir) -> io::Result<()> {
    if is_unchanged(dir) {
        for (own, base) in OWN_AND_BASE {
            dir.rename(base, own)?;
        }
    }
    Ok(())
}

/// Replaces the base and the layers by the memory of `merged`, which holds the same pages.
pub fn rebase(dir: Dir, merged: Dir) -> io::Result<()> {
    checksum_list::remove(dir)?;
    for (own, base) in OWN_AND_BASE.into_iter().rev() {
        dir.link(&merged.path(own), NEW_BASE)?;
        dir.rename(NEW_BASE, base)?;
    }
    remove_all(dir)
}

/// Returns whether a merge would cost less than keeping the layers does.
pub fn is_worth_merging(dir: Dir) -> io::Result<bool> {
    let layers = list(dir);
    Ok(layers.len() >= MAX_LAYERS
        || allocated_bytes(dir, &layers) >= dir.allocated_bytes(BASE_MEMORY)
        || smolder_sparse::shares_blocks(dir.as_path())?)
}

/// Makes the own memory of `source` the base of `dir`.
fn link_base(dir: Dir, source: Dir) -> io::Result<()> {
    OWN_AND_BASE.into_iter().try_for_each(|(own, base)| dir.link(&source.path(own), base))
}

/// Links the programs, the small files and the read-only disks of `source` into `dir`.
fn link_all_but_memory(dir: Dir, source: Dir) -> io::Result<()> {
    for name in [FIRECRACKER, JAILER, PAGE_MAP, MANIFEST, STATE] {
        dir.link(&source.path(name), name)?;
    }
    let image_disks = (0..=dir.manifest()?.pod_slots).map(image_disk_name);
    for name in image_disks.chain([MODULES, SHARES, CHECKSUM_LIST].map(String::from)) {
        if source.has(&name) {
            dir.link(&source.path(&name), &name)?;
        } else {
            dir.remove(&name)?;
        }
    }
    Ok(())
}
