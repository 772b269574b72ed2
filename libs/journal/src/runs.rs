//! Where the journal has the blocks of one file.

use std::collections::BTreeMap;
use std::ops::Range;

use smolder_erofs::Run;

/// The runs of a file, by their first blocks in the file. They do not overlap.
#[derive(Clone, Default)]
pub struct Runs(BTreeMap<u64, Run>);

impl Runs {
    pub fn iter(&self) -> impl Iterator<Item = Run> {
        self.0.values().copied()
    }

    /// Returns the first run that begins at `file_block` or later.
    pub fn first_from(&self, file_block: u64) -> Option<Run> {
        self.0.range(file_block..).next().map(|(_, &run)| run)
    }

    /// Puts `run` in the place of whatever the file had there.
    pub fn insert(&mut self, run: Run) {
        self.remove(run.file_blocks());
        match self.0.range_mut(..run.file_block).next_back() {
            Some((_, last))
                if last.file_blocks().end == run.file_block && last.block + last.length == run.block =>
            {
                last.length += run.length;
            }
            _ => drop(self.0.insert(run.file_block, run)),
        }
    }

    /// Makes `blocks` of the file a hole.
    pub fn remove(&mut self, blocks: Range<u64>) {
        if blocks.is_empty() {
            return;
        }
        self.split_at(blocks.start);
        self.split_at(blocks.end);
        while let Some((&file_block, _)) = self.0.range(blocks.clone()).next() {
            self.0.remove(&file_block);
        }
    }

    /// Divides the run that spans `file_block`, if one does, into the parts before and from that block.
    fn split_at(&mut self, file_block: u64) {
        let Some((_, run)) = self.0.range_mut(..file_block).next_back() else { return };
        if let Ok(length) = u32::try_from(file_block - run.file_block)
            && length < run.length
        {
            let rest = Run { file_block, block: run.block + length, length: run.length - length };
            run.length = length;
            self.0.insert(file_block, rest);
        }
    }
}
