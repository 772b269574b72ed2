//! The errors of this crate.

use std::io;
use std::path::PathBuf;

/// Why a root filesystem could not be converted or written to.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The root filesystem has a form that cannot be converted.
    #[error("Smolder does not support {0}")]
    Unsupported(&'static str),
    /// Another task has the root filesystem.
    #[error("another sandbox is using the root filesystem {0:?}, and two guests cannot both write to it")]
    InUse(PathBuf),
    /// The container's root directory is no longer at this path.
    #[error("{0:?} is no longer the directory that the container ran in; mount that directory there again")]
    Replaced(PathBuf),
    /// An earlier container of the same root directory has changes that could not be written back.
    #[error("the changes that {0:?} made to this root filesystem cannot be written back: {1}")]
    EarlierChanges(String, Box<Error>),
    /// A layer could not be made from this directory.
    #[error("{0:?}: {1}")]
    Layer(PathBuf, io::Error),
    /// The saved upper could not be read.
    #[error(transparent)]
    Saved(#[from] smolder_journal::Error),
    /// A system call failed.
    #[error(transparent)]
    Io(#[from] io::Error),
}

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        match error {
            Error::Io(error) => error,
            error => Self::other(error),
        }
    }
}
