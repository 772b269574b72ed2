//! Measures the disk space of files that may share blocks by reflink.

use std::collections::{BTreeMap, HashSet};
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;

use crate::sys::{PhysicalExtent, physical_extents};

/// Returns the disk space that removing `file` would free. If the filesystem cannot tell which blocks are
/// shared, none is taken to be.
pub fn unshared_bytes(file: &File) -> io::Result<u64> {
    match physical_extents(file) {
        Some(extents) => {
            Ok(extents.iter().filter(|extent| !extent.is_shared()).map(PhysicalExtent::bytes).sum())
        }
        None => Ok(file.metadata()?.blocks() * 512),
    }
}

/// Returns the ranges of `file` whose blocks [`unshared_bytes`] counts.
pub fn unshared_ranges(file: &File) -> io::Result<Vec<Range<u64>>> {
    let Some(extents) = physical_extents(file) else { return crate::extents(file, 0..u64::MAX).collect() };
    let length = file.metadata()?.len();
    let unshared = extents.iter().filter(|extent| !extent.is_shared() && extent.offset < length);
    Ok(crate::merge_ranges(unshared.map(|extent| extent.offset..length.min(extent.offset + extent.bytes()))))
}

/// Counts each block of one filesystem once, however many files and hard links share the block.
#[derive(Default)]
pub struct UsageCounter {
    /// The inodes of the files that have been added.
    inodes: HashSet<u64>,
    /// The shared ranges that have been counted, as a map from start to end. No two ranges overlap or touch.
    shared: BTreeMap<u64, u64>,
}

impl UsageCounter {
    /// Adds `file`, and returns the bytes of it that no file added earlier has.
    pub fn add(&mut self, file: &File) -> io::Result<u64> {
        let metadata = file.metadata()?;
        if !self.inodes.insert(metadata.ino()) {
            return Ok(0);
        }
        let Some(extents) = physical_extents(file) else { return Ok(metadata.blocks() * 512) };
        let mut new_bytes = 0;
        for extent in extents {
            new_bytes += if extent.is_shared() { self.add_shared(extent.range) } else { extent.bytes() };
        }
        Ok(new_bytes)
    }

    /// Merges `range` with the counted ranges that it touches, and returns how many of its bytes are new.
    fn add_shared(&mut self, mut range: Range<u64>) -> u64 {
        let mut counted_bytes = 0;
        while let Some((&start, &end)) = self.shared.range(..=range.end).next_back()
            && end >= range.start
        {
            self.shared.remove(&start);
            counted_bytes += end - start;
            range = range.start.min(start)..range.end.max(end);
        }
        self.shared.insert(range.start, range.end);
        range.end - range.start - counted_bytes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_block_counts_once() {
        let mut random = fastrand::Rng::with_seed(3);
        let mut counter = UsageCounter::default();
        let mut seen = HashSet::new();
        for _ in 0..2000 {
            let start = random.u64(..20_000);
            let range = start..start + random.u64(1..40);
            assert_eq!(
                counter.add_shared(range.clone()),
                range.filter(|&block| seen.insert(block)).count() as u64
            );
        }
    }
}
