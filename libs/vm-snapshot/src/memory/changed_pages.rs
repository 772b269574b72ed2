//! The pages in which a guest's memory differs from the memory file that the guest started from.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use smolder_sparse::{extents, merge_ranges, overlaps};

use super::blocks::{BLOCK_PAGES, PAGE_BYTES, blocks_of, page_offset, runs, to_index};
use super::file::Memory;
use super::mapping::Mapping;
use super::working_set::{self, MAX_RUN_PAGES};

/// The most bytes in one read or write.
const MAX_RUN_BYTES: usize = MAX_RUN_PAGES * PAGE_BYTES;

/// A set of pages, as sorted ranges of offsets in the memory file.
#[derive(Clone, Default)]
pub struct ChangedPages(Vec<Range<u64>>);

/// The memory of another process. A write to it can never reach a later process that has the same PID.
pub struct ProcessMemory {
    pid: u32,
    file: File,
}

impl ProcessMemory {
    /// Opens the memory of a process, which must not have been reaped.
    pub fn open(pid: u32) -> io::Result<Self> {
        Ok(Self { pid, file: File::options().write(true).open(format!("/proc/{pid}/mem"))? })
    }
}

impl ChangedPages {
    /// Adds the pages of a diff file.
    pub fn add(&mut self, diff: &File) -> io::Result<()> {
        let added = extents(diff, 0..u64::MAX).collect::<io::Result<Vec<_>>>()?;
        self.0 = merge_ranges(self.0.drain(..).chain(added));
        Ok(())
    }

    /// Removes the pages that are free in the guest's merged `memory`. The guest writes to such a page before it reads the page again,
    /// and that write puts the page in a later diff file.
    pub fn remove_freed(&mut self, memory: &Memory) -> io::Result<()> {
        if memory.may_need_zeroed_free_pages() {
            return Ok(());
        }
        let mut kept = Vec::new();
        for block in blocks_of(&self.0) {
            let free = memory.free_pages(block)?;
            for run in runs(BLOCK_PAGES, |page| !free[page]) {
                kept.extend(overlaps(&self.0, page_offset(block, run.start)..page_offset(block, run.end)));
            }
        }
        self.0 = kept;
        Ok(())
    }

    /// Returns the size of the pages.
    pub fn bytes(&self) -> u64 {
        self.0.iter().map(|range| range.end - range.start).sum()
    }

    /// Has the kernel begin to read the pages of `memory` into the page cache.
    pub fn read_ahead(&self, memory: &File) -> io::Result<()> {
        working_set::read_ahead(memory, &self.short_runs(0..u64::MAX).collect::<Vec<_>>())
    }

    /// Copies the pages from `memory` into a process that has mapped all of `original` privately. This fails if the process has touched
    /// that mapping: it may have read a stale page, or the copy could overwrite what it has written.
    pub fn copy_into_process(
        &self,
        memory: &File,
        process: &ProcessMemory,
        original: &File,
    ) -> io::Result<()> {
        let mappings = Mapping::untouched(process.pid, original)?;
        let whole_file = 0..original.metadata()?.len();
        if !mappings_cover(&mappings, &whole_file) {
            return Err(io::Error::other("the guest's memory is not mapped yet, or has been used already"));
        }
        let mut buffer = vec![0; MAX_RUN_BYTES];
        for mapping in mappings {
            for run in self.short_runs(mapping.offsets.clone()) {
                let bytes = &mut buffer[..to_index(run.end - run.start)];
                memory.read_exact_at(bytes, run.start)?;
                process.file.write_all_at(bytes, mapping.address_of(run.start))?;
            }
        }
        Ok(())
    }

    /// Returns the pages in `within`, in runs of at most [`MAX_RUN_BYTES`].
    fn short_runs(&self, within: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        overlaps(&self.0, within).flat_map(|range| {
            let end = range.end;
            range.step_by(MAX_RUN_BYTES).map(move |start| start..end.min(start + MAX_RUN_BYTES as u64))
        })
    }
}

fn mappings_cover(mappings: &[Mapping], offsets: &Range<u64>) -> bool {
    merge_ranges(mappings.iter().map(|mapping| mapping.offsets.clone())).first() == Some(offsets)
}
