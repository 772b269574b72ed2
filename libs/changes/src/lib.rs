//! Finds what a container has changed in a tree, and undoes that or applies it to the host. Everything here blocks.
//!
//! A tree is an upper over a [`Base`]. The base is a directory on the host: an image's mount, or a staged
//! directory. The upper is a [`TreeIndex`] of what a guest has reported, none of which is trusted. Two states of a
//! tree are compared only where an upper has something, so the cost follows the changes and not the base.

#![deny(missing_docs)]

mod applied;
mod apply;
mod base;
mod baseline;
mod compare;
mod error;
mod filter;
mod fingerprint;
mod git;
mod index;
mod item;
mod renames;
mod review;
#[cfg(test)]
mod tests;
mod undo;
mod write;

use std::path::{Path, PathBuf};

pub use self::applied::record_applied;
pub use self::apply::{ApplyPlan, Refusal};
pub use self::base::Base;
pub use self::baseline::Baseline;
pub use self::compare::{Change, ChangeKind, Comparison};
pub use self::error::Error;
pub use self::filter::{Exclude, Filter};
pub use self::git::{MAX_GIT_FILE_BYTES, REVIEWED_GIT_FILES, is_git_index, is_in_dot_git};
pub use self::index::TreeIndex;
pub use self::item::Item;
pub use self::renames::{Rename, find_renames};
pub use self::review::{ChangesDigest, Review};
pub use self::undo::{bytes_needed, undo_pieces};

/// Converts paths in a container to what they select of the tree that is mounted on `mount_path`.
///
/// The results are relative to the tree's root. An empty list of paths selects the whole tree.
pub fn narrow(paths: &[PathBuf], mount_path: &Path) -> Vec<PathBuf> {
    if paths.is_empty() || paths.iter().any(|path| mount_path.starts_with(path)) {
        return vec![PathBuf::new()];
    }
    paths.iter().filter_map(|path| Some(path.strip_prefix(mount_path).ok()?.into())).collect()
}
