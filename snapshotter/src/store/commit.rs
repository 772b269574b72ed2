//! Converts the uppers of a committed snapshot to a blob, in a parser process.

use std::fs::File;
use std::io;
use std::path::Path;

use smolder_confine::{Access, Fd};
use smolder_erofs::{Limits, Summary};
use smolder_journal::SavedUpper;
use smolder_upper::{DirSource, Pieces, Source};

/// Writes the layer that has the directory `host_upper` over the guest's `saved` upper to the empty file `output`.
pub fn layer_from_uppers(
    host_upper: &Path,
    saved: Option<SavedUpper>,
    output: &File,
    limits: Limits,
) -> io::Result<Summary> {
    let arguments = (Fd::open(host_upper)?, saved, Fd::of(output)?, limits);
    smolder_confine::run(Access::ReadDirectories, arguments, |(host_upper, saved, output, limits)| {
        let mut uppers: Vec<Box<dyn Source>> = vec![Box::new(DirSource::open(&host_upper.path())?)];
        if let Some(saved) = saved {
            uppers.extend(saved.source()?);
        }
        Ok(smolder_erofs::layer_from_upper(Pieces::new(uppers), &output, limits)?)
    })
}
