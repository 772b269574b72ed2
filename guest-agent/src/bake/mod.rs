//! Cleans a frozen guest for a template.

mod files;
mod freed;

pub use self::files::clean;
pub use self::freed::overwrite_freed;
