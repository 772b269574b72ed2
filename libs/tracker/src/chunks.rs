//! Finds the changed parts of a file, by comparing the hashes of its chunks with those that the host has.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;
use smolder_proto::change::Kind;
use smolder_proto::{Extent, Hole};
use xxhash_rust::xxh64::xxh64;

pub const CHUNK_BYTES: u64 = 64 << 10;
const BLOCKS_PER_CHUNK: u64 = CHUNK_BYTES / 4096;

/// The index and the hash of each chunk of a file that is not all zeros, in order.
pub type Hashes = Vec<(u64, u64)>;

/// Returns the hash of a chunk, unless the chunk is all zeros.
pub fn hash(chunk: &[u8]) -> Option<u64> {
    chunk.chunks(4096).any(|block| *block != [0; 4096][..block.len()]).then(|| xxh64(chunk, 0))
}

/// Updates `hashes` for a copy that has been cut to `size`. A chunk that was cut then matches no chunk of the file.
pub fn truncate(hashes: &mut Hashes, size: u64) {
    hashes.truncate(hashes.partition_point(|&(index, _)| index < size.div_ceil(CHUNK_BYTES)));
    if let Some((_, hash)) = hashes.last_mut().filter(|(index, _)| *index == size / CHUNK_BYTES) {
        *hash = 0;
    }
}

/// A comparison of one file that is under way.
pub struct FileScan {
    file: File,
    size: u64,
    hashes: Hashes,
    /// The ranges of chunks that are still to be compared, in reverse order.
    ranges: Vec<Range<u64>>,
    /// The next chunk to read in the last of `ranges`.
    next_chunk: u64,
    /// The hashes that have been found in the last of `ranges`.
    found: Hashes,
}

impl FileScan {
    /// Begins to compare those parts of a file that touch `byte_ranges`. The host has the chunks in `hashes`.
    pub fn new(file: File, size: u64, hashes: Hashes, byte_ranges: &[Range<u64>]) -> Self {
        let chunks = size.div_ceil(CHUNK_BYTES);
        let to_chunks =
            |range: &Range<u64>| range.start / CHUNK_BYTES..range.end.div_ceil(CHUNK_BYTES).min(chunks);
        let mut ranges = smolder_sparse::merge_ranges(byte_ranges.iter().map(to_chunks));
        ranges.reverse();
        Self { file, size, hashes, ranges, next_chunk: 0, found: Vec::new() }
    }

    /// Compares at most one chunk, and passes any changes to `emit`. Returns whether there is more to compare.
    pub fn step(&mut self, mut emit: impl FnMut(Kind)) -> io::Result<bool> {
        let Some(range) = self.ranges.last().cloned() else { return Ok(false) };
        match self.next_data(self.next_chunk.max(range.start)..range.end)? {
            Some(index) => {
                self.next_chunk = index + 1;
                self.compare(index)?.into_iter().for_each(emit);
            }
            None => {
                self.ranges.pop();
                self.finish_range(&range, &mut emit);
            }
        }
        Ok(!self.ranges.is_empty())
    }

    /// Returns the hashes that the host has once it has the changes.
    pub fn finish(self) -> Hashes {
        self.hashes
    }

    /// Returns the first of `chunks` that may hold data.
    fn next_data(&self, chunks: Range<u64>) -> io::Result<Option<u64>> {
        // The last chunk is always read, since `SEEK_DATA` overlooks the last block of the largest possible file.
        let last = self.size.saturating_sub(1) / CHUNK_BYTES;
        let index = if chunks.start >= last {
            chunks.start
        } else {
            match seek(&self.file, SeekFrom::Data(chunks.start * CHUNK_BYTES)) {
                Ok(offset) => (offset / CHUNK_BYTES).min(last),
                Err(Errno::NXIO) => last,
                Err(error) => return Err(error.into()),
            }
        };
        Ok(chunks.contains(&index).then_some(index))
    }

    fn compare(&mut self, index: u64) -> io::Result<Option<Kind>> {
        let offset = index * CHUNK_BYTES;
        let mut bytes = vec![0; (self.size - offset).min(CHUNK_BYTES).try_into().expect("a chunk is small")];
        // The read is short only if the file has just been truncated, and an event then asks for another scan.
        self.file.read_at(&mut bytes, offset)?;
        let Some(chunk) = hash(&bytes).map(|hash| (index, hash)) else { return Ok(None) };
        self.found.push(chunk);
        Ok(self.hashes.binary_search(&chunk).is_err().then_some(Kind::Write(Extent { offset, bytes })))
    }

    /// Reports the chunks of `range` that no longer hold data, and takes over the hashes that were found in it.
    fn finish_range(&mut self, range: &Range<u64>, emit: &mut impl FnMut(Kind)) {
        let [start, end] =
            [range.start, range.end].map(|bound| self.hashes.partition_point(|&(index, _)| index < bound));
        for &(index, _) in &self.hashes[start..end] {
            if self.found.binary_search_by_key(&index, |&(found, _)| found).is_err() {
                let first_block = index * BLOCKS_PER_CHUNK;
                emit(Kind::Hole(Hole { first_block, end_block: first_block + BLOCKS_PER_CHUNK }));
            }
        }
        self.hashes.splice(start..end, self.found.drain(..));
    }
}
