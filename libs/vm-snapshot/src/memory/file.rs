//! A guest's memory on disk: a sparse file that Firecracker maps, and a checksum for each page in it.
//!
//! It is brought up to date in place, from a sparse file of the pages that changed. Doing that
//! again gives the same result, so whoever keeps that file until [`Memory::sync`] survives a crash.

mod free;
mod survey;
#[cfg(test)]
mod tests;
pub mod working_set;

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use rustix::fs::{FallocateFlags, fallocate};
use zerocopy::IntoBytes;

pub use self::free::PageMap;

pub const PAGE: u64 = 4096;
/// Work goes block by block. One is the largest piece that Linux frees, and its checksums fill a page.
const BLOCK_PAGES: usize = 1024;
const BLOCK: u64 = PAGE * BLOCK_PAGES as u64;
/// The most pages in one read or write.
const BATCH: usize = 64;

pub struct Memory {
    pub pages: File,
    /// Four bytes a page. Zero marks one that holds nothing.
    pub checksums: File,
    pub map: PageMap,
}

type Pages = [bool; BLOCK_PAGES];

fn offset(block: u64, page: usize) -> u64 {
    block * BLOCK + page as u64 * PAGE
}

/// A page in the wrong place is as damaged as one with a wrong byte.
fn sum(page: &[u8], offset: u64) -> u32 {
    ((xxhash_rust::xxh64::xxh64(page, offset) >> 32) as u32).max(1)
}

/// The runs of a block's pages for which `holds`, each of `most` pages at the most.
fn runs(most: usize, holds: impl Fn(usize) -> bool) -> Vec<Range<usize>> {
    let mut runs: Vec<Range<usize>> = Vec::new();
    for page in (0..BLOCK_PAGES).filter(|&page| holds(page)) {
        match runs.last_mut() {
            Some(run) if run.end == page && run.len() < most => run.end += 1,
            _ => runs.push(page..page + 1),
        }
    }
    runs
}

/// The parts of `sorted` that lie in `within`.
fn overlaps(sorted: &[Range<u64>], within: Range<u64>) -> impl Iterator<Item = Range<u64>> {
    let rest = sorted[sorted.partition_point(|range| range.end <= within.start)..].iter();
    rest.take_while(move |range| range.start < within.end)
        .map(move |range| range.start.max(within.start)..range.end.min(within.end))
}

fn index(distance: u64) -> usize {
    distance.try_into().expect("within a block")
}

impl Memory {
    /// Gives two empty files their lengths.
    pub fn blank(pages: File, sums: File, map: PageMap, bytes: u64) -> io::Result<Self> {
        pages.set_len(bytes)?;
        sums.set_len(bytes.div_ceil(BLOCK) * PAGE)?;
        Ok(Self { pages, checksums: sums, map })
    }

    fn sums_of(&self, block: u64) -> io::Result<[u32; BLOCK_PAGES]> {
        let mut sums = [0; BLOCK_PAGES];
        self.checksums.read_exact_at(sums.as_mut_bytes(), block * PAGE)?;
        Ok(sums)
    }

    /// Those that have ever held anything.
    fn blocks(&self) -> io::Result<Vec<u64>> {
        let mut blocks = Vec::new();
        for extent in smolder_sparse::extents(&self.checksums, 0..u64::MAX) {
            let extent = extent?;
            blocks.extend(extent.start / PAGE..extent.end.div_ceil(PAGE));
        }
        Ok(blocks)
    }

    fn free_in(&self, block: u64) -> io::Result<Pages> {
        self.map.free_in(block, |bytes, at| self.pages.read_exact_at(bytes, at))
    }

    /// Takes in every page of `changes`, a file as long as its own, that is not a hole, unless the guest has freed it.
    pub fn merge(&self, changes: &File) -> io::Result<()> {
        let changed = smolder_sparse::extents(changes, 0..u64::MAX).collect::<io::Result<Vec<_>>>()?;
        let read_latest = |bytes: &mut [u8], at: u64| {
            self.pages.read_exact_at(bytes, at)?;
            overlaps(&changed, at..at + bytes.len() as u64).try_for_each(|part| {
                changes.read_exact_at(&mut bytes[index(part.start - at)..index(part.end - at)], part.start)
            })
        };
        let blocks = changed.iter().flat_map(|range| range.start / BLOCK..range.end.div_ceil(BLOCK));
        let mut buffer = vec![0; BATCH * index(PAGE)];
        for block in blocks.collect::<BTreeSet<_>>() {
            let (mut is_changed, free) = ([false; BLOCK_PAGES], self.map.free_in(block, read_latest)?);
            for part in overlaps(&changed, block * BLOCK..(block + 1) * BLOCK) {
                let [start, end] = [part.start, part.end].map(|at| at - block * BLOCK);
                is_changed[index(start / PAGE)..index(end.div_ceil(PAGE))].fill(true);
            }
            let (before, mut sums) = self.sums_of(block).map(|sums| (sums, sums))?;
            for run in runs(BATCH, |page| is_changed[page] && !free[page]) {
                let (bytes, at) = (&mut buffer[..run.len() * index(PAGE)], offset(block, run.start));
                changes.read_exact_at(bytes, at)?;
                self.write(bytes, at, &mut sums[run])?;
            }
            if sums != before {
                self.checksums.write_all_at(sums.as_bytes(), block * PAGE)?;
            }
        }
        Ok(())
    }

