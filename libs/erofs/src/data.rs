//! Writes the data area of a blob from front to back. Blocks of zeros are left as holes.

use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use crate::error::Error;
use crate::format::{BLOCK, BLOCK_BYTES, MAX_BLOCKS};
use crate::tree::Content;

const BUFFER_BYTES: usize = 1 << 20;

/// A callback that gets the offset and the bytes of each run of whole blocks, in order, after the run is
/// written.
pub type WriteObserver<'a> = &'a mut dyn FnMut(u64, &[u8]) -> io::Result<()>;

/// Allocates blocks to files, and writes the files' data through a buffer.
pub struct DataWriter<'a> {
    output: &'a File,
    observer: Option<WriteObserver<'a>>,
    /// Data that is not yet written. Every byte that has not been filled in is zero.
    buffer: Vec<u8>,
    /// The offset in the output at which the buffer begins.
    buffer_offset: u64,
    /// The index in the buffer that follows the last byte filled in.
    filled: usize,
    /// The first block that no file has yet. Block 0 holds the superblock.
    next_block: u32,
}

/// Returns the first block after `bytes` bytes that begin at block `start`. Fails if EROFS has no such address.
pub fn end_block(start: u32, bytes: u64) -> Result<u32, Error> {
    u32::try_from(u64::from(start) + bytes.div_ceil(BLOCK_BYTES)).or(Err(Error::DiskTooLarge))
}

/// Fails if a guest cannot be given a disk with this many blocks.
pub fn check_disk_size(blocks: u32) -> Result<(), Error> {
    if blocks > MAX_BLOCKS { Err(Error::DiskTooLarge) } else { Ok(()) }
}

impl<'a> DataWriter<'a> {
    pub fn new(output: &'a File, observer: Option<WriteObserver<'a>>) -> Self {
        Self { output, observer, buffer: vec![0; BUFFER_BYTES], buffer_offset: 0, filled: 0, next_block: 1 }
    }

    /// Returns the first block that no file has yet.
    pub fn next_block(&self) -> u32 {
        self.next_block
    }

    /// Allocates the blocks of a file, and returns the file's content and its offset in the output. The file
    /// reads as zeros except where [`Self::fill`] writes to it.
    pub fn allocate(&mut self, size: u64) -> Result<(Content, u64), Error> {
        let block = self.next_block;
        self.next_block = end_block(block, size)?;
        Ok((Content::File { size, block: if size == 0 { 0 } else { block } }, u64::from(block) * BLOCK_BYTES))
    }

    /// Copies data from `source` to `extent` of the file that begins at offset `base`. Extents must come in
    /// order.
    pub fn fill(&mut self, base: u64, extent: Range<u64>, source: &mut impl Read) -> Result<(), Error> {
        let mut start = base + extent.start;
        let end = base + extent.end;
        while start < end {
            if start >= self.buffer_offset + BUFFER_BYTES as u64 {
                self.flush()?;
                self.buffer_offset = start - start % BLOCK_BYTES;
            }
            let part = self.buffer_index(start)..self.buffer_index(end);
            self.filled = part.end;
            start += part.len() as u64;
            source.read_exact(&mut self.buffer[part]).map_err(Error::reading)?;
        }
        Ok(())
    }

    /// Writes the remaining data, and returns the first block after the data area.
    pub fn finish(mut self) -> Result<u32, Error> {
        self.flush()?;
        Ok(self.next_block)
    }

    /// Converts an offset in the output to an index in the buffer, or to the buffer's end if it lies beyond.
    fn buffer_index(&self, offset: u64) -> usize {
        usize::try_from(offset - self.buffer_offset).map_or(BUFFER_BYTES, |index| index.min(BUFFER_BYTES))
    }

    /// Writes the buffer's blocks that are not all zeros, and clears the buffer.
    fn flush(&mut self) -> Result<(), Error> {
        let used = &mut self.buffer[..self.filled.next_multiple_of(BLOCK)];
        let is_zero = |block: &[u8; BLOCK]| *block == [0; BLOCK];
        let mut offset = self.buffer_offset;
        let (blocks, _) = used.as_chunks();
        for run in blocks.chunk_by(|a, b| is_zero(a) == is_zero(b)) {
            if !is_zero(&run[0]) {
                self.output.write_all_at(run.as_flattened(), offset).map_err(Error::Write)?;
            }
            offset += run.len() as u64 * BLOCK_BYTES;
        }
        if let Some(observer) = &mut self.observer {
            observer(self.buffer_offset, used).map_err(Error::Write)?;
        }
        used.fill(0);
        self.filled = 0;
        Ok(())
    }
}
