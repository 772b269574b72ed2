//! Lists, undoes and applies what a container has changed.
//!
//! The guest only reports its uppers. They are compared here, and only [`apply`] writes to the host's directories.

mod apply;
mod diff;
mod patch;
mod read;
mod tree;
mod undo;

pub use smolder_changes::ChangeKind;

pub use self::apply::{ApplyReport, apply};
pub use self::diff::{DiffEntry, DiffOptions, diff};
pub use self::tree::ChangedPath;
pub use self::undo::undo;
