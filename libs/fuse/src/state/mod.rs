//! What a client's kernel holds of a server (nodes, handles and locks), in a file.
//!
//! An inode is known there by its path and type, since no number of it outlasts a reboot. One that
//! is not found again is left out, which makes it stale: its ID is never given out again.

mod format;
mod restore;
mod save;

pub use self::restore::restore;
pub use self::save::save;
