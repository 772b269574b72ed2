//! Image layers as EROFS.
//!
//! A *blob* is one layer, made from a tar stream or an overlay's upper directory. It depends on
//! nothing beneath it, so equal layers are equal files: whatever a layer takes from lower ones
//! (omitted parent directories, hard links) is only marked. A *disk* is a chain of blobs merged
//! into the tree that a container sees. Both have the same layout:
//!
//! ```text
//! | superblock | file data, each file block-aligned | inodes | large directories |
//! ```
//!
//! Data comes first so that it can be written as it streams by. Only metadata is held in memory.

mod acl;
mod budget;
mod data;
mod error;
mod format;
mod layer;
mod merge;
mod reader;
mod replay;
mod tar;
mod tree;
mod upper;
mod writer;

pub use budget::Limits;
pub use data::Watcher;
pub use error::{EntryError, Error};
pub use layer::{blob_from_tar, blob_from_tar_observed};
pub use merge::{check_chain, disk_from_blobs};
pub use replay::Replay;
pub use upper::blob_from_upper;

/// What went into a blob.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Summary {
    pub inodes: u64,
    /// Whether it has hard links into lower layers, which [`check_chain`] can verify.
    pub links_down: bool,
}
