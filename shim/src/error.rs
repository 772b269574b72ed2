use std::fmt::Display;
use std::io;
use std::time::Duration;

use containerd_shim::protos::ttrpc::Code;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Invalid(String),
    #[error("Smolder does not support {0}")]
    Unsupported(String),
    #[error("{0}")]
    NotFound(String),
    #[error("{0} already exists")]
    Exists(String),
    #[error("{0}")]
    WrongState(&'static str),
    #[error("{0}")]
    Limit(&'static str),
    #[error("cannot {0}: {1}")]
    Host(String, io::Error),
    /// The stores of checkpoints, volumes and drives have their own words.
    #[error("{0}")]
    Store(io::Error),
    #[error("Firecracker: {0}")]
    Vmm(String),
    #[error("{0}")]
    Guest(String),
    #[error("{0} took more than {1:?} (see [timeouts] in the configuration)")]
    Timeout(&'static str, Duration),
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    /// In runc's words, which clients match on.
    pub fn finished() -> Self {
        Self::NotFound("process already finished".into())
    }

    /// For both of the shim's services. gRPC and ttrpc number their codes alike.
    pub fn code(&self) -> Code {
        match self {
            Self::Invalid(_) => Code::INVALID_ARGUMENT,
            Self::Unsupported(_) => Code::UNIMPLEMENTED,
            Self::NotFound(_) => Code::NOT_FOUND,
            Self::Exists(_) => Code::ALREADY_EXISTS,
            Self::WrongState(_) => Code::FAILED_PRECONDITION,
            Self::Limit(_) => Code::RESOURCE_EXHAUSTED,
            Self::Store(error) => match error.kind() {
                io::ErrorKind::InvalidInput => Code::INVALID_ARGUMENT,
                io::ErrorKind::NotFound => Code::NOT_FOUND,
                io::ErrorKind::AlreadyExists => Code::ALREADY_EXISTS,
                io::ErrorKind::ResourceBusy => Code::FAILED_PRECONDITION,
                io::ErrorKind::QuotaExceeded | io::ErrorKind::StorageFull => Code::RESOURCE_EXHAUSTED,
                _ => Code::UNKNOWN,
            },
            Self::Host(..) | Self::Vmm(_) | Self::Guest(_) | Self::Timeout(..) => Code::UNKNOWN,
        }
    }

    pub fn invalid(cause: impl Display) -> Self {
        Self::Invalid(cause.to_string())
    }
}

pub trait Context<T> {
    /// Says what was being done, in words that follow "cannot".
    fn context(self, what: impl Display) -> Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn context(self, what: impl Display) -> Result<T> {
        self.map_err(|error| Error::Host(what.to_string(), error.into()))
    }
}

pub async fn with_timeout<T>(
    limit: Duration,
    what: &'static str,
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    tokio::time::timeout(limit, work).await.unwrap_or(Err(Error::Timeout(what, limit)))
}

/// Runs slow file work off the one thread that answers containerd.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    tokio::task::spawn_blocking(work).await.expect("a panic aborts the shim")
}

/// Text from a guest, made short and safe to show on a terminal.
pub fn printable(text: &str) -> String {
    let mut shown = String::new();
    for character in text.chars().take(2000) {
        if character.is_control() {
            shown.extend(character.escape_default());
        } else {
            shown.push(character);
        }
    }
    shown
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_guest_cannot_send_escape_sequences_through_an_error() {
        assert_eq!(super::printable("é\x1b[2J\n\u{9b}"), "é\\u{1b}[2J\\n\\u{9b}");
    }
}
