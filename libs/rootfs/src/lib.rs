//! Runs a root filesystem that does not come from Smolder's snapshotter: that of containerd's overlayfs, erofs or native
//! snapshotter, Docker's mount, or a plain directory.
//!
//! A guest needs its image as an EROFS disk, so the layers are converted on first use, and cached. Each container gets a
//! directory like that of one of Smolder's own containerd snapshots, and the guest's upper is saved there as usual. Other
//! programs know only the container's own root filesystem, so the saved changes are also *written back* to that.
//!
//! Nothing tells Smolder when a container or an image is removed. Each cached item therefore records the directory that
//! it came from, and [`collect`] removes the items whose directories are gone. Every function here blocks.
#![deny(missing_docs)]

mod barrier;
mod collection;
mod container;
mod delta;
mod error;
mod host_root;
mod host_writes;
mod images;
mod layer;
mod origin;
mod readers;
mod stamps;
#[cfg(test)]
mod tests;
mod write_back;
mod xattrs;

pub use self::collection::{collect, collect_on_every_removal, write_back_stopped};
pub use self::container::{ConvertedRoot, Owner, Record};
pub use self::error::Error;
pub use self::host_root::{HostRoot, Mount};
pub use self::host_writes::{HostWrites, USAGE_FILE};
pub use self::images::Images;
pub use self::readers::ReaderWatch;
