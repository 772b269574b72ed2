//! Checkpoints in object storage: the format `smolder-remote-1`.
//!
//! Each tenant has a *repository* in the bucket, and no two share anything:
//!
//! | Key beneath `PREFIX/TENANT` | Holds |
//! |---|---|
//! | `chunks/ID` | 64 KiB of a checkpoint, compressed. The ID is a digest of those bytes |
//! | `checkpoints/NAME` | A checkpoint's manifest, which names its chunks. It is written last, and never replaced |
//! | `forgotten/ID-NAME` | The manifest of a checkpoint that has just been forgotten, and that other hosts may still be fetching |
//! | `locks/KIND-...` | An empty object for each push and each garbage collection that is under way |
//! | `working-sets/NAME` | Which chunks of a checkpoint's memory its clones have needed first |
//! | `claims/NAMESPACE/NAME` | Which pod owns a pod state. See [`Claims`] |
//! | `saved/NAMESPACE/NAME` | An empty object for each pod state that has no owner, by which old states are found |
//! | `states/NAMESPACE/NAME/` | A repository for one pod state |
//! | `sleepers/ID/` | A repository for the memory of one sleeping sandbox |
//! | `pods/NAMESPACE/` | A repository for the checkpoints of one Kubernetes namespace |
//!
//! A pod state and a sleeper each have a repository of their own, with a single writer. Their space is therefore freed without a
//! garbage collection, which on a busy fleet would never find a moment with no push.
//!
//! A checkpoint has the contents of an [export](smolder_vm_snapshot::archive). Nothing in the bucket is trusted: a pull
//! checks each object against its ID, and then hands the contents to the reader of exports.
#![deny(missing_docs)]

mod chunker;
mod claims;
mod codec;
mod collect;
mod credential_process;
mod deadline;
mod error;
mod forgotten;
mod lock;
mod manifest;
mod pages;
mod pull;
mod push;
mod repository;
mod s3;
#[cfg(test)]
mod tests;

pub use self::claims::{Claim, Claims, Owner, SavedState};
pub use self::collect::{Collected, collect, retain_only};
pub use self::error::Error;
pub use self::manifest::{CHUNK_BYTES, Summary};
pub use self::pages::Pages;
pub use self::pull::Pull;
pub use self::push::{Pushed, push};
pub use self::repository::Repository;
