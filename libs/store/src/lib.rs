//! What Smolder keeps on the host's disk, and the steps that keep it whole through a crash.
//!
//! This crate has the [`layout`] of the store, the one atomic write ([`AtomicFile`]), the digests of
//! layers and images ([`integrity`]), and the storage that outlives a task: [`Volumes`], [`Drives`] and a
//! container's [`StorageConfig`]. It also has the [`backing`] file, which holds the store on a filesystem
//! without reflinks. Every function here blocks.
#![deny(missing_docs)]

mod atomic;
pub mod backing;
mod collection;
pub mod disk;
mod drive_disk;
mod drives;
mod error;
mod files;
pub mod integrity;
pub mod kernel;
pub mod layout;
mod loop_device;
pub mod mount;
pub mod mount_table;
pub mod reserve;
mod save_request;
mod seal;
mod storage_config;
pub mod time;
mod volumes;

pub use self::atomic::{AtomicFile, write_atomically};
pub use self::collection::Listed;
pub use self::drives::{Drive, Drives};
pub use self::error::{StorageKind, StoreError};
pub use self::files::{create_locked, ignore_not_found, lock_dir, lock_dir_shared, sync_dirs};
pub use self::save_request::request_save;
pub use self::seal::Seal;
pub use self::storage_config::{Access, Gate, Staged, StorageConfig};
pub use self::volumes::{MIN_VOLUME_SIZE, Volume, Volumes};
