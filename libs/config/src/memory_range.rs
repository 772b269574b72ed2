//! The sizes between which a guest's memory can be changed while it runs.
//!
//! Firecracker gives such a guest the largest size from the start, and the guest keeps the memory blocks that it may not use offline.

use crate::units::{MIB, Size};

/// The size of the memory blocks that Linux takes online and offline.
pub const MEMORY_BLOCK_MIB: u32 = 128;
/// The guest's kernel needs up to this much for the page structures of each block, even while the block is offline.
const BLOCK_OVERHEAD_MIB: u32 = MEMORY_BLOCK_MIB / 32;

/// The sizes that a guest can have: the size that it starts with, plus any whole number of blocks up to a limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MemoryRange {
    min_mib: u32,
    blocks: u32,
}

impl MemoryRange {
    /// Returns the sizes from `min_mib` that do not exceed `max_mib`, or `None` if not one block fits between the two.
    pub fn new(min_mib: u32, max_mib: u32) -> Option<Self> {
        let blocks = max_mib.saturating_sub(min_mib) / MEMORY_BLOCK_MIB;
        (blocks > 0).then_some(Self { min_mib, blocks })
    }

    /// Returns the range that begins at `min_mib`, and whose [`Self::installed_mib`] is `installed_mib`.
    pub fn of_installed(min_mib: u32, installed_mib: u32) -> Option<Self> {
        let blocks = installed_mib.saturating_sub(min_mib) / (MEMORY_BLOCK_MIB + BLOCK_OVERHEAD_MIB);
        Self::new(min_mib, min_mib + blocks * MEMORY_BLOCK_MIB)
    }

    /// Returns the size that the guest starts with.
    pub fn min_mib(self) -> u32 {
        self.min_mib
    }

    /// Returns the largest size.
    pub fn max_mib(self) -> u32 {
        self.min_mib + self.blocks * MEMORY_BLOCK_MIB
    }

    /// Returns the memory that Firecracker gives the guest. It includes the blocks' overhead, so that the guest can use as much of its
    /// first size as a guest that cannot grow.
    pub fn installed_mib(self) -> u32 {
        self.max_mib() + self.blocks * BLOCK_OVERHEAD_MIB
    }

    /// Returns how many blocks are offline in a guest of this size.
    pub fn offline_blocks(self, size_mib: u32) -> u32 {
        self.max_mib().saturating_sub(size_mib) / MEMORY_BLOCK_MIB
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
        assert_eq!(MemoryRange::of_installed(u32::MAX, 128), None);
    }
}
