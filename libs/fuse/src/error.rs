//! The failures that are not one request's. Each travels inside an [`io::Error`].
//!
//! A request that fails is answered with an errno, and is no error of the session.

use std::io::{self, ErrorKind};

/// The peer on a stream has broken its protocol.
#[derive(Debug, thiserror::Error)]
pub enum ProtocolError {
    /// A FUSE message claims this length, which is too short or too long.
    #[error("a FUSE message cannot have {0} bytes")]
    Length(usize),
    /// A FUSE request is shorter than its header.
    #[error("a FUSE request has no header")]
    NoHeader,
    /// A control message came with no file attached.
    #[error("the control message came without a file")]
    NoFile,
    /// A switch of streams was asked for, or a direct connection was offered, at the wrong time.
    #[error("the direct connection is missing, or is in use already")]
    Switch,
}

/// A server's state cannot be saved or restored.
#[derive(Debug, thiserror::Error)]
pub enum StateError {
    /// The file breaks its format in this way.
    #[error("the saved state is damaged: {0}")]
    Damaged(&'static str),
    /// The file has another version of the format.
    #[error("the saved state is damaged, or in the format of a later version of Smolder")]
    UnknownVersion,
    /// The state was saved under another label, and so describes other files.
    #[error("the saved state is for other mounts: it has {saved}, and now there are {current}")]
    OtherLabel {
        /// The label in the file.
        saved: String,
        /// The label of the server that was to restore the file.
        current: String,
    },
    /// The requests that must be answered before a save have more replies than the server may hold.
    #[error("too many replies are unread")]
    TooManyReplies,
}

impl From<ProtocolError> for io::Error {
    fn from(error: ProtocolError) -> Self {
        Self::other(error)
    }
}

impl From<StateError> for io::Error {
    fn from(error: StateError) -> Self {
        match error {
            StateError::Damaged(_) => Self::new(ErrorKind::InvalidData, error),
            _ => Self::other(error),
        }
    }
}
