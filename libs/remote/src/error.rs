//! The errors of a repository. They travel inside `io::Error`, whose kind says what sort of failure each is.

use std::io::{self, ErrorKind};

/// Why an operation on a repository failed.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// `[remote]`, the key or the AWS settings cannot be used.
    #[error("{0}")]
    Settings(String),
    /// The repository has no such checkpoint.
    #[error("the bucket has no checkpoint {0:?} in this namespace; see `smolder log --remote`")]
    NotFound(String),
    /// Another checkpoint has the name.
    #[error(
        "the bucket has another checkpoint named {0:?}, or another host's copy of this one; remove it with `smolder forget --remote`"
    )]
    AlreadyExists(String),
    /// An object is missing, or is not what its key says.
    #[error("the bucket's object {key} {problem}")]
    Damaged {
        /// The object's key.
        key: String,
        /// What is wrong with it.
        problem: &'static str,
    },
    /// The checkpoint is larger than an import may be.
    #[error("the checkpoint is larger than limits.import_size")]
    TooLarge,
    /// This host has stalled for so long that another has removed its lock.
    #[error("the lock in the bucket has expired; try again")]
    LockLost,
    /// A collection has died or stalled, and its last deletion could still take effect.
    #[error(
        "a prune that was killed or cut off has left its lock, which expires within {minutes} min; try again then"
    )]
    StaleCollection {
        /// The minutes until the lock expires.
        minutes: u64,
    },
    /// A checkpoint has been forgotten lately, and this host cannot tell which chunks to spare for it.
    #[error(
        "the manifest of the forgotten checkpoint {name:?} is damaged or was encrypted with another key, so no chunk can be deleted for another {minutes} min"
    )]
    UnreadableForgotten {
        /// The checkpoint's name.
        name: String,
        /// The minutes until its chunks may be deleted.
        minutes: u64,
    },
    /// A deletion has been sent, and the server has not said what became of it.
    #[error("the bucket has not answered a deletion")]
    Unanswered,
    /// The user has stopped a collection.
    #[error("it was interrupted")]
    Interrupted,
    /// An object is encrypted with another key than this host's, or only one of the two has a key.
    #[error("the bucket's object {key} {problem}")]
    OtherKey {
        /// The object's key.
        key: String,
        /// How it differs.
        problem: &'static str,
    },
    /// A request to the store failed.
    #[error("{}", with_root_cause(.0))]
    Store(object_store::Error),
}

/// The client's message repeats most of its causes, but not the last one, such as a refused connection.
fn with_root_cause(error: &object_store::Error) -> String {
    let message = error.to_string();
    let causes = std::iter::successors(std::error::Error::source(error), |cause| cause.source());
    match causes.last().map(ToString::to_string).filter(|cause| !message.contains(cause)) {
        Some(cause) => format!("{message}: {cause}"),
        None => message,
    }
}

impl From<object_store::Error> for Error {
    fn from(error: object_store::Error) -> Self {
        Self::Store(error)
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        use object_store::Error::{PermissionDenied, Unauthenticated};
        let kind = match &error {
            Error::Settings(_) => ErrorKind::InvalidInput,
            Error::NotFound(_) => ErrorKind::NotFound,
            Error::AlreadyExists(_) => ErrorKind::AlreadyExists,
            Error::Damaged { .. } | Error::OtherKey { .. } => ErrorKind::InvalidData,
            Error::TooLarge => ErrorKind::QuotaExceeded,
            Error::LockLost | Error::Unanswered => ErrorKind::TimedOut,
            Error::Interrupted => ErrorKind::Interrupted,
            Error::StaleCollection { .. } | Error::UnreadableForgotten { .. } => ErrorKind::ResourceBusy,
            Error::Store(PermissionDenied { .. } | Unauthenticated { .. }) => ErrorKind::PermissionDenied,
            Error::Store(_) => ErrorKind::Other,
        };
        Self::new(kind, error)
    }
}

/// Returns `None` if the object of a request does not exist.
pub fn found<T>(outcome: object_store::Result<T>) -> Result<Option<T>, Error> {
    match outcome {
        Err(object_store::Error::NotFound { .. }) => Ok(None),
        outcome => Ok(Some(outcome?)),
    }
}
