//! Further devices for an EROFS filesystem, on which the data of its files lies already.
//!
//! A *view* is a filesystem that has only metadata of its own, so it takes little time to write however large its
//! files are. The kernel maps a range of the filesystem's block addresses to each device, and the mount has a `device`
//! option for each. That needs Linux 5.16.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use smolder_proto::Entry;

use crate::format::{BLOCK_BYTES, CHUNK_ADDRESS_BYTES, MAX_BLOCKS, MAX_CHUNK_BITS, SUPERBLOCK_OFFSET};
use crate::sparse_file::{MAX_TABLE_BYTES, Run, SparseFile};
use crate::tree::Content;

/// The block address at which the device with the upper's data begins.
const FIRST_ADDRESS: u32 = 1 << 31;
/// The block address at which the image disk begins. The view's own blocks all come before it.
const IMAGE_ADDRESS: u32 = FIRST_ADDRESS - MAX_BLOCKS;

// The fields of `struct erofs_super_block` that announce devices, and the place of the first `struct erofs_deviceslot`.
const INCOMPATIBLE_FEATURES_OFFSET: u64 = SUPERBLOCK_OFFSET + 80;
const FEATURE_DEVICE_TABLE: u32 = 8;
const DEVICE_COUNT_OFFSET: u64 = SUPERBLOCK_OFFSET + 86;
const SLOT_BYTES: u16 = 128;
const SLOT_INDEX: u16 = 24;
const SLOT_TAG_BYTES: u16 = 64;

/// The devices of a view. The first has the upper's own data. The second is the image disk, if any file has its data
/// there.
#[derive(Default)]
pub struct DataDevices {
    blocks: u32,
    /// The number of blocks of the image disk, up to the last one that a file uses.
    image_blocks: u32,
    files: HashMap<u64, Content>,
    table_bytes: u64,
}

impl DataDevices {
    /// The most blocks that the first device may have.
    pub const MAX_BLOCKS: u32 = FIRST_ADDRESS - 1;

    /// Describes a first device with this many blocks, and no files yet.
    pub fn new(blocks: u32) -> Self {
        Self { blocks: blocks.min(Self::MAX_BLOCKS), ..Self::default() }
    }

    /// Lets the view read a file from the first device, and returns whether it can. The file is the entry with the number
    /// `inode`, and its `runs` must be sorted. If the file is too scattered for its size, the view needs a copy.
    pub fn place(&mut self, inode: u64, size: u64, runs: &[Run]) -> bool {
        let is_on_device = runs.iter().all(|run| run.block.saturating_add(run.length) <= self.blocks);
        let content = if is_on_device { self.content(size, runs) } else { None };
        content.map(|content| self.files.insert(inode, content)).is_some()
    }

    fn content(&mut self, size: u64, runs: &[Run]) -> Option<Content> {
        let blocks = size.div_ceil(BLOCK_BYTES);
        if let [run] = runs
            && run.file_blocks() == (0..blocks)
        {
            return Some(Content::File { size, block: FIRST_ADDRESS + run.block });
        }
        // The chunks are as large as they can be without any of them spanning the edge of a run.
        let edges = runs
            .iter()
            .flat_map(|run| [run.file_block, run.file_blocks().end])
            .filter(|&edge| edge != blocks);
        let bits = edges.map(u64::trailing_zeros).min()?.min(MAX_CHUNK_BITS.into());
        let table_bytes = self.table_bytes + blocks.div_ceil(1 << bits) * CHUNK_ADDRESS_BYTES;
        if table_bytes > MAX_TABLE_BYTES {
            return None;
        }
        self.table_bytes = table_bytes;
        let chunks = runs.iter().flat_map(|run| {
            (0..run.length).step_by(1 << bits).map(move |offset| Run {
                file_block: run.file_block + u64::from(offset),
                block: FIRST_ADDRESS + run.block + offset,
                length: (run.length - offset).min(1 << bits),
            })
        });
        Some(Content::Sparse(SparseFile { size, runs: chunks.collect(), chunk_bits: bits.try_into().ok() }))
    }

    /// Returns whether the view needs the image disk as its second device.
    pub fn uses_image(&self) -> bool {
        self.image_blocks > 0
    }

    /// Returns the content of a file, if it has been placed on the first device or lies on the image disk.
    pub(crate) fn take(&mut self, entry: &Entry) -> Option<Content> {
        if entry.image_block == 0 {
            return self.files.remove(&entry.inode);
        }
        let end = u64::from(entry.image_block) + entry.size.div_ceil(BLOCK_BYTES);
        self.image_blocks =
            self.image_blocks.max(end.try_into().expect("an image disk has at most 2^28 blocks"));
        Some(Content::File { size: entry.size, block: IMAGE_ADDRESS + entry.image_block })
    }

    /// Adds the devices to the superblock of the finished filesystem in `output`.
    pub(crate) fn announce(&self, output: &File) -> io::Result<()> {
        let count = 1 + u16::from(self.uses_image());
        let slots = [[self.blocks, FIRST_ADDRESS], [self.image_blocks, IMAGE_ADDRESS]];
        for (index, slot) in (SLOT_INDEX..SLOT_INDEX + count).zip(slots) {
            let offset = index * SLOT_BYTES + SLOT_TAG_BYTES;
            output.write_all_at(slot.map(u32::to_le_bytes).as_flattened(), offset.into())?;
        }
        output.write_all_at([count, SLOT_INDEX].map(u16::to_le_bytes).as_flattened(), DEVICE_COUNT_OFFSET)?;
        output.write_all_at(&FEATURE_DEVICE_TABLE.to_le_bytes(), INCOMPATIBLE_FEATURES_OFFSET)
    }
}
