//! Saves and restores what the client's kernel holds of a server: its nodes, handles and locks.
//!
//! The saved state knows an inode by its path and its type, because none of an inode's numbers outlasts a
//! reboot. A node that is not found again is left out of the restored state. That makes the node stale for
//! good, since its ID is never given out again.

mod contents;
mod databases;
mod deleted;
mod format;
mod postponed;
mod restore;
mod save;

pub use self::deleted::{CopyDir, WhenFull};
pub use self::postponed::Postponed;
pub use self::restore::{restore, restore_share, restored_locks};
pub use self::save::save;
