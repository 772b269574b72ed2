//! VM snapshots on disk. Every function here blocks.
//!
//! A template, a sandbox and a checkpoint each keep a snapshot, as a [`SnapshotDir`] of their own.
//! Snapshots share data by hard links and reflinks and never refer to each other, so any can be removed.
//!
//! | Module or type | Job |
//! |---|---|
//! | [`files`] | The files of one snapshot, and the order in which they become durable |
//! | [`memory`] | The guest's memory file, its checksums and its free pages |
//! | [`Checkpoint`], [`CheckpointStore`] | Snapshots that are kept under a name, and their locks |
//! | [`archive`] | A checkpoint as one file, for another host |
//! | [`PodState`], [`StateDir`] | What a pod with `smolder.resume` leaves for the next pod |
//! | [`pod_files`] | What the node keeps of such a pod's files, in case the pod crashes |
//! | [`offload`], [`transfer`] | Moving a sleeper's memory to the bucket; the jobs that a shim gives to `smolder` |
//!
//! Functions return [`std::io::Error`]. One that is no system call's holds a [`Damage`], an
//! [`Incompatibility`] or a [`CheckpointError`].
#![deny(missing_docs)]

pub mod archive;
mod checkpoint;
mod cpu;
mod error;
pub mod files;
mod lineage;
mod manifest;
pub mod memory;
pub mod modules;
mod moved_dirs;
mod name;
pub mod offload;
pub mod pod_files;
mod pod_state;
mod record;
mod state_dir;
mod state_record;
mod store;
#[cfg(test)]
mod tests;
pub mod transfer;

pub use self::checkpoint::Checkpoint;
pub use self::error::{CheckpointError, Damage, Incompatibility};
pub use self::files::SnapshotDir;
pub use self::lineage::{Lineage, random_id};
pub use self::manifest::{MIN_SPILL_BYTES, Manifest};
pub use self::name::Name;
pub use self::pod_state::{CommandDigests, CrashedContainer, HeldContainer, InitContainer, PodState};
pub use self::record::{
    Guest, GuestMetadata, Image, Origin, PodContainer, Record, SecurityContext, StorageState,
};
pub use self::state_dir::{LocalClaim, StateDir};
pub use self::state_record::StateRecord;
pub use self::store::CheckpointStore;
