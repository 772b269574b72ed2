//! Finds the data between a file's holes.

use std::fs::File;
use std::io;
use std::ops::Range;

use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;

/// Returns the parts of `within` that are not holes, in order. Iterating moves the file's offset.
pub fn extents(file: &File, within: Range<u64>) -> impl Iterator<Item = io::Result<Range<u64>>> {
    let mut remaining = within;
    std::iter::from_fn(move || next_extent(file, &mut remaining).transpose())
}

/// Finds the first extent in `remaining`, and shortens `remaining` to what follows that extent.
fn next_extent(file: &File, remaining: &mut Range<u64>) -> io::Result<Option<Range<u64>>> {
    let start = match seek(file, SeekFrom::Data(remaining.start)) {
        Ok(start) if start < remaining.end => start,
        Ok(_) | Err(Errno::NXIO) => return Ok(None),
        Err(error) => return Err(error.into()),
    };
    let end = seek(file, SeekFrom::Hole(start))?.min(remaining.end);
    remaining.start = end;
    Ok(Some(start..end))
}
