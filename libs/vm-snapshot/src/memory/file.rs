//! The memory file and its checksums.
//!
//! The memory file is updated in place from a diff file, which is a sparse file of the pages that changed.
//! Repeating an update gives the same result, so a caller that keeps the diff file until [`Memory::sync`]
//! has returned survives a crash.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use rustix::fs::{FallocateFlags, fallocate};
use smolder_sparse::overlaps;
use zerocopy::IntoBytes;

use super::blocks::{
    BLOCK, BLOCK_PAGES, PAGE, PAGE_BYTES, PageFlags, blocks_of, page_offset, pages_to_bytes, runs, to_index,
};
use super::page_map::PageMap;
use crate::error::Damage;

/// The most pages in one read or write.
const MAX_BATCH_PAGES: usize = 64;
/// The checksum of a page that holds no data.
const NO_DATA: u32 = 0;

/// The checksums of one block's pages.
type BlockChecksums = [u32; BLOCK_PAGES];

/// A guest's memory on disk.
pub struct Memory {
    /// The sparse file that Firecracker maps.
    pub pages: File,
    /// The file that has four bytes of checksum for each page. Zero marks a page that holds no data.
    pub checksums: File,
    map: PageMap,
}

/// Returns a page's checksum, which is never [`NO_DATA`]. The page's offset is the seed, because a page at
/// the wrong offset is as damaged as one with a wrong byte.
fn page_checksum(page: &[u8], offset: u64) -> u32 {
    ((xxhash_rust::xxh64::xxh64(page, offset) >> 32) as u32).max(1)
}

/// Returns the length of the checksums' file for a guest with this much memory.
fn checksums_length(memory_bytes: u64) -> u64 {
    memory_bytes.div_ceil(BLOCK) * PAGE
}

/// Flags the pages of `block` that the sorted `extents` touch.
fn pages_touched(block: u64, extents: &[Range<u64>]) -> PageFlags {
    let start = block * BLOCK;
    let mut touched = [false; BLOCK_PAGES];
    for part in overlaps(extents, start..start + BLOCK) {
        let first_page = to_index((part.start - start) / PAGE);
        let end_page = to_index((part.end - start).div_ceil(PAGE));
        touched[first_page..end_page].fill(true);
    }
    touched
}

impl Memory {
    /// Takes an existing memory file and its checksums.
    pub(crate) fn new(pages: File, checksums: File, map: PageMap) -> Self {
        Self { pages, checksums, map }
    }

    /// Makes two empty files the memory of a guest that has `bytes` of it, and has touched none.
    pub fn blank(pages: File, checksums: File, map: PageMap, bytes: u64) -> io::Result<Self> {
        pages.set_len(bytes)?;
        checksums.set_len(checksums_length(bytes))?;
        Ok(Self::new(pages, checksums, map))
    }

    /// Copies in every page of `diff` that is not a hole, unless the guest has freed that page. `diff` must
    /// be as long as the memory file.
    pub fn merge(&self, diff: &File) -> io::Result<()> {
        let extents = smolder_sparse::extents(diff, 0..u64::MAX).collect::<io::Result<Vec<_>>>()?;
        // Which pages are free must be read from the memory as it will be after the merge.
        let read_merged = |bytes: &mut [u8], offset: u64| {
            self.pages.read_exact_at(bytes, offset)?;
            for part in overlaps(&extents, offset..offset + bytes.len() as u64) {
                let target = &mut bytes[to_index(part.start - offset)..to_index(part.end - offset)];
                diff.read_exact_at(target, part.start)?;
            }
            Ok(())
        };

        let mut buffer = vec![0; MAX_BATCH_PAGES * PAGE_BYTES];
        for block in blocks_of(&extents) {
            let free = self.map.free_pages(block, read_merged)?;
            let changed = pages_touched(block, &extents);
            let old_checksums = self.read_checksums(block)?;
            let mut checksums = old_checksums;
            for run in runs(MAX_BATCH_PAGES, |page| changed[page] && !free[page]) {
                let bytes = &mut buffer[..run.len() * PAGE_BYTES];
                let offset = page_offset(block, run.start);
                diff.read_exact_at(bytes, offset)?;
                self.write_changed_pages(bytes, offset, &mut checksums[run])?;
            }
            // `punch_free_pages` would come too late: it may be cut short, and a later diff file may take
            // such a page into use without writing to it.
            if self.map.may_need_zeroed_free_pages() {
                for run in runs(BLOCK_PAGES, |page| changed[page] && free[page]) {
                    self.punch(block, &run)?;
                    checksums[run].fill(NO_DATA);
                }
            }
            if checksums != old_checksums {
                self.write_checksums(block, &checksums)?;
            }
        }
        Ok(())
    }

