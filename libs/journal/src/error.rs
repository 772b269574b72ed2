//! The errors of a journal.

use std::io;

/// Why a journal could not be read or written.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A system call failed.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// The file is not what Smolder wrote.
    #[error("the journal of the container's files is damaged: {0}")]
    Damaged(&'static str),
    /// The guest has sent a change that no tree can have.
    #[error("the guest sent a change that is not valid")]
    InvalidChange,
    /// The changes would take more space than the journal may have.
    #[error("the guest sent more than its upper can hold")]
    Overfull,
    /// A blob could not be read, or a view could not be written.
    #[error(transparent)]
    Erofs(#[from] smolder_erofs::Error),
}

pub(crate) const NO_ROOT: Error = Error::Damaged("it lacks the container's root");

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        match error {
            Error::Io(error) => error,
            Error::Erofs(error) => error.into(),
            error => Self::other(error),
        }
    }
}
