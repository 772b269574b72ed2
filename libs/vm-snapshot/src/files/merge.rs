//! Merges the changes into a snapshot's own memory file. They are removed only when that is durable,
//! so a crash at any point is mended by merging again.

use std::io;

use crate::memory::{Memory, PageMap};

use super::{BORROWED, DIFF, MANIFEST, MEMORY, PAGE_MAP, SUMS, SnapshotDir, TEMPLATE_MEMORY, TEMPLATE_SUMS};
use crate::Manifest;

impl SnapshotDir {
    pub fn memory(&self) -> io::Result<Memory> {
        Ok(Memory { pages: self.open(MEMORY)?, checksums: self.open(SUMS)?, map: self.parse(PAGE_MAP)? })
    }

    /// The memory that its changes lie over, and that memory's checksums.
    pub(super) fn base(&self) -> [&'static str; 2] {
        if self.is_merged() { [MEMORY, SUMS] } else { [TEMPLATE_MEMORY, TEMPLATE_SUMS] }
    }

    fn copy_template(&self) -> io::Result<()> {
        BORROWED.into_iter().try_for_each(|(own, borrowed)| {
            let own = self.create(own)?;
            smolder_sparse::copy_on_write_by_page(&own);
            smolder_sparse::copy(&self.open(borrowed)?, &own).and_then(|()| Self::seal(&own))
        })
    }

    /// After this the snapshot can be loaded. All of it is read if something else has written to its memory.
    pub fn merge(&self) -> io::Result<Memory> {
        if self.is_verified() { self.merge_unchecked() } else { self.merge_and_read() }
    }

    /// In this order, since the changes may replace the pages that are damaged.
    fn merge_and_read(&self) -> io::Result<Memory> {
        let (bytes, memory) = (self.manifest()?.memory_bytes(), self.merge_unchecked()?);
        let [pages, sums] = self.base();
        let damaged = |error| io::Error::other(format!("{pages} or {sums} is damaged: {error}"));
        memory.verify(bytes).map(|()| memory).map_err(damaged)
    }

    fn merge_unchecked(&self) -> io::Result<Memory> {
        let mut changes = Vec::new();
        if !self.is_merged() {
            self.copy_template()?;
            changes = self.layers();
        }
        changes.extend(self.has(DIFF).then(|| DIFF.into()));
        let memory = self.memory()?;
        if !changes.is_empty() {
            self.seal_state()?;
        }
        for name in changes {
            let pages = self.open_intact(&name)?;
            if pages.metadata()?.len() != memory.pages.metadata()?.len() {
                let [base, _] = self.base();
                return Err(io::Error::other(format!("{name} or {base} is damaged: their lengths differ")));
            }
            memory.merge(&pages)?;
        }
        Ok(memory)
    }

    /// Gives back the space of a first merge that failed.
    fn undo_merge(&self) -> io::Result<()> {
        if self.is_merged() { Ok(()) } else { self.remove(MEMORY).and(self.remove(SUMS)) }
    }

    /// Removes what [`Self::merge`] would need in order to begin again.
    pub fn commit_merge(&self, memory: &Memory) -> io::Result<()> {
        memory.sync()?;
        self.vouch();
        if !self.is_merged() {
            self.sync_dir()?;
            self.remove(TEMPLATE_MEMORY).and_then(|()| self.remove(TEMPLATE_SUMS))?;
            self.sync_dir()?;
        }
        self.remove_layers().and(self.discard_diff())
    }

    /// Merges it and reads all of it.
    pub fn verify(&self) -> io::Result<Memory> {
        self.check_state()?;
        self.complete(self.merge_and_read())
    }

    /// Thins and concludes a merge, or else undoes it.
    pub(crate) fn complete(&self, merged: io::Result<Memory>) -> io::Result<Memory> {
        let completed = merged.and_then(|memory| {
            // Also if a crash has cut that short, and left a free page and its checksum at odds.
            memory.punch_free_pages(|| false)?;
            self.commit_merge(&memory).map(|()| memory)
        });
        completed.inspect_err(|_| drop(self.undo_merge()))
    }

    /// Makes a snapshot whose changes are all of its memory, as those of a guest that has just booted.
    pub fn init_base(&self, manifest: &Manifest, map: PageMap) -> io::Result<()> {
        self.write_json(PAGE_MAP, &serde_json::to_vec(&map)?)?;
        self.write_json(MANIFEST, &serde_json::to_vec(manifest)?)?;
        Memory::blank(self.create(MEMORY)?, self.create(SUMS)?, map, manifest.memory_bytes())?;
        Self::seal(&self.open(MEMORY)?)?;
        self.commit_merge(&self.merge_unchecked()?)?;
        self.sync_dir()
    }
}
