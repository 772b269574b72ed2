//! Stores one regular file of an upper as its extents arrive, before anyone knows where its holes are.

use std::ops::Range;

use smolder_proto::Extent;

use crate::data::DataWriter;
use crate::error::Error;
use crate::format::BLOCK_BYTES;
use crate::sparse_file::{Run, SparseFile};
use crate::tree::Content;

/// A hole of up to this many blocks does not end a run. This keeps the runs few, and a file with only small
/// holes needs no chunks.
const MAX_GAP_BLOCKS: u64 = 15;

/// A regular file whose extents are arriving. Nothing else may allocate blocks until it is finished.
pub struct FileWriter {
    /// The part of the file that may still be written. Extents must come in order, and must not overlap.
    writable: Range<u64>,
    finished_runs: Vec<Run>,
    /// The run that is being written, which may be empty.
    run: Run,
}

impl FileWriter {
    /// Begins a file. If all of its blocks end by `flat_end`, it gets them all now, and so is an ordinary file
    /// whatever holes it has.
    pub fn new(size: u64, data: &mut DataWriter, flat_end: u32) -> Result<Self, Error> {
        let run = Run { file_block: 0, block: data.next_block(), length: 0 };
        let mut file = Self { writable: 0..size, finished_runs: Vec::new(), run };
        let blocks = size.div_ceil(BLOCK_BYTES);
        if u64::from(run.block) + blocks <= flat_end.into() {
            file.extend_run(blocks, data)?;
        }
        Ok(file)
    }

    /// Writes the file's next extent.
    pub fn write(&mut self, extent: &Extent, data: &mut DataWriter) -> Result<(), Error> {
        let range = extent.offset..extent.offset.saturating_add(extent.bytes.len() as u64);
        if range.is_empty() || range.start < self.writable.start || range.end > self.writable.end {
            return Err(Error::out_of_order());
        }
        self.writable.start = range.end;
        let file_block = range.start / BLOCK_BYTES;
        if !self.reaches(file_block) {
            self.finish_run();
            self.run = Run { file_block, block: data.next_block(), length: 0 };
        }
        self.extend_run(range.end.div_ceil(BLOCK_BYTES), data)?;
        let run_offset = self.run.file_block * BLOCK_BYTES;
        let in_run = range.start - run_offset..range.end - run_offset;
        data.fill(u64::from(self.run.block) * BLOCK_BYTES, in_run, &mut &extent.bytes[..])
    }

    /// Returns the file's content. A sparse file has no chunks yet.
    pub fn finish(mut self, data: &mut DataWriter) -> Result<Content, Error> {
        let size = self.writable.end;
        let blocks = size.div_ceil(BLOCK_BYTES);
        if self.run.file_block == 0 && self.reaches(blocks) {
            self.extend_run(blocks, data)?;
            return Ok(Content::File { size, block: if size == 0 { 0 } else { self.run.block } });
        }
        self.finish_run();
        Ok(Content::Sparse(SparseFile { size, runs: self.finished_runs, chunk_bits: None }))
    }

    /// Returns whether the current run can be extended up to `file_block`.
    fn reaches(&self, file_block: u64) -> bool {
        file_block <= self.run.file_blocks().end + MAX_GAP_BLOCKS
    }

    /// Allocates what the current run lacks of the file's blocks before `end`.
    fn extend_run(&mut self, end: u64, data: &mut DataWriter) -> Result<(), Error> {
        data.allocate(end.saturating_sub(self.run.file_blocks().end) * BLOCK_BYTES)?;
        self.run.length = data.next_block() - self.run.block;
        Ok(())
    }

    fn finish_run(&mut self) {
        if self.run.length > 0 {
            self.finished_runs.push(self.run);
        }
    }
}