    /// A page that is as it was is left alone, and so stays shared with the template.
    fn write(&self, bytes: &[u8], at: u64, sums: &mut [u32]) -> io::Result<()> {
        let (mut differs, mut stored) = ([false; BLOCK_PAGES], vec![0; index(PAGE)]);
        for (n, page) in bytes.chunks(index(PAGE)).enumerate() {
            let at = at + offset(0, n);
            let sum = sum(page, at);
            differs[n] = std::mem::replace(&mut sums[n], sum) != sum || {
                self.pages.read_exact_at(&mut stored, at)?;
                stored != page
            };
        }
        runs(BATCH, |n| differs[n]).into_iter().try_for_each(|run| {
            let [start, end] = [run.start, run.end].map(|n| offset(0, n));
            self.pages.write_all_at(&bytes[index(start)..index(end)], at + start)
        })
    }

    /// Gives back the space of the pages that the guest has freed. What is left when it is told to
    /// `stop` goes the next time.
    pub fn punch_free_pages(&self, stop: impl Fn() -> bool) -> io::Result<()> {
        for block in self.blocks()?.into_iter().take_while(|_| !stop()) {
            let (mut sums, free) = (self.sums_of(block)?, self.free_in(block)?);
            let mut stale = runs(BLOCK_PAGES, |page| free[page]);
            stale.retain(|run| sums[run.clone()].iter().any(|&sum| sum != 0));
            if stale.is_empty() {
                continue;
            }
            for run in stale.into_iter().take_while(|_| !stop()) {
                self.punch(block, &run)?;
                sums[run].fill(0);
            }
            self.checksums.write_all_at(sums.as_bytes(), block * PAGE)?;
        }
        Ok(())
    }

    /// Gives back the space of the pages that hold only zeros.
    pub fn punch_zero_pages(&self) -> io::Result<()> {
        for block in self.blocks()? {
            let (mut sums, mut is_zero) = (self.sums_of(block)?, [false; BLOCK_PAGES]);
            self.read_runs(
                block,
                |page| sums[page] != 0,
                |first, bytes| {
                    let pages = (first..).zip(bytes.chunks(index(PAGE)));
                    pages.for_each(|(n, page)| is_zero[n] = page.iter().all(|&byte| byte == 0));
                    Ok(())
                },
            )?;
            for run in runs(BLOCK_PAGES, |page| is_zero[page]) {
                self.punch(block, &run)?;
                sums[run].fill(0);
            }
            self.checksums.write_all_at(sums.as_bytes(), block * PAGE)?;
        }
        Ok(())
    }

    fn punch(&self, block: u64, run: &Range<usize>) -> io::Result<()> {
        let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        Ok(fallocate(&self.pages, punch, offset(block, run.start), offset(0, run.len()))?)
    }

    /// Gives `take` the block's pages for which `holds`, a run at a time, with the number of its first.
    fn read_runs(
        &self,
        block: u64,
        holds: impl Fn(usize) -> bool,
        mut take: impl FnMut(usize, &[u8]) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut buffer = vec![0; BATCH * index(PAGE)];
        runs(BATCH, holds).into_iter().try_for_each(|run| {
            let bytes = &mut buffer[..run.len() * index(PAGE)];
            self.pages.read_exact_at(bytes, offset(block, run.start))?;
            take(run.start, bytes)
        })
    }

    pub fn sync(&self) -> io::Result<()> {
        self.pages.sync_data().and_then(|()| self.checksums.sync_data())
    }

    /// How many bytes [`Self::read`] gives, at the most.
    pub fn held_bytes(&self) -> io::Result<u64> {
        let held = |block| Ok(self.sums_of(block)?.iter().filter(|&&sum| sum != 0).count() as u64 * PAGE);
        self.blocks()?.into_iter().map(held).sum()
    }

    pub fn verify(&self, bytes: u64) -> io::Result<()> {
        self.read(bytes, |_, _| Ok(()))
    }

    /// Checks every page that is in use, of a guest with this many `bytes`, and gives it to `take`
    /// with its offset, in order.
    pub fn read(&self, bytes: u64, mut take: impl FnMut(u64, &[u8]) -> io::Result<()>) -> io::Result<()> {
        if (self.pages.metadata()?.len(), self.checksums.metadata()?.len())
            != (bytes, bytes.div_ceil(BLOCK) * PAGE)
        {
            return Err(io::Error::other("it or its checksums have the wrong length"));
        }
        for block in self.blocks()? {
            // A crash while it was being thinned may have left a free page and its checksum at odds.
            let (sums, free) = (self.sums_of(block)?, self.free_in(block)?);
            self.read_runs(
                block,
                |page| sums[page] != 0 && !free[page],
                |first, bytes| {
                    let mut pages = (first..).zip(bytes.chunks(index(PAGE)));
                    if let Some((n, _)) = pages.find(|&(n, page)| sum(page, offset(block, n)) != sums[n]) {
                        let at = offset(block, n);
                        return Err(io::Error::other(format!(
                            "the page at byte {at} does not match its checksum"
                        )));
                    }
                    take(offset(block, first), bytes)
                },
            )?;
        }
        Ok(())
    }
}
