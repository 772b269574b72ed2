//! A regular file that is compressed with LZ4, and the index through which EROFS finds its data.
//!
//! The file is cut into *extents* of 64 KiB, each of which is compressed by itself, so a read decompresses little more than it needs. An
//! extent that compression would not shorten by a block is stored as it is. The index has an entry for each 4 KiB of the file. It is what
//! `fs/erofs/erofs_fs.h` calls a full index, with big physical clusters.

use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::format::{BLOCK, BLOCK_BYTES};

/// The blocks in an extent before it is compressed.
pub const EXTENT_BLOCKS: u8 = 16;
pub const EXTENT_BYTES: usize = EXTENT_BLOCKS as usize * BLOCK;

/// The index's header and its padding. The only field that is not zero allows big physical clusters.
const HEADER: [u8; 16] = [0, 0, 0, 0, 2, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];

// The kinds of entry.
/// A block that is stored as it is.
const PLAIN: u16 = 0;
/// The first block of a compressed extent.
const HEAD: u16 = 1;
/// Any later block of a compressed extent.
const NONHEAD: u16 = 2;
/// Marks the second entry of a compressed extent, which gives the extent's stored blocks in place of its distance from the first entry.
const BLOCK_COUNT_FLAG: u32 = 1 << 11;

/// An entry of the index, as `struct z_erofs_lcluster_index`.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct IndexEntry {
    kind: U16,
    /// Where in the block the extent begins, which here is always 0.
    offset: U16,
    /// The block's address. For [`NONHEAD`], the halves are the distances to the start of this extent and to that of the next.
    value: U32,
}

/// The size of a compressed file, and where its data lies.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CompressedFile {
    pub size: u64,
    /// The block at which the first extent is stored. The others follow without gaps.
    pub block: u32,
    /// The number of blocks in which each extent is stored.
    pub stored_blocks: Box<[u8]>,
}

impl IndexEntry {
    fn new(kind: u16, value: u32) -> Self {
        Self { kind: kind.into(), offset: 0.into(), value: value.into() }
    }
}

impl CompressedFile {
    /// Returns the number of blocks that the whole file takes.
    pub fn total_blocks(&self) -> u32 {
        self.stored_blocks.iter().map(|&blocks| u32::from(blocks)).sum()
    }

    /// Returns the length of the index, which is in memory while a filesystem is written.
    pub fn index_bytes(&self) -> usize {
        HEADER.len() + self.stored_blocks.len() * usize::from(EXTENT_BLOCKS) * size_of::<IndexEntry>()
    }

    pub fn encode_index(&self) -> Vec<u8> {
        let mut index = Vec::from(HEADER);
        let mut address = self.block;
        for (blocks, &stored) in extent_lengths(self.size).zip(&self.stored_blocks) {
            let (blocks, stored) = (u32::from(blocks), u32::from(stored));
            for position in 0..blocks {
                let to_next = (blocks - position) << 16;
                let entry = match position {
                    _ if stored == blocks => IndexEntry::new(PLAIN, address + position),
                    0 => IndexEntry::new(HEAD, address),
                    1 => IndexEntry::new(NONHEAD, to_next | BLOCK_COUNT_FLAG | stored),
                    _ => IndexEntry::new(NONHEAD, to_next | position),
                };
                index.extend(entry.as_bytes());
            }
            address += stored;
        }
        index
    }

    /// Parses the index at the start of `bytes`. Returns `None` unless [`Self::encode_index`] has written it, and the data lies
    /// before the block `data_end`.
    pub fn parse_index(size: u64, bytes: &[u8], data_end: u32) -> Option<Self> {
        let count = usize::try_from(size.div_ceil(BLOCK_BYTES)).ok()?;
        let (entries, _) =
            <[IndexEntry]>::ref_from_prefix_with_elems(bytes.get(HEADER.len()..)?, count).ok()?;
        let stored_blocks = |extent: &[IndexEntry]| {
            let stored = match extent {
                [head, second, ..] if head.kind == HEAD => (second.value.get() % BLOCK_COUNT_FLAG) as usize,
                _ => extent.len(),
            };
            u8::try_from(stored).ok().filter(|_| (1..=extent.len()).contains(&stored))
        };
        let stored_blocks: Box<[u8]> =
            entries.chunks(EXTENT_BLOCKS.into()).map(stored_blocks).collect::<Option<_>>()?;
        let block = entries.first()?.value.get();
        let end = u64::from(block) + stored_blocks.iter().map(|&blocks| u64::from(blocks)).sum::<u64>();
        let file = Self { size, block, stored_blocks };
        (block > 0 && end <= data_end.into() && bytes.starts_with(&file.encode_index())).then_some(file)
    }
}

/// Returns the blocks that each extent of a file has before it is compressed.
fn extent_lengths(size: u64) -> impl Iterator<Item = u8> {
    let blocks = size.div_ceil(BLOCK_BYTES);
    let starts = (0..blocks).step_by(EXTENT_BLOCKS.into());
    starts
        .map(move |start| u8::try_from(blocks - start).map_or(EXTENT_BLOCKS, |rest| rest.min(EXTENT_BLOCKS)))
}
