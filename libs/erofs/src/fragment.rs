//! A small file that shares its blocks with other small files.
//!
//! EROFS reads such a file, which it calls a *fragment*, from one hidden file, the *packed inode*. Here the packed inode spans the
//! filesystem's whole data area, so a fragment's offset in the packed inode is also its offset on the disk.

use crate::format::BLOCK_BYTES;

/// The size of the header that takes the place of a compressed file's index.
const HEADER_BYTES: usize = 8;
/// This bit of the header says that the whole file is a fragment. The other bits are the fragment's offset.
const WHOLE_FILE: u64 = 1 << 63;

/// The size of a small file, and where its data lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fragment {
    pub size: u64,
    pub offset: u64,
}

impl Fragment {
    /// Returns whether a file of this size is stored as a fragment in a compressed blob.
    pub fn suits(size: u64) -> bool {
        (1..BLOCK_BYTES).contains(&size)
    }

    pub fn encode_header(self) -> [u8; HEADER_BYTES] {
        (self.offset | WHOLE_FILE).to_le_bytes()
    }

    /// Parses the header at the start of `bytes`. Returns `None` unless it is a fragment's, and the data lies between the first block
    /// and the block `data_end`.
    pub fn parse_header(size: u64, bytes: &[u8], data_end: u32) -> Option<Self> {
        let offset = u64::from_le_bytes(*bytes.first_chunk()?).checked_sub(WHOLE_FILE)?;
        let is_within =
            Self::suits(size) && offset >= BLOCK_BYTES && offset + size <= u64::from(data_end) * BLOCK_BYTES;
        is_within.then_some(Self { size, offset })
    }
}
