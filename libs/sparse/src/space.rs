//! The disk space of files that share blocks.

use std::collections::{BTreeMap, HashSet};
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;

use crate::sys;

/// The disk space that removing the file would free. A filesystem that cannot tell is taken to share nothing.
pub fn unshared_bytes(file: &File) -> io::Result<u64> {
    let Some(pieces) = sys::pieces(file) else { return Ok(file.metadata()?.blocks() * 512) };
    Ok(pieces.iter().filter(|piece| !piece.is_shared).map(|piece| piece.place.end - piece.place.start).sum())
}

/// Counts each block of one filesystem once, however many files and links have it.
#[derive(Default)]
pub struct UsageCounter {
    inodes: HashSet<u64>,
    /// The end of each run of shared blocks, by its start. None touches another.
    counted: BTreeMap<u64, u64>,
}

impl UsageCounter {
    /// Returns the bytes of `file` that no earlier one had.
    pub fn add(&mut self, file: &File) -> io::Result<u64> {
        let status = file.metadata()?;
        if !self.inodes.insert(status.ino()) {
            return Ok(0);
        }
        let Some(pieces) = sys::pieces(file) else { return Ok(status.blocks() * 512) };
        let count = |sys::Placed { place, is_shared }| {
            if is_shared { self.add_run(place) } else { place.end - place.start }
        };
        Ok(pieces.into_iter().map(count).sum())
    }

    fn add_run(&mut self, mut run: Range<u64>) -> u64 {
        let mut known = 0;
        while let Some((&start, &end)) = self.counted.range(..=run.end).next_back()
            && end >= run.start
        {
            self.counted.remove(&start);
            known += end - start;
            run = run.start.min(start)..run.end.max(end);
        }
        self.counted.insert(run.start, run.end);
        run.end - run.start - known
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_block_counts_once() {
        let (mut random, mut tally, mut seen) =
            (fastrand::Rng::with_seed(3), UsageCounter::default(), HashSet::new());
        for _ in 0..2000 {
            let start = random.u64(..20_000);
            let run = start..start + random.u64(1..40);
            assert_eq!(tally.add_run(run.clone()), run.filter(|&block| seen.insert(block)).count() as u64);
        }
    }
}