    /// Gives back the disk space of the pages that the guest has freed. This returns early once `stop`
    /// returns true, and the next call takes care of the pages that are left.
    pub fn punch_free_pages(&self, stop: impl Fn() -> bool) -> io::Result<()> {
        for block in self.used_blocks()?.into_iter().take_while(|_| !stop()) {
            let mut checksums = self.read_checksums(block)?;
            let free = self.free_pages(block)?;
            let mut stale = runs(BLOCK_PAGES, |page| free[page]);
            stale.retain(|run| checksums[run.clone()].iter().any(|&checksum| checksum != NO_DATA));
            if stale.is_empty() {
                continue;
            }
            for run in stale.into_iter().take_while(|_| !stop()) {
                self.punch(block, &run)?;
                checksums[run].fill(NO_DATA);
            }
            self.write_checksums(block, &checksums)?;
        }
        Ok(())
    }

    /// Gives back the disk space of the pages that hold only zeros.
    pub fn punch_zero_pages(&self) -> io::Result<()> {
        for block in self.used_blocks()? {
            let mut checksums = self.read_checksums(block)?;
            let mut is_zero = [false; BLOCK_PAGES];
            let flag_zero_pages = |first_page: usize, bytes: &[u8]| {
                for (page, contents) in (first_page..).zip(bytes.chunks(PAGE_BYTES)) {
                    is_zero[page] = contents.iter().all(|&byte| byte == 0);
                }
                Ok(())
            };
            self.read_runs(block, |page| checksums[page] != NO_DATA, flag_zero_pages)?;
            for run in runs(BLOCK_PAGES, |page| is_zero[page]) {
                self.punch(block, &run)?;
                checksums[run].fill(NO_DATA);
            }
            self.write_checksums(block, &checksums)?;
        }
        Ok(())
    }

    /// Returns whether the guest can depend on the zeros that a freed page reads as.
    pub(super) fn may_need_zeroed_free_pages(&self) -> bool {
        self.map.may_need_zeroed_free_pages()
    }

    /// Makes the pages and their checksums durable.
    pub fn sync(&self) -> io::Result<()> {
        self.pages.sync_data()?;
        self.checksums.sync_data()
    }

    /// Returns the size of the pages that hold data. [`Self::read`] yields at most this many bytes.
    pub fn held_bytes(&self) -> io::Result<u64> {
        let mut pages = 0;
        for block in self.used_blocks()? {
            pages += self.read_checksums(block)?.iter().filter(|&&checksum| checksum != NO_DATA).count();
        }
        Ok(pages_to_bytes(pages))
    }

    /// Checks every page that is in use against its checksum. `bytes` is the size of the guest's memory.
    pub fn verify(&self, bytes: u64) -> io::Result<()> {
        self.read(bytes, |_, _| Ok(()))
    }

