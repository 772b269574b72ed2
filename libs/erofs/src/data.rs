//! The data area of a blob, written front to back. Blocks of zeros stay holes.

use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use crate::error::Error;
use crate::format::{BLOCK, BLOCK_BYTES, MAX_BLOCKS};
use crate::tree::Content;

const BUFFER: usize = 1 << 20;

/// Is given the offset and the bytes of each stretch of whole blocks, in order, once that is written.
pub type Watcher<'a> = &'a mut dyn FnMut(u64, &[u8]) -> io::Result<()>;

pub struct DataWriter<'a> {
    output: &'a File,
    watcher: Option<Watcher<'a>>,
    /// Zeros beyond what has been filled in.
    buffer: Vec<u8>,
    /// Where in the output the buffer belongs.
    offset: u64,
    filled: usize,
    next_block: u32,
}

/// The block after `bytes` more bytes that begin at block `start`.
pub fn advance(start: u32, bytes: u64) -> Result<u32, Error> {
    let end = u32::try_from(u64::from(start) + bytes.div_ceil(BLOCK_BYTES));
    end.ok().filter(|&end| end <= MAX_BLOCKS).ok_or(Error::DiskTooLarge)
}

impl<'a> DataWriter<'a> {
    pub fn new(output: &'a File, watcher: Option<Watcher<'a>>) -> Self {
        Self { output, watcher, buffer: vec![0; BUFFER], offset: 0, filled: 0, next_block: 1 }
    }

    /// Makes room for a file that reads as zeros until [`Self::fill`] says otherwise.
    pub fn allocate(&mut self, size: u64) -> Result<(Content, u64), Error> {
        let block = self.next_block;
        self.next_block = advance(block, size)?;
        Ok((Content::File { size, block: if size == 0 { 0 } else { block } }, u64::from(block) * BLOCK_BYTES))
    }

    /// Copies `extent` of the file at `base` from `source`. Extents must come in order.
    pub fn fill(&mut self, base: u64, extent: Range<u64>, source: &mut impl Read) -> Result<(), Error> {
        let Range { mut start, end } = base + extent.start..base + extent.end;
        while start < end {
            if start >= self.offset + BUFFER as u64 {
                self.flush()?;
                self.offset = start - start % BLOCK_BYTES;
            }
            let within = |at: u64| usize::try_from(at - self.offset).map_or(BUFFER, |at| at.min(BUFFER));
            let part = within(start)..within(end);
            self.filled = part.end;
            start += part.len() as u64;
            source.read_exact(&mut self.buffer[part]).map_err(Error::reading)?;
        }
        Ok(())
    }

    /// Returns the first block after the data.
    pub fn finish(mut self) -> Result<u32, Error> {
        self.flush()?;
        Ok(self.next_block)
    }

    fn flush(&mut self) -> Result<(), Error> {
        let used = &mut self.buffer[..self.filled.next_multiple_of(BLOCK)];
        let is_zero = |block: &[u8; BLOCK]| *block == [0; BLOCK];
        let mut offset = self.offset;
        for run in used.as_chunks().0.chunk_by(|a, b| is_zero(a) == is_zero(b)) {
            if !is_zero(&run[0]) {
                self.output.write_all_at(run.as_flattened(), offset).map_err(Error::Write)?;
            }
            offset += run.len() as u64 * BLOCK_BYTES;
        }
        if let Some(watcher) = &mut self.watcher {
            watcher(self.offset, used).map_err(Error::Write)?;
        }
        used.fill(0);
        self.filled = 0;
        Ok(())
    }
}
