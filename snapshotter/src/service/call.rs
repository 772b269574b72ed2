//! Runs a call on the store for a gRPC service. The store's errors become status codes here and nowhere else.

use std::sync::Arc;

use tonic::{Code, Status};

use crate::store::{Error, Store};

/// The failure of a gRPC call, as the client gets it.
#[derive(Debug)]
pub struct RpcError(pub Status);

pub type RpcResult<T> = Result<T, RpcError>;

impl From<Status> for RpcError {
    fn from(status: Status) -> Self {
        Self(status)
    }
}

/// Runs `call` on a thread that may block, as every call on the store may. `method` names the call in the
/// log.
///
/// Only a failure of the snapshotter itself is logged. Answers such as "not found" and "already exists" are
/// part of containerd's ordinary work.
pub async fn call_store<T: Send + 'static>(
    store: &Arc<Store>,
    method: &'static str,
    call: impl FnOnce(&Arc<Store>) -> Result<T, Error> + Send + 'static,
) -> RpcResult<T> {
    let store = Arc::clone(store);
    let status = match tokio::task::spawn_blocking(move || call(&store)).await {
        Ok(Ok(value)) => return Ok(value),
        Ok(Err(error)) => Status::new(status_code(&error), error.to_string()),
        Err(panic) => Status::internal(panic.to_string()),
    };
    if matches!(status.code(), Code::Internal | Code::DataLoss) {
        tracing::error!(method, error = status.message(), "a call failed");
    }
    Err(status.into())
}

fn status_code(error: &Error) -> Code {
    match error {
        Error::NotFound(_) => Code::NotFound,
        Error::Exists(_) => Code::AlreadyExists,
        // containerd's garbage collection goes on to the next snapshot only after a failure with this code.
        Error::WrongState(..) | Error::MissingParent { .. } | Error::Pinned(_) => Code::FailedPrecondition,
        Error::NoRoom(_) => Code::ResourceExhausted,
        Error::UpperLost(_) => Code::DataLoss,
        Error::Invalid(_) => Code::InvalidArgument,
        Error::Layer(error) if error.kind() == std::io::ErrorKind::InvalidData => Code::InvalidArgument,
        Error::Locked | Error::BadRecord { .. } | Error::Io { .. } | Error::Layer(_) => Code::Internal,
    }
}
