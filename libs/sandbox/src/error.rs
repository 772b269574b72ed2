//! The errors of a sandbox, and the codes by which an adapter reports them.

use std::fmt::Display;
use std::io;
use std::time::Duration;

use smolder_firecracker::ApiError;
use smolder_store::reserve::is_disk_full;

use crate::text::printable;

/// Why a request to a sandbox failed.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The request, the spec or the configuration is wrong.
    #[error("{0}")]
    Invalid(String),
    /// The request asks for something that Smolder cannot do.
    #[error("Smolder does not support {0}")]
    Unsupported(String),
    /// The request names something that does not exist.
    #[error("{0}")]
    NotFound(String),
    /// The request would create something that exists.
    #[error("{0} already exists")]
    Exists(String),
    /// The request is not allowed in the present state.
    #[error("{0}")]
    WrongState(&'static str),
    /// The request would go past one of Smolder's limits.
    #[error("{0}")]
    Limit(&'static str),
    /// A system call failed on the host. The text says what was being done, in words that follow "cannot".
    #[error("cannot {0}: {1}")]
    Host(String, io::Error),
    /// The store of checkpoints, volumes or drives failed. Its error is a complete message.
    #[error("{0}")]
    Store(io::Error),
    /// Firecracker failed.
    #[error("Firecracker: {0}")]
    Vmm(String),
    /// The guest refused a request, or could not be reached.
    #[error("{0}")]
    Guest(String),
    /// A change of state failed. The text gives the cause, and says what has become of the task.
    #[error("{0}")]
    Transition(String),
    /// A change of state failed because the host's disk is full. The text is like that of [`Self::Transition`].
    #[error("{0}")]
    DiskFull(String),
    /// The named step did not finish within this time.
    #[error("{0} took more than {1:?} (see [timeouts] in the configuration)")]
    Timeout(&'static str, Duration),
}

/// The result of an operation on a sandbox.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The class of an [`Error`]. The names are those of the gRPC and ttrpc status codes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Code {
    /// The request is wrong in any state.
    InvalidArgument,
    /// The request asks for something that is not supported.
    Unimplemented,
    /// Something that the request names does not exist.
    NotFound,
    /// Something that the request would create exists.
    AlreadyExists,
    /// The request is not allowed in the present state.
    FailedPrecondition,
    /// A limit has been reached, or a disk is full.
    ResourceExhausted,
    /// The request was valid, and failed.
    Unknown,
}

impl Error {
    /// Returns the error for a process that has exited. Its text is runc's, which clients match on.
    pub fn finished() -> Self {
        Self::NotFound("process already finished".into())
    }

    /// Returns an [`Error::Invalid`] with the text of `cause`.
    pub fn invalid(cause: impl Display) -> Self {
        Self::Invalid(cause.to_string())
    }

    /// Returns whether the host's disk was full. An error that a guest has reported never counts.
    pub(crate) fn is_disk_full(&self) -> bool {
        match self {
            Self::Host(_, error) | Self::Store(error) => is_disk_full(error),
            // Firecracker's API reports an error only as text.
            Self::Vmm(text) => [libc::ENOSPC, libc::EDQUOT]
                .into_iter()
                .any(|code| text.contains(&io::Error::from_raw_os_error(code).to_string())),
            other => matches!(other, Self::DiskFull(_)),
        }
    }

    /// Returns the class of this error.
    pub fn code(&self) -> Code {
        match self {
            Self::Invalid(_) => Code::InvalidArgument,
            Self::Unsupported(_) => Code::Unimplemented,
            Self::NotFound(_) => Code::NotFound,
            Self::Exists(_) => Code::AlreadyExists,
            Self::WrongState(_) => Code::FailedPrecondition,
            Self::Limit(_) => Code::ResourceExhausted,
            Self::Store(error) => match error.kind() {
                io::ErrorKind::InvalidInput => Code::InvalidArgument,
                io::ErrorKind::NotFound => Code::NotFound,
                io::ErrorKind::AlreadyExists => Code::AlreadyExists,
                io::ErrorKind::ResourceBusy => Code::FailedPrecondition,
                io::ErrorKind::QuotaExceeded | io::ErrorKind::StorageFull => Code::ResourceExhausted,
                _ => Code::Unknown,
            },
            Self::Host(..)
            | Self::Vmm(_)
            | Self::Guest(_)
            | Self::Transition(_)
            | Self::DiskFull(_)
            | Self::Timeout(..) => Code::Unknown,
        }
    }
}

impl From<ApiError> for Error {
    fn from(error: ApiError) -> Self {
        match error {
            ApiError::Timeout(limit) => Self::Timeout("Firecracker's answer", limit),
            error => Self::Vmm(printable(&error.to_string())),
        }
    }
}

/// The failure of an operation on a running VM. The variant says whether the VM can go on.
#[derive(Debug)]
pub(crate) enum VmError {
    /// The VM runs on as before.
    Recoverable(Error),
    /// The VM cannot go on, so the task must be ended.
    Fatal(Error),
}

impl From<Error> for VmError {
    fn from(error: Error) -> Self {
        Self::Recoverable(error)
    }
}

/// Turns an I/O error into an [`Error::Host`].
pub trait Context<T> {
    /// Says what was being done, in words that follow "cannot".
    fn context(self, action: impl Display) -> Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn context(self, action: impl Display) -> Result<T> {
        self.map_err(|error| Error::Host(action.to_string(), error.into()))
    }
}
