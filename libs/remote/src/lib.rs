//! Checkpoints in object storage: the format `smolder-remote-1`.
//!
//! Each tenant has a *repository* in the bucket, and no two share anything:
//!
//! | Key beneath `PREFIX/TENANT` | Holds |
//! |---|---|
//! | `chunks/ID` | 64 KiB of a checkpoint, compressed. The ID is a digest of those bytes |
//! | `checkpoints/NAME` | A checkpoint's manifest, which names its chunks. It is written last, and never replaced |
//! | `locks/KIND-...` | An empty object for each push and each garbage collection that is under way |
//!
//! A checkpoint has the contents of an [export](smolder_vm_snapshot::archive). Nothing in the bucket is trusted: a pull
//! checks each object against its ID, and then hands the contents to the reader of exports.
#![deny(missing_docs)]

mod chunker;
mod codec;
mod collect;
mod error;
mod lock;
mod manifest;
mod pull;
mod push;
mod repository;
mod s3;
#[cfg(test)]
mod tests;

pub use self::collect::{Collected, collect};
pub use self::error::Error;
pub use self::manifest::Summary;
pub use self::pull::Pull;
pub use self::push::{Pushed, push};
pub use self::repository::Repository;
