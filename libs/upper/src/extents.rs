//! Reads a file's data as extents, and skips its holes.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use smolder_proto::Extent;

const MAX_EXTENT_BYTES: u64 = 256 << 10;

/// A cursor over one file's data. The data may be a part of a larger file, such as a blob.
pub struct Extents {
    /// Where the data begins in the file that holds it.
    base: u64,
    /// Where the data ends in the file that holds it.
    end: u64,
    /// The unread part of the current run of data. The run is remembered because finding its end takes time
    /// in proportion to its length.
    run: Range<u64>,
}

impl Extents {
    /// Creates a cursor over `size` bytes that begin at `base` in the file that holds them.
    pub fn new(base: u64, size: u64) -> Self {
        Self { base, end: base + size, run: base..base }
    }

    /// Reads the next extent from `source`, the file that holds the data. The extent's offset counts from
    /// `base`.
    pub fn next(&mut self, source: &File) -> io::Result<Option<Extent>> {
        if self.run.is_empty() {
            let run = smolder_sparse::extents(source, self.run.end..self.end).next().transpose()?;
            self.run = run.unwrap_or(self.end..self.end);
        }
        let Range { start, end } = self.run;
        let length = usize::try_from((end - start).min(MAX_EXTENT_BYTES)).expect("an extent is small");
        let mut bytes = vec![0; length];
        let read = source.read_at(&mut bytes, start)?;
        bytes.truncate(read);
        self.run.start += read as u64;
        Ok((read > 0).then_some(Extent { offset: start - self.base, bytes }))
    }
}
