//! The errors of the store.

use std::io;
use std::path::{Path, PathBuf};

/// Why a call on the store failed. A `String` that a message quotes is a snapshot's key.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("snapshot {0:?} does not exist")]
    NotFound(String),
    #[error("snapshot {0:?} already exists")]
    Exists(String),
    #[error("snapshot {0:?} {1}")]
    WrongState(String, &'static str),
    #[error("the parent {parent:?} of snapshot {key:?} has no readable record; see the snapshotter's log")]
    MissingParent { key: String, parent: String },
    #[error("snapshot {0:?} may be the parent of a damaged snapshot, so is kept; see the snapshotter's log")]
    Pinned(String),
    #[error("{0}")]
    Invalid(String),
    #[error(
        "what the container's last task wrote is lost ({0}); try again to go on with its files from before"
    )]
    UpperLost(String),
    #[error(transparent)]
    NoRoom(io::Error),
    #[error("another snapshotter is using this directory")]
    Locked,
    #[error("{path} is damaged, or from a later version of Smolder: {reason}")]
    BadRecord { path: PathBuf, reason: String },
    /// A parser process could not make a blob or a disk.
    #[error(transparent)]
    Layer(io::Error),
    #[error("cannot {action} {path}: {error}")]
    Io { action: &'static str, path: PathBuf, error: io::Error },
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Converts an I/O error to an [`Error::Io`].
pub trait Context<T> {
    /// Adds what was being done, and to which path. `action` completes the sentence "cannot ... PATH".
    fn context(self, action: &'static str, path: &Path) -> Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn context(self, action: &'static str, path: &Path) -> Result<T> {
        self.map_err(|error| Error::Io { action, path: path.into(), error: error.into() })
    }
}
