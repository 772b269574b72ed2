//! The working set: the pages that a guest used after it last woke, and is likely to use after its next wake.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use rustix::fs::{Advice, fadvise};
use zerocopy::IntoBytes;

use super::blocks::{BLOCK, BLOCK_PAGES, PAGE, pages_to_bytes, runs, to_index};
use super::mapping::Mapping;

/// The size of the largest working set. Reading more ahead would delay the pages that the guest waits for.
const MAX_BYTES: u64 = 64 << 20;
/// The most pages in one range. The kernel may cut advice short at its read-ahead size, usually this many.
pub(super) const MAX_RUN_PAGES: usize = 32;
/// The bit, in an entry of `/proc/PID/pagemap`, that says that the page is in the process's page tables.
const PRESENT: u64 = 1 << 63;

/// Returns the parts of `window`, at most a block of the mapped file, that the process has faulted in.
fn present_ranges(mapping: &Mapping, pagemap: &File, window: Range<u64>) -> io::Result<Vec<Range<u64>>> {
    let mut entries = [0_u64; BLOCK_PAGES];
    let pages = to_index((window.end - window.start) / PAGE);
    let first_page = mapping.address_of(window.start) / PAGE;
    pagemap.read_exact_at(entries[..pages].as_mut_bytes(), first_page * 8)?;

    let offset_of = |page| window.start + pages_to_bytes(page);
    let present = runs(MAX_RUN_PAGES, |page| entries[page] & PRESENT != 0);
    Ok(present.into_iter().map(|run| offset_of(run.start)..offset_of(run.end)).collect())
}

/// Returns the ranges of the file `memory` that the process `pid` has faulted in, up to a total of 64 MiB.
pub fn record(pid: u32, memory: &File) -> io::Result<Vec<Range<u64>>> {
    let pagemap = File::open(format!("/proc/{pid}/pagemap"))?;

    let mut working_set = Vec::new();
    let mut total_bytes = 0;
    for mapping in Mapping::all(pid, memory)? {
        // Most of a memory file is holes, which need no reading. So this goes from one extent to the next.
        let mut position = mapping.offsets.start;
        while let Some(extent) = smolder_sparse::extents(memory, position..mapping.offsets.end).next() {
            let start = extent?.start / PAGE * PAGE;
            position = (start + BLOCK).min(mapping.offsets.end);
            for range in present_ranges(&mapping, &pagemap, start..position)? {
                total_bytes += range.end - range.start;
                if total_bytes > MAX_BYTES {
                    return Ok(working_set);
                }
                working_set.push(range);
            }
        }
    }
    Ok(working_set)
}

/// Has the kernel begin to read a working set into the page cache. This does not wait for the disk.
pub fn read_ahead(memory: &File, working_set: &[Range<u64>]) -> io::Result<()> {
    for range in working_set {
        fadvise(memory, range.start, (range.end - range.start).try_into().ok(), Advice::WillNeed)?;
    }
    Ok(())
}
