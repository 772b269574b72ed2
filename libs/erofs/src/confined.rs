//! Runs this crate's conversions in a parser process.
//!
//! An error of the kind `InvalidData` is a fault of the image's. Any other error is the host's.

use std::fs::File;
use std::io;
use std::ops::Range;

use smolder_confine::{Access, Fd};

use crate::limits::Limits;

/// Does what [`crate::disk_from_blobs`] does.
pub fn disk_from_blobs(blobs: &[File], output: &File, limits: Limits) -> io::Result<Vec<Range<u64>>> {
    let blobs = blobs.iter().map(Fd::of).collect::<io::Result<Vec<_>>>()?;
    smolder_confine::run(Access::Files, (blobs, Fd::of(output)?, limits), |(blobs, output, limits)| {
        Ok(crate::disk_from_blobs(&convert(blobs), &output, limits)?)
    })
}

/// Does what [`crate::check_chain`] does.
pub fn check_chain(blobs: Vec<File>, limits: Limits) -> io::Result<()> {
    smolder_confine::run(Access::Files, (convert::<_, Fd>(blobs), limits), |(blobs, limits)| {
        Ok(crate::check_chain(&convert(blobs), limits)?)
    })
}

/// Does what [`crate::compress_blob`] does.
pub fn compress_blob(blob: &File, output: &File, limits: Limits) -> io::Result<()> {
    smolder_confine::run(Access::Files, (Fd::of(blob)?, Fd::of(output)?, limits), |(blob, output, limits)| {
        Ok(crate::compress_blob(&blob, &output, limits).map(drop)?)
    })
}

fn convert<T, U: From<T>>(files: Vec<T>) -> Vec<U> {
    files.into_iter().map(U::from).collect()
}
