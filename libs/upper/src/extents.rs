//! A file's data in pieces, without its holes.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use smolder_proto::Extent;

const LARGEST: u64 = 256 << 10;

pub struct Extents {
    base: u64,
    end: u64,
    /// What is left of the run of data that is being read. Finding its end takes as long as it is.
    run: Range<u64>,
}

impl Extents {
    /// For data that begins at `base` in the file that holds it.
    pub fn new(base: u64, size: u64) -> Self {
        Self { base, end: base + size, run: base..base }
    }

    pub fn next(&mut self, holder: &File) -> io::Result<Option<Extent>> {
        if self.run.is_empty() {
            let run = smolder_sparse::extents(holder, self.run.end..self.end).next().transpose()?;
            self.run = run.unwrap_or(self.end..self.end);
        }
        let Range { start, end } = self.run;
        let mut bytes = vec![0; usize::try_from((end - start).min(LARGEST)).expect("it is small")];
        let read = holder.read_at(&mut bytes, start)?;
        bytes.truncate(read);
        self.run.start += read as u64;
        Ok((read > 0).then_some(Extent { offset: start - self.base, bytes }))
    }
}
