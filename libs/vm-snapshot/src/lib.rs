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
pub mod memory;
mod record;
mod shelf;
#[cfg(test)]
mod tests;

use smolder_store::ignore_not_found;

pub use self::checkpoint::Checkpoint;
pub use self::files::SnapshotDir;
pub use self::lineage::{Lineage, random_id};
pub use self::manifest::Manifest;
pub use self::record::{
    Guest, GuestMetadata, Image, Origin, PodContainer, Record, SecurityContext, StorageState,
};
pub use self::shelf::{CheckpointStore, Name};
