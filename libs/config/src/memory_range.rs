//! The sizes between which a guest's memory can be changed while it runs.
//!
//! Firecracker gives such a guest the largest size from the start, and the guest keeps the memory blocks that it may not use offline.

use crate::units::{MIB, Size};

/// The size of the memory blocks that Linux takes online and offline.
pub const MEMORY_BLOCK_MIB: u32 = 128;
/// The size of a block's page structures, which the guest's kernel keeps even while the block is offline.
const BLOCK_OVERHEAD_MIB: u32 = MEMORY_BLOCK_MIB / 64;
/// The smallest size that a guest which can grow may start with. The kernel cannot take a block offline that holds its own data, and in
/// a smaller guest too many blocks hold such data.
pub(crate) const MIN_GROWING_MIB: u32 = 320;

/// The sizes that a guest can have: the size that it starts with, plus any whole number of blocks up to a limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MemoryRange {
    min_mib: u32,
    blocks: u32,
}

impl MemoryRange {
    /// Returns the sizes from `min_mib` that do not exceed `max_mib`, or `None` if such a guest cannot grow.
    pub fn new(min_mib: u32, max_mib: u32) -> Option<Self> {
        let blocks = max_mib.saturating_sub(min_mib) / MEMORY_BLOCK_MIB;
        (blocks > 0 && min_mib >= MIN_GROWING_MIB).then_some(Self { min_mib, blocks })
    }

    /// Returns the range that begins at `min_mib`, and whose [`Self::installed_mib`] is `installed_mib`, if there is one.
    pub fn of_installed(min_mib: u32, installed_mib: u32) -> Option<Self> {
        let blocks = installed_mib.saturating_sub(min_mib) / (MEMORY_BLOCK_MIB + BLOCK_OVERHEAD_MIB);
        Self::new(min_mib, min_mib + blocks * MEMORY_BLOCK_MIB)
            .filter(|range| range.installed_mib() == installed_mib)
    }

    /// Returns the size that the guest starts with.
    pub fn min_mib(self) -> u32 {
        self.min_mib
    }

    /// Returns the largest size.
    pub fn max_mib(self) -> u32 {
        self.min_mib + self.blocks * MEMORY_BLOCK_MIB
    }

    /// Returns the memory that Firecracker gives the guest. This adds room for the page structures of each block, so that those take
    /// nothing from the guest's first size.
    pub fn installed_mib(self) -> u32 {
        self.max_mib() + self.blocks * BLOCK_OVERHEAD_MIB
    }

    /// Returns how many blocks are offline in a guest of this size.
    pub fn offline_blocks(self, size_mib: u32) -> u32 {
        self.max_mib().saturating_sub(size_mib) / MEMORY_BLOCK_MIB
    }

    /// Returns the memory that a guest of this size has in use for the page structures of the blocks that it has grown by.
    pub(crate) fn overhead_mib(self, size_mib: u32) -> u32 {
        (self.blocks - self.offline_blocks(size_mib).min(self.blocks)) * BLOCK_OVERHEAD_MIB
    }

    /// Returns the sizes in MiB, from the smallest to the largest.
    pub fn sizes(self) -> impl DoubleEndedIterator<Item = u32> {
        (0..=self.blocks).map(move |blocks| self.min_mib + blocks * MEMORY_BLOCK_MIB)
    }

    /// Returns the smallest size that is at least `size`, if there is one.
    pub fn round_up(self, size: Size) -> Option<u32> {
        self.sizes().find(|&mib| u64::from(mib) * MIB >= size.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_has_whole_blocks_and_can_be_told_from_the_installed_memory() {
        assert_eq!(MemoryRange::new(512, 639), None);
        assert_eq!(MemoryRange::new(512, 256), None);
        let range = MemoryRange::new(368, 1024).unwrap();
        assert_eq!(Vec::from_iter(range.sizes()), [368, 496, 624, 752, 880, 1008]);
        assert_eq!([368, 752, 1008].map(|mib| range.offline_blocks(mib)), [5, 2, 0]);
        assert_eq!([0, 369, 1009].map(|mib| range.round_up(Size(mib * MIB))), [Some(368), Some(496), None]);
        assert_eq!(MemoryRange::of_installed(368, range.installed_mib()), Some(range));
        for (min_mib, installed_mib) in [(u32::MAX, 128), (1, 521), (368, range.installed_mib() + 1)] {
            assert_eq!(MemoryRange::of_installed(min_mib, installed_mib), None);
        }
    }
}
