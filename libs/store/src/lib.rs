//! Storage that outlives a task. Everything here blocks.

mod arrangement;
mod atomic;
pub mod disk;
mod drives;
mod files;
pub mod integrity;
pub mod layout;
mod shelf;
mod volumes;

pub use self::arrangement::{Access, Gate, Staged, StorageConfig};
pub use self::atomic::{AtomicFile, write_atomically};
pub use self::drives::{Drive, Drives};
pub use self::files::{ignore_not_found, lock_dir, lock_dir_shared};
pub use self::shelf::Listed;
pub use self::volumes::{Volume, Volumes};
