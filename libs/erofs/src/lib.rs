//! Stores the layers of container images as EROFS filesystems.
//!
//! A *blob* is one layer, made from a tar stream or from an overlay's upper directory. A blob depends on
//! nothing beneath it, so equal layers are equal files. Whatever a layer takes from lower layers (the
//! attributes of a parent directory that it omits, the target of a hard link) is only marked in the blob.
//!
//! A *disk* is a chain of blobs, merged into the tree that a container sees. Blobs and disks have one layout:
//!
//! ```text
//! | superblock | file data, each file block-aligned | inodes | large directories |
//! ```
//!
//! File data comes first so that it can be written as it streams by. Only metadata is held in memory.

#![deny(missing_docs)]

mod acl;
mod compress;
mod compressed_file;
pub mod confined;
mod data;
mod data_devices;
mod error;
mod file_writer;
mod format;
mod fragment;
mod from_tar;
mod from_upper;
mod limits;
mod merge;
mod reader;
mod replay;
mod sparse_file;
mod tar;
mod tree;
mod writer;

pub use self::compress::compress_blob;
pub use self::data::WriteObserver;
pub use self::data_devices::DataDevices;
pub use self::error::{EntryError, Error};
pub use self::from_tar::{blob_from_tar, blob_from_tar_observed};
pub use self::from_upper::{blob_from_upper, layer_from_upper, view_from_upper};
pub use self::limits::Limits;
pub use self::merge::{check_chain, disk_from_blobs};
pub use self::reader::may_fail_lookups;
pub use self::replay::Replay;
pub use self::sparse_file::Run;
pub use self::writer::Summary;
