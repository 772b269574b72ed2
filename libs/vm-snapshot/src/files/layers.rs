//! How snapshots share their files.
//!
//! A guest runs on after a checkpoint, so its changes cannot be merged into the file that it maps.
//! They become a layer instead: `changes.0` and so on lie over the template's memory, in that order,
//! and like that memory are never written again. A checkpoint is a folder of links to them.

use std::fs;
use std::io;

use super::{
    BORROWED, DIFF, FIRECRACKER, JAILER, MANIFEST, MEMORY, PAGE_MAP, SHARES, STATE, SUMS, SnapshotDir,
    TEMPLATE_MEMORY, TEMPLATE_SUMS, image_disk_name, layer_name,
};

/// What a snapshot has in common with all that descend from it.
const LASTING: [&str; 4] = [FIRECRACKER, JAILER, PAGE_MAP, MANIFEST];
/// Each costs every later checkpoint a link.
const MAX_LAYERS: usize = 32;

impl SnapshotDir {
    /// Makes this the merged snapshot `template`, which may be removed afterwards. No VMM may have this one.
    pub fn link_from(&self, template: &Self) -> io::Result<()> {
        [MEMORY, SUMS, DIFF].into_iter().try_for_each(|name| self.remove(name))?;
        self.link_all_but_memory(template)?;
        self.remove_layers()?;
        BORROWED.into_iter().try_for_each(|(own, borrowed)| self.put(&template.path(own), borrowed))
    }

    fn link_all_but_memory(&self, source: &Self) -> io::Result<()> {
        LASTING.into_iter().chain([STATE]).try_for_each(|name| self.put(&source.path(name), name))?;
        (0..=self.manifest()?.pod_slots).map(image_disk_name).chain([SHARES.into()]).try_for_each(|name| {
            if source.has(&name) { self.put(&source.path(&name), &name) } else { self.remove(&name) }
        })
    }

    /// Makes its memory a template that is never written again, so that a [`Self::copy`] can share it.
    pub fn share_as_base(&self) -> io::Result<()> {
        if self.is_merged() {
            self.remove_layers()?;
            BORROWED.into_iter().try_for_each(|(own, borrowed)| self.put(&self.path(own), borrowed))?;
        }
        self.remove(MEMORY).and(self.remove(SUMS))
    }

    /// Makes the changes a layer. A VMM may have the snapshot, and a failure leaves them as they were.
    pub fn push_layer(&self) -> io::Result<()> {
        self.share_as_base()?;
        fs::rename(self.path(DIFF), self.path(&layer_name(self.layers().len())))
    }

    /// Makes this empty folder the same snapshot as `source`, whose memory is lent and whose changes are stacked.
    pub fn link_layers_from(&self, source: &Self) -> io::Result<()> {
        self.link_all_but_memory(source)?;
        self.seal_state()?;
        let layers = source.layers();
        layers.last().map_or(Ok(()), |newest| source.seal_for_good(newest))?;
        let names = layers.iter().map(String::as_str).chain([TEMPLATE_SUMS, TEMPLATE_MEMORY]);
        names.into_iter().try_for_each(|name| self.put(&source.path(name), name))
    }

    /// Merges a copy that has no changes and never will have, which takes no data.
    pub(crate) fn keep_as_it_is(&self) -> io::Result<()> {
        let own = |(own, borrowed)| fs::rename(self.path(borrowed), self.path(own));
        if self.is_unchanged() { BORROWED.into_iter().try_for_each(own) } else { Ok(()) }
    }

    /// Trades the layers for the memory of a [`Self::copy`] that has been merged. After a failure
    /// the snapshot is of use only under changes that are all of its memory.
    pub fn rebase(&self, merged: &Self) -> io::Result<()> {
        const NEXT: &str = "template.new";
        BORROWED.into_iter().rev().try_for_each(|(own, borrowed)| {
            self.put(&merged.path(own), NEXT).and_then(|()| fs::rename(self.path(NEXT), self.path(borrowed)))
        })?;
        self.remove_layers()
    }

    /// Without reflinks a merge copies all the memory in use, so it waits until the layers have cost as much.
    pub fn is_worth_merging(&self) -> io::Result<bool> {
        let layers = self.layers();
        Ok(layers.len() >= MAX_LAYERS
            || layers.iter().map(|name| self.bytes(name)).sum::<u64>() >= self.bytes(TEMPLATE_MEMORY)
            || smolder_sparse::shares_blocks(&self.0)?)
    }
}
