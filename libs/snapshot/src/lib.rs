//! VM snapshots on disk. Everything here blocks.
//!
//! A template, a sandbox and a checkpoint each keep one, as the same [`Files`] in a folder of their
//! own. They share by hard link and reflink and never refer to each other, so any can be removed.

pub mod archive;
mod checkpoint;
mod checksum;
pub mod files;
mod lineage;
mod manifest;
mod record;
mod shelf;
#[cfg(test)]
mod tests;

use std::io::{self, ErrorKind};

pub use self::checkpoint::Checkpoint;
pub use self::files::Files;
pub use self::lineage::{Lineage, token};
pub use self::manifest::Manifest;
pub use self::record::{Fittings, Grants, Guest, Heritage, Image, Member, Origin, Record};
pub use self::shelf::{Name, Shelf};

/// For a removal: what was never there is as good as removed.
pub fn absent(removed: io::Result<()>) -> io::Result<()> {
    removed.or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
}
