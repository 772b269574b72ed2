//! A client of containerd, in one namespace.

mod containers;
mod leases;

#[allow(dead_code, clippy::all, reason = "generated")]
mod api {
    include!(concat!(env!("OUT_DIR"), "/api.rs"));
}

use smolder_config::Config;
use tonic::metadata::{Ascii, MetadataValue};
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Request, Response, Status};

use self::api::containerd::services;
pub use self::api::containerd::services::containers::v1::Container;
pub use self::api::containerd::types::Mount;

#[derive(Debug, thiserror::Error)]
#[error("containerd: {message}")]
pub struct Error {
    code: Code,
    message: String,
}

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Clone)]
pub struct Client {
    channel: Channel,
    namespace: MetadataValue<Ascii>,
    /// What it makes is safe from the collector for as long as this lease lasts.
    lease: Option<MetadataValue<Ascii>>,
}

fn invalid(cause: impl ToString) -> Error {
    Error { code: Code::InvalidArgument, message: cause.to_string() }
}

fn answer<T>(outcome: std::result::Result<Response<T>, Status>) -> Result<T> {
    outcome
        .map(Response::into_inner)
        .map_err(|status| Error { code: status.code(), message: status.message().into() })
}

/// `None` for a failure with this code.
fn unless<T>(code: Code, outcome: Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(error) if error.code == code => Ok(None),
        outcome => outcome.map(Some),
    }
}

impl Client {
    /// It connects at its first call.
    pub fn new(config: &Config, namespace: &str) -> Result<Self> {
        let endpoint = Endpoint::from_shared(format!("unix://{}", config.containerd_address.display()));
        let channel = endpoint.map_err(invalid)?.timeout(config.timeouts.snapshot.0).connect_lazy();
        Ok(Self { channel, namespace: namespace.parse().map_err(invalid)?, lease: None })
    }

    fn ask<T>(&self, message: T) -> Request<T> {
        let mut request = Request::new(message);
        request.metadata_mut().insert("containerd-namespace", self.namespace.clone());
        if let Some(lease) = &self.lease {
            request.metadata_mut().insert("containerd-lease", lease.clone());
        }
        request
    }
}
