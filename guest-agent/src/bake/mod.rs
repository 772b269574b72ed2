//! Cleans a frozen guest for a baked checkpoint, from which other sandboxes will start.

mod files;
mod memory;

pub use self::files::clean_files;
pub use self::memory::overwrite_freed_memory;
