//! The error of indexing and comparing trees.

use std::io;
use std::path::PathBuf;

/// Why a tree could not be indexed or compared.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A selected path, given relative to the tree's root, exists in neither state.
    #[error("there is no {0:?}")]
    Missing(PathBuf),
    /// The changes exceed the bounds on memory or on spooled data.
    #[error("the changes are too many or too large to hold at once; name the paths that matter")]
    TooLarge,
    /// The pieces are not those of a depth-first walk of a directory tree.
    #[error("the guest sent its files out of order")]
    OutOfOrder,
    /// The base or the spool file could not be read or written.
    #[error(transparent)]
    Io(#[from] io::Error),
}
