//! What a container has changed in a tree, and the ways to undo that or to apply it to the host. Everything here blocks.
//!
//! A tree is an upper over a base. The base is a directory on the host: an image's mount, or a staged directory. The upper
//! is an [`Outline`] of what a guest has told, none of which is trusted. Two states of a tree are compared only where an
//! upper has something, so the cost follows the changes and not the base.

mod apply;
mod base;
mod compare;
mod outline;
mod survey;
#[cfg(test)]
mod tests;
mod undo;

use std::path::{Path, PathBuf};

pub use self::apply::{Applied, Plan};
pub use self::base::Base;
pub use self::compare::{Change, ChangeKind, Comparison, Item, Missing};
pub use self::outline::TreeIndex;
pub use self::survey::Baseline;
pub use self::undo::{bytes_needed, restoring};

/// What these paths of a container choose of the tree that is on `place`, from that tree's root. No paths choose all.
pub fn narrow(paths: &[PathBuf], place: &Path) -> Vec<PathBuf> {
    if paths.is_empty() || paths.iter().any(|path| place.starts_with(path)) {
        return vec![PathBuf::new()];
    }
    paths.iter().filter_map(|path| Some(path.strip_prefix(place).ok()?.into())).collect()
}