    /// Does what [`Self::verify`] does, and passes each checked run of pages to `consume` with its offset,
    /// in ascending order.
    pub fn read(&self, bytes: u64, mut consume: impl FnMut(u64, &[u8]) -> io::Result<()>) -> io::Result<()> {
        if self.pages.metadata()?.len() != bytes
            || self.checksums.metadata()?.len() != checksums_length(bytes)
        {
            return Err(Damage::MemoryLength.into());
        }
        for block in self.used_blocks()? {
            let checksums = self.read_checksums(block)?;
            // Free pages are skipped: a crash in `punch_free_pages` leaves holes that still have a checksum.
            let free = self.free_pages(block)?;
            let check_and_consume = |first_page: usize, run: &[u8]| {
                for (page, contents) in (first_page..).zip(run.chunks(PAGE_BYTES)) {
                    let offset = page_offset(block, page);
                    if page_checksum(contents, offset) != checksums[page] {
                        return Err(Damage::Page(offset).into());
                    }
                }
                consume(page_offset(block, first_page), run)
            };
            self.read_runs(block, |page| checksums[page] != NO_DATA && !free[page], check_and_consume)?;
        }
        Ok(())
    }

    /// Returns the blocks that have ever held data.
    fn used_blocks(&self) -> io::Result<Vec<u64>> {
        let mut blocks = Vec::new();
        for extent in smolder_sparse::extents(&self.checksums, 0..u64::MAX) {
            let extent = extent?;
            blocks.extend(extent.start / PAGE..extent.end.div_ceil(PAGE));
        }
        Ok(blocks)
    }

    pub(super) fn free_pages(&self, block: u64) -> io::Result<PageFlags> {
        self.map.free_pages(block, |bytes, offset| self.pages.read_exact_at(bytes, offset))
    }

    fn read_checksums(&self, block: u64) -> io::Result<BlockChecksums> {
        let mut checksums = [NO_DATA; BLOCK_PAGES];
        self.checksums.read_exact_at(checksums.as_mut_bytes(), block * PAGE)?;
        Ok(checksums)
    }

    fn write_checksums(&self, block: u64, checksums: &BlockChecksums) -> io::Result<()> {
        self.checksums.write_all_at(checksums.as_bytes(), block * PAGE)
    }

    /// Writes a run of pages at `offset`, and updates their `checksums`. A page whose contents are unchanged
    /// is not written, so that it goes on sharing its disk block with the base.
    fn write_changed_pages(&self, bytes: &[u8], offset: u64, checksums: &mut [u32]) -> io::Result<()> {
        let mut differs = [false; BLOCK_PAGES];
        let mut stored = vec![0; PAGE_BYTES];
        for (page, contents) in bytes.chunks(PAGE_BYTES).enumerate() {
            let page_start = offset + pages_to_bytes(page);
            let checksum = page_checksum(contents, page_start);
            if checksum == checksums[page] {
                // Equal checksums do not prove equal pages.
                self.pages.read_exact_at(&mut stored, page_start)?;
                differs[page] = stored != contents;
            } else {
                checksums[page] = checksum;
                differs[page] = true;
            }
        }
        for run in runs(MAX_BATCH_PAGES, |page| differs[page]) {
            let contents = &bytes[run.start * PAGE_BYTES..run.end * PAGE_BYTES];
            self.pages.write_all_at(contents, offset + pages_to_bytes(run.start))?;
        }
        Ok(())
    }

    /// Turns a run of a block's pages into a hole.
    fn punch(&self, block: u64, run: &Range<usize>) -> io::Result<()> {
        let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        Ok(fallocate(&self.pages, flags, page_offset(block, run.start), pages_to_bytes(run.len()))?)
    }

    /// Reads the `selected` pages of a block, and passes each run to `consume` with its first page's index.
    fn read_runs(
        &self,
        block: u64,
        selected: impl Fn(usize) -> bool,
        mut consume: impl FnMut(usize, &[u8]) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut buffer = vec![0; MAX_BATCH_PAGES * PAGE_BYTES];
        for run in runs(MAX_BATCH_PAGES, selected) {
            let bytes = &mut buffer[..run.len() * PAGE_BYTES];
            self.pages.read_exact_at(bytes, page_offset(block, run.start))?;
            consume(run.start, bytes)?;
        }
        Ok(())
    }
}
