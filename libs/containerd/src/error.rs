//! The error of a call to containerd.

use tonic::{Code, Status};

/// A failed call to containerd.
#[derive(Debug, thiserror::Error)]
#[error("containerd: {message}")]
pub struct Error {
    code: Code,
    message: String,
}

/// The result of a call to containerd.
pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    /// Returns the gRPC code of the failure.
    pub fn code(&self) -> Code {
        self.code
    }

    pub(crate) fn invalid_argument(cause: impl ToString) -> Self {
        Self { code: Code::InvalidArgument, message: cause.to_string() }
    }
}

impl From<Status> for Error {
    fn from(status: Status) -> Self {
        Self { code: status.code(), message: status.message().into() }
    }
}
