//! A regular file whose holes are too large to be given blocks of the filesystem.
//!
//! An ordinary file has one consecutive block for each 4 KiB of its size, holes included. A tmpfs allows a size
//! of 8 EiB, but EROFS has only 16 TiB of block addresses. The data of such a file is therefore first stored as
//! *runs*, with the holes left out.
//!
//! For the kernel to show the file, it must then become a chunk-based inode. That has a table with an address
//! for each *chunk* of the file, or none for a chunk without data. All chunks of a file have one size. Small
//! chunks make the table long, and large chunks take many addresses. For a file that is both vast and
//! scattered, every size is too costly. Such a file cannot be part of a layer, and is
//! [unreadable](crate::format::UNREADABLE) in the host's mount of a saved upper.

use std::fs::File;
use std::io;
use std::ops::Range;

use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::Errno;

use crate::data::end_block;
use crate::error::Error;
use crate::format::{BLOCK_BYTES, CHUNK_ADDRESS_BYTES, MAX_CHUNK_BITS, NULL_ADDRESS};

/// The most bytes that the chunk tables of one blob may take. Unlike addresses, tables take real space.
pub const MAX_TABLE_BYTES: u64 = 32 << 20;

/// Consecutive blocks of a file that are also consecutive in the filesystem.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Run {
    /// The position of the run in the file, in blocks.
    pub file_block: u64,
    /// The run's first block in the filesystem.
    pub block: u32,
    /// The number of blocks.
    pub length: u32,
}

/// The size of a regular file, and where its data lies.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SparseFile {
    pub size: u64,
    /// The runs in the order of their positions. None is empty, and they do not overlap.
    pub runs: Vec<Run>,
    /// For a chunk-based inode, the logarithm of the number of blocks in a chunk. Each run is then one chunk.
    pub chunk_bits: Option<u8>,
}

/// What it costs to give files their chunks.
#[derive(Clone, Copy)]
struct Cost {
    table_bytes: u64,
    /// The blocks that the chunks have beyond those of the runs.
    padding_blocks: u64,
}

impl Run {
    /// Returns the blocks of the file that the run holds.
    pub fn file_blocks(&self) -> Range<u64> {
        self.file_block..self.file_block + u64::from(self.length)
    }
}

impl SparseFile {
    /// Returns the file's size in blocks.
    pub fn blocks(&self) -> u64 {
        self.size.div_ceil(BLOCK_BYTES)
    }

    /// Returns the memory that the runs take, and that the chunk table takes while it is written.
    pub fn heap_bytes(&self) -> usize {
        let table_bytes = self.chunk_bits.map_or(0, |bits| self.table_bytes(bits));
        size_of_val(&self.runs[..]).saturating_add(table_bytes.try_into().unwrap_or(usize::MAX))
    }

    /// Returns the chunk table as EROFS stores it. A file without chunks has none.
    pub fn encode_table(&self) -> Vec<u8> {
        let Some(bits) = self.chunk_bits else { return Vec::new() };
        let mut runs = self.runs.iter().peekable();
        let address = |chunk| runs.next_if(|run| run.file_block >> bits == chunk).map(|run| run.block);
        let addresses = (0..self.blocks().div_ceil(1 << bits)).map(address);
        addresses.flat_map(|address| address.unwrap_or(NULL_ADDRESS).to_le_bytes()).collect()
    }

    /// Parses a chunk-based file, whose table is at the start of `bytes`.
    pub fn parse_table(size: u64, bits: u8, bytes: &[u8]) -> Option<Self> {
        let mut file = Self { size, runs: Vec::new(), chunk_bits: Some(bits) };
        let (table, _) = bytes.get(..usize::try_from(file.table_bytes(bits)).ok()?)?.as_chunks();
        for (chunk, &address) in (0..).zip(table) {
            let block = u32::from_le_bytes(address);
            if block != NULL_ADDRESS {
                file.runs.push(file.chunk_run(bits, chunk, block));
            }
        }
        Some(file)
    }

    /// Returns whether the runs are in order, and lie within both the file and the filesystem's blocks `data`.
    pub fn is_within(&self, data: &Range<u32>) -> bool {
        let mut position = 0;
        self.runs.iter().all(|run| {
            let is_in_order = (position..self.blocks()).contains(&run.file_block);
            position = run.file_block.saturating_add(run.length.into());
            let end = run.block.saturating_add(run.length);
            is_in_order && position <= self.blocks() && data.contains(&run.block) && end <= data.end
        })
    }

    fn table_bytes(&self, bits: u8) -> u64 {
        self.blocks().div_ceil(1 << bits) * CHUNK_ADDRESS_BYTES
    }

