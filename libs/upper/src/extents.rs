//! Reads a file's data as extents, and skips its holes.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use smolder_proto::Extent;

const MAX_EXTENT_BYTES: u64 = 256 << 10;
const BLOCK_BYTES: u64 = 4096;
/// The offset of the last block that a file can have. The end of that block overflows the kernel's offsets,
/// so on a tmpfs `SEEK_DATA` does not find the block's data.
const LAST_BLOCK: u64 = (1 << 63) - BLOCK_BYTES;

/// A cursor over one file's data. The data may be a part of a larger file, such as a blob, where it must begin
/// at a multiple of 4 KiB.
pub struct Extents {
    /// Where the data begins in the file that holds it.
    base: u64,
    /// The part of the holding file that is still to be read.
    unread: Range<u64>,
    /// The run of data that was found last in the holding file. The run is remembered because finding its end
    /// takes time in proportion to its length.
    run: Range<u64>,
    /// Where the search for `run` began. There is no data between here and the run.
    search_start: u64,
}

impl Extents {
    /// Creates a cursor over `size` bytes that begin at `base` in the file that holds them.
    pub fn new(base: u64, size: u64) -> Self {
        Self { base, unread: base..base + size, run: 0..0, search_start: 0 }
    }

    /// Moves the cursor to other data in the same holding file. Reading many parts of one long run of data
    /// this way takes no longer than reading the run whole.
    pub fn move_to(&mut self, base: u64, size: u64) {
        self.base = base;
        self.unread = base..base + size;
    }

    /// Reads the next extent from `source`, the file that holds the data. The extent's offset counts from
    /// `base`.
    pub fn next(&mut self, source: &File) -> io::Result<Option<Extent>> {
        if !self.unread.is_empty() && !(self.search_start..self.run.end).contains(&self.unread.start) {
            self.run = next_run(source, self.unread.start)?;
            self.search_start = self.unread.start;
        }
        self.unread.start = self.unread.start.max(self.run.start);
        if self.unread.is_empty() {
            return Ok(None);
        }
        let start = self.unread.start;
        let length = (self.run.end.min(self.unread.end) - start).min(MAX_EXTENT_BYTES);
        let mut bytes = vec![0; usize::try_from(length).expect("an extent is small")];
        let read = source.read_at(&mut bytes, start)?;
        bytes.truncate(read);
        // A short read means that the file was truncated meanwhile.
        self.unread.start = if read as u64 == length { start + length } else { self.unread.end };
        let is_hole = start == LAST_BLOCK && bytes.iter().all(|&byte| byte == 0);
        Ok((read > 0 && !is_hole).then_some(Extent { offset: start - self.base, bytes }))
    }
}

/// Splits `extent`, whose offset counts from `base` in its file, into the parts that have no block of zeros.
///
/// The host's filesystem may report a hole as data, and restored files would not fit in the upper again if their
/// holes were filled.
pub fn without_zero_blocks(base: u64, extent: &Extent) -> Vec<Extent> {
    const ZEROS: [u8; 4096] = [0; _];
    let is_zero = |block: &[u8]| *block == ZEROS[..block.len()];
    let blocks: Vec<_> = extent.bytes.chunks(ZEROS.len()).collect();
    let mut offset = base + extent.offset;
    let mut parts = Vec::new();
    for group in blocks.chunk_by(|a, b| is_zero(a) == is_zero(b)) {
        if !is_zero(group[0]) {
            parts.push(Extent { offset, bytes: group.concat() });
        }
        offset += group.len() as u64 * BLOCK_BYTES;
    }
    parts
}

/// Returns the first run of blocks from `offset` on that may hold data. The last possible block always counts
/// as such a run.
fn next_run(source: &File, offset: u64) -> io::Result<Range<u64>> {
    Ok(match smolder_sparse::extents(source, offset..LAST_BLOCK).next().transpose()? {
        // A filesystem with small blocks can have holes inside a block.
        Some(run) => run.start - run.start % BLOCK_BYTES..run.end.next_multiple_of(BLOCK_BYTES),
        None => LAST_BLOCK..LAST_BLOCK + BLOCK_BYTES,
    })
}
