//! The error of every operation, and its gRPC code.

use std::fmt::Display;
use std::io::{self, ErrorKind};
use std::path::PathBuf;

use tonic::Code;

use crate::text::{abbreviate, escape_path};

/// The result of an operation on the node.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why an operation failed. The message includes the cause, so no variant has a `source`.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The caller is not root.
    #[error("this needs root; run it with sudo")]
    NeedsRoot,
    /// A name matches no sandbox.
    #[error(
        "no sandbox {name:?} in namespace {namespace:?}{}; see `smolder ls -A`",
        if *has_nameless { ", where stored and unreachable ones go by ID alone" } else { "" }
    )]
    NoSuchSandbox {
        /// The name that was given.
        name: String,
        /// The containerd namespace that was searched.
        namespace: String,
        /// Whether the namespace has sandboxes whose names are not known.
        has_nameless: bool,
    },
    /// A name matches several sandboxes.
    #[error(
        "{name:?} is ambiguous: it fits {} sandboxes ({}); give a full ID",
        ids.len(),
        abbreviate(ids, 5)
    )]
    Ambiguous {
        /// The name that was given.
        name: String,
        /// The IDs of the sandboxes that it matches.
        ids: Vec<String>,
    },
    /// The sandbox is only a snapshot on disk, so there is no shim to ask.
    #[error(
        "it is stored on disk and has no task; start the container (`ctr task start` or `nerdctl start`) \
         to continue it"
    )]
    Stored,
    /// The container's changes are inside a stored snapshot, which only a task can read.
    #[error("it sleeps on disk with no task; start the container first")]
    StoredChanges,
    /// The host has changed these paths since they were staged, so nothing was applied.
    #[error(
        "nothing is applied, because the host has changed {} meanwhile; name the other paths, undo these, or \
         use --force",
        abbreviate(&.0.iter().map(|path| escape_path(path)).collect::<Vec<_>>(), 20)
    )]
    Conflicts(Vec<PathBuf>),
    /// An argument is not valid, whatever the state of the node.
    #[error("{0}")]
    InvalidArgument(String),
    /// Something other than a sandbox does not exist.
    #[error("{0}")]
    NotFound(String),
    /// The thing to be created exists.
    #[error("{0}")]
    AlreadyExists(String),
    /// The sandbox, the checkpoint or the host is not in a state that allows the operation.
    #[error("{0}")]
    FailedPrecondition(String),
    /// The operation will be possible in a moment.
    #[error("{0}; try again")]
    Unavailable(String),
    /// A shim refused a request, or did not answer it.
    #[error("{message}")]
    Shim {
        /// The shim's code, or the code of the transport's failure.
        code: Code,
        /// The reason.
        message: String,
    },
    /// nerdctl or a CNI plugin failed.
    #[error("{0}")]
    Program(String),
    /// A call to containerd failed.
    #[error(transparent)]
    Containerd(#[from] smolder_containerd::Error),
    /// A container's changes could not be indexed or compared.
    #[error(transparent)]
    Changes(#[from] smolder_changes::Error),
    /// A blob of saved changes could not be read.
    #[error(transparent)]
    Saved(#[from] smolder_journal::Error),
    /// A spec, a label or a CNI configuration is not the JSON that it should be.
    #[error(transparent)]
    Json(#[from] serde_json::Error),
    /// A system call or a store on disk failed.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// Another error, with what was being done. The code is the cause's.
    #[error("{context}: {cause}")]
    Context {
        /// What was being done.
        context: String,
        /// Why that failed.
        cause: Box<Error>,
    },
}

impl Error {
    /// Returns the kind of failure as a gRPC code.
    pub fn code(&self) -> Code {
        match self {
            Self::NeedsRoot => Code::PermissionDenied,
            Self::NoSuchSandbox { .. } | Self::NotFound(_) => Code::NotFound,
            Self::Ambiguous { .. } | Self::InvalidArgument(_) => Code::InvalidArgument,
            Self::Stored | Self::StoredChanges | Self::Conflicts(_) | Self::FailedPrecondition(_) => {
                Code::FailedPrecondition
            }
            Self::AlreadyExists(_) => Code::AlreadyExists,
            Self::Unavailable(_) => Code::Unavailable,
            Self::Shim { code, .. } => *code,
            Self::Program(_) | Self::Saved(_) | Self::Json(_) => Code::Unknown,
            Self::Containerd(error) => error.code(),
            Self::Changes(smolder_changes::Error::Missing(_)) => Code::NotFound,
            Self::Changes(smolder_changes::Error::TooLarge) => Code::ResourceExhausted,
            Self::Changes(smolder_changes::Error::OutOfOrder) => Code::DataLoss,
            Self::Changes(smolder_changes::Error::Io(error)) | Self::Io(error) => io_code(error),
            Self::Context { cause, .. } => cause.code(),
        }
    }

    pub(crate) fn precondition(message: impl Display) -> Self {
        Self::FailedPrecondition(message.to_string())
    }

    pub(crate) fn context(self, context: impl Display) -> Self {
        Self::Context { context: context.to_string(), cause: Box::new(self) }
    }
}

/// Adds what was being done to the error of a result.
pub(crate) trait Context<T> {
    fn context(self, context: impl Display) -> Result<T>;
}

impl<T, E: Into<Error>> Context<T> for Result<T, E> {
    fn context(self, context: impl Display) -> Result<T> {
        self.map_err(|error| error.into().context(context))
    }
}

/// Returns the gRPC code that fits an I/O error.
pub fn io_code(error: &io::Error) -> Code {
    match error.kind() {
        ErrorKind::NotFound => Code::NotFound,
        ErrorKind::AlreadyExists | ErrorKind::AddrInUse => Code::AlreadyExists,
        ErrorKind::PermissionDenied => Code::PermissionDenied,
        ErrorKind::InvalidInput | ErrorKind::InvalidFilename => Code::InvalidArgument,
        ErrorKind::ResourceBusy => Code::FailedPrecondition,
        ErrorKind::QuotaExceeded | ErrorKind::StorageFull => Code::ResourceExhausted,
        ErrorKind::InvalidData | ErrorKind::UnexpectedEof => Code::DataLoss,
        ErrorKind::TimedOut => Code::DeadlineExceeded,
        ErrorKind::Unsupported => Code::Unimplemented,
        _ => Code::Unknown,
    }
}

/// Returns gRPC's name for a code, in snake case.
pub fn code_name(code: Code) -> &'static str {
    match code {
        Code::Ok => "ok",
        Code::Cancelled => "cancelled",
        Code::Unknown => "unknown",
        Code::InvalidArgument => "invalid_argument",
        Code::DeadlineExceeded => "deadline_exceeded",
        Code::NotFound => "not_found",
        Code::AlreadyExists => "already_exists",
        Code::PermissionDenied => "permission_denied",
        Code::ResourceExhausted => "resource_exhausted",
        Code::FailedPrecondition => "failed_precondition",
        Code::Aborted => "aborted",
        Code::OutOfRange => "out_of_range",
        Code::Unimplemented => "unimplemented",
        Code::Internal => "internal",
        Code::Unavailable => "unavailable",
        Code::DataLoss => "data_loss",
        Code::Unauthenticated => "unauthenticated",
    }
}

/// Fails unless the effective user is root.
pub fn require_root() -> Result<()> {
    if rustix::process::geteuid().is_root() { Ok(()) } else { Err(Error::NeedsRoot) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn context_keeps_the_code_of_its_cause() {
        let error = Error::from(io::Error::new(ErrorKind::StorageFull, "full")).context("cannot write");
        assert_eq!(code_name(error.code()), "resource_exhausted");
        assert_eq!(error.to_string(), "cannot write: full");
    }

    #[test]
    fn a_conflict_names_the_first_twenty_paths() {
        let message =
            |count| Error::Conflicts((0..count).map(|n| format!("/{n}").into()).collect()).to_string();
        assert!(message(2).contains("the host has changed /0, /1 meanwhile"));
        assert!(message(23).contains("/19 and 3 more meanwhile"));
    }
}
