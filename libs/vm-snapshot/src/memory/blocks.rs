//! Arithmetic on pages, and on the blocks of pages in which a memory file is processed.

use std::collections::BTreeSet;
use std::ops::Range;

/// The size of a guest's page, in bytes.
pub const PAGE: u64 = PAGE_BYTES as u64;
/// [`PAGE`], for use as a length in a buffer.
pub const PAGE_BYTES: usize = 4096;
/// The number of pages in a block. A block is the largest unit of Linux's buddy allocator, and the
/// checksums of one block fill one page.
pub const BLOCK_PAGES: usize = 1024;
/// The size of a block, in bytes.
pub const BLOCK: u64 = PAGE * BLOCK_PAGES as u64;

/// One flag for each page of a block.
pub type PageFlags = [bool; BLOCK_PAGES];

/// Returns the size of this many pages, in bytes.
pub fn pages_to_bytes(pages: usize) -> u64 {
    pages as u64 * PAGE
}

/// Returns the offset, in the memory file, of a page of a block.
pub fn page_offset(block: u64, page: usize) -> u64 {
    block * BLOCK + pages_to_bytes(page)
}

/// Returns the blocks that any of these ranges of the memory file lies in.
pub fn blocks_of(ranges: &[Range<u64>]) -> BTreeSet<u64> {
    ranges.iter().flat_map(|range| range.start / BLOCK..range.end.div_ceil(BLOCK)).collect()
}

/// Converts a distance that is known to be small, such as one within a block, to an index.
pub fn to_index(distance: u64) -> usize {
    distance.try_into().expect("the distance is within a block")
}

/// Returns the runs of consecutive pages in a block that are `selected`. No run has over `max_pages`.
pub fn runs(max_pages: usize, selected: impl Fn(usize) -> bool) -> Vec<Range<usize>> {
    let mut runs: Vec<Range<usize>> = Vec::new();
    for page in (0..BLOCK_PAGES).filter(|&page| selected(page)) {
        match runs.last_mut() {
            Some(run) if run.end == page && run.len() < max_pages => run.end += 1,
            _ => runs.push(page..page + 1),
        }
    }
    runs
}
