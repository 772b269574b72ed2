//! The error of a request, and its forms in REST and in Connect RPC.

use std::fmt::Display;
use std::io;

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};
use smolder_node::Code;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a request failed, or why the server cannot start.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    code: Code,
    status: StatusCode,
    message: String,
}

impl Error {
    pub(crate) fn new(code: Code, message: impl Display) -> Self {
        let status = match code {
            Code::InvalidArgument | Code::OutOfRange => StatusCode::BAD_REQUEST,
            Code::Unauthenticated => StatusCode::UNAUTHORIZED,
            Code::PermissionDenied => StatusCode::FORBIDDEN,
            Code::NotFound => StatusCode::NOT_FOUND,
            Code::AlreadyExists | Code::FailedPrecondition | Code::Aborted => StatusCode::CONFLICT,
            Code::ResourceExhausted => StatusCode::TOO_MANY_REQUESTS,
            Code::Unimplemented => StatusCode::NOT_IMPLEMENTED,
            Code::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        Self { code, status, message: message.to_string() }
    }

    pub(crate) fn invalid(message: impl Display) -> Self {
        Self::new(Code::InvalidArgument, message)
    }

    pub(crate) fn unsupported(feature: impl Display) -> Self {
        Self::new(Code::Unimplemented, format_args!("Smolder does not serve {feature}"))
    }

    /// Returns the error for a sandbox or a port that cannot be reached. E2B's SDKs take 502 to mean "not running".
    pub(crate) fn unreachable(message: impl Display) -> Self {
        Self::new(Code::Unavailable, message).with_status(StatusCode::BAD_GATEWAY)
    }

    /// Returns the error for a command, a file or a port of a sandbox that does not exist. E2B's SDKs look for the
    /// words "was not found".
    pub(crate) fn sandbox_is_gone() -> Self {
        Self::unreachable(
            "The sandbox was not found. Either the ID is wrong, or the sandbox was killed or reached its end of life",
        )
    }

    pub(crate) fn with_status(self, status: StatusCode) -> Self {
        Self { status, ..self }
    }

    /// Returns the kind of failure as a gRPC code.
    pub fn code(&self) -> Code {
        self.code
    }

    pub(crate) fn status(&self) -> StatusCode {
        self.status
    }

    pub(crate) fn to_rest(&self) -> Value {
        json!({"code": self.status.as_u16(), "message": self.message})
    }

    pub(crate) fn to_connect(&self) -> Value {
        json!({"code": smolder_node::code_name(self.code), "message": self.message})
    }
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        if self.status == StatusCode::INTERNAL_SERVER_ERROR {
            tracing::error!(error = ?self.message, "a request has failed");
        }
        (self.status, Json(self.to_rest())).into_response()
    }
}

impl From<smolder_node::Error> for Error {
    fn from(error: smolder_node::Error) -> Self {
        Self::new(error.code(), error)
    }
}

impl From<smolder_containerd::Error> for Error {
    fn from(error: smolder_containerd::Error) -> Self {
        Self::new(error.code(), error)
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        error.downcast().unwrap_or_else(|error| Self::new(Code::Internal, error))
    }
}