    /// Returns the run for the chunk with this number. The last chunk ends with the file.
    fn chunk_run(&self, bits: u8, chunk: u64, block: u32) -> Run {
        let file_block = chunk << bits;
        let length = (self.blocks() - file_block).min(1 << bits);
        Run { file_block, block, length: length.try_into().expect("a chunk has at most 2^31 blocks") }
    }

    fn cost(&self, bits: u8) -> Cost {
        let mut chunk_blocks = 0;
        let mut data_blocks = 0;
        let mut covered_end = 0;
        for run in &self.runs {
            let blocks = run.file_blocks();
            let start = (blocks.start >> bits << bits).max(covered_end);
            covered_end = blocks.end.next_multiple_of(1 << bits).min(self.blocks());
            chunk_blocks += covered_end - start;
            data_blocks += u64::from(run.length);
        }
        Cost { table_bytes: self.table_bytes(bits), padding_blocks: chunk_blocks - data_blocks }
    }

    /// Returns the size of chunks that takes the smallest share of `allowance`, or `None` if no size fits in it.
    fn cheapest_chunks(&self, allowance: Cost) -> Option<(u8, Cost)> {
        let choices = (0..=MAX_CHUNK_BITS).map(|bits| (bits, self.cost(bits)));
        choices.filter(|(_, cost)| cost.fits(allowance)).min_by_key(|(_, cost)| cost.share_of(allowance))
    }

    /// Moves the data to new chunks, which are allocated from `next_block` on.
    fn move_to_chunks(&mut self, bits: u8, output: &File, next_block: &mut u32) -> Result<(), Error> {
        let mut chunks = Vec::<Run>::new();
        for run in &self.runs {
            let blocks = run.file_blocks();
            for number in blocks.start >> bits..=(blocks.end - 1) >> bits {
                if chunks.last().is_none_or(|last| last.file_block >> bits != number) {
                    let chunk = self.chunk_run(bits, number, *next_block);
                    *next_block = end_block(chunk.block, u64::from(chunk.length) * BLOCK_BYTES)?;
                    chunks.push(chunk);
                }
            }
            // The chunks that one run touches are consecutive, so the last of them gives the place of all.
            let last = chunks.last().expect("a run is not empty");
            let target = u64::from(last.block) + blocks.start - last.file_block;
            move_run(output, run, target).map_err(Error::Write)?;
        }
        self.runs = chunks;
        self.chunk_bits = Some(bits);
        Ok(())
    }
}

impl Cost {
    fn fits(self, allowance: Self) -> bool {
        self.table_bytes <= allowance.table_bytes && self.padding_blocks <= allowance.padding_blocks
    }

    /// Returns a number that grows with the sum of the fractions that this cost takes of both allowances.
    fn share_of(self, allowance: Self) -> u64 {
        self.table_bytes * allowance.padding_blocks + self.padding_blocks * allowance.table_bytes
    }
}

/// Gives chunks to as many of `files` as can have them for `padding_blocks` addresses beyond their data. The
/// runs must be written to `output` already, and end before `next_block`. Returns the block after the chunks.
pub fn assign_chunks(
    mut files: Vec<&mut SparseFile>,
    output: &File,
    mut next_block: u32,
    padding_blocks: u32,
) -> Result<u32, Error> {
    let mut allowance = Cost { table_bytes: MAX_TABLE_BYTES, padding_blocks: padding_blocks.into() };
    // The cheapest files come first, so that one costly file cannot keep many others from being shown.
    files
        .sort_by_cached_key(|file| file.cheapest_chunks(allowance).map(|(_, cost)| cost.share_of(allowance)));
    for file in files {
        if let Some((bits, cost)) = file.cheapest_chunks(allowance) {
            file.move_to_chunks(bits, output, &mut next_block)?;
            allowance.table_bytes -= cost.table_bytes;
            allowance.padding_blocks -= cost.padding_blocks;
        }
    }
    Ok(next_block)
}

/// Moves a run's data to `target_block` of the same file, and frees the old place if the filesystem can.
fn move_run(output: &File, run: &Run, target_block: u64) -> io::Result<()> {
    let start = u64::from(run.block) * BLOCK_BYTES;
    let length = u64::from(run.length) * BLOCK_BYTES;
    smolder_sparse::copy_range(output, start..start + length, output, target_block * BLOCK_BYTES)?;
    match fallocate(output, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, start, length) {
        Ok(()) | Err(Errno::OPNOTSUPP) => Ok(()),
        Err(error) => Err(error.into()),
    }
}
