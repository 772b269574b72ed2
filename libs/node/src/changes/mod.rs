//! Lists, undoes and applies what a container has changed.
//!
//! The guest only reports its uppers. They are compared here, and only [`apply`] writes to the host's directories.

mod apply;
mod binary_patch;
mod diff;
mod patch;
mod read;
mod review;
#[cfg(test)]
mod tests;
mod tree;
mod unapplied;
mod undo;

pub use smolder_changes::{ChangeKind, Exclude};

pub use self::apply::{AppliedPath, ApplyOptions, ApplyReport, apply};
pub use self::diff::{Detail, DiffEntry, DiffOptions, DiffSummary, diff};
pub use self::patch::LineCounts;
pub use self::review::Scope;
pub use self::tree::ChangedPath;
pub use self::unapplied::{count_unapplied, list_unapplied};
pub use self::undo::undo;
