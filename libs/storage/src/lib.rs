//! Storage that outlives a task. Everything here blocks.

mod arrangement;
pub mod disk;
mod drives;
mod files;
mod shelf;
mod volumes;

pub use self::arrangement::{Access, Arrangement, Gate, Staged};
pub use self::drives::{Drive, Drives};
pub use self::files::lock_folder;
pub use self::shelf::Listed;
pub use self::volumes::{Volume, Volumes};
