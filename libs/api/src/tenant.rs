//! The holder of a key, for one request.

use std::sync::Arc;

use axum::extract::FromRequestParts;
use axum::http::header::HOST;
use axum::http::request::Parts;
use axum::http::uri::Authority;
use smolder_node::{Code, checkpoints};

use crate::error::{Error, Result};
use crate::keys::Key;
use crate::query::header;
use crate::record::Record;
use crate::sandboxes::Sandboxes;
use crate::server::Server;
use crate::tokens::{Scope, token};

pub const KEY_HEADER: &str = "x-api-key";

#[derive(Clone)]
pub struct Tenant {
    pub key: Key,
    pub sandboxes: Sandboxes,
    /// The port by which the client has reached the server, if its URL names one.
    client_port: Option<u16>,
}

impl FromRequestParts<Arc<Server>> for Tenant {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, server: &Arc<Server>) -> Result<Self> {
        let key =
            server.keys.find(header(&parts.headers, KEY_HEADER).unwrap_or_default())?.ok_or_else(|| {
                Error::new(
                    Code::Unauthenticated,
                    "the API key is missing or wrong; `smolder key create` makes one",
                )
            })?;
        let host = header(&parts.headers, HOST.as_str()).and_then(|host| host.parse::<Authority>().ok());
        let sandboxes = Sandboxes::new(server, &key.grant.namespace)?;
        Ok(Self { key, sandboxes, client_port: host.and_then(|host| host.port_u16()) })
    }
}

impl Tenant {
    /// Runs `work` as [`Sandboxes::detach`] does.
    pub async fn detach<T: Send + 'static>(
        self,
        work: impl AsyncFnOnce(Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.sandboxes.clone().detach(async move |_| work(self).await).await
    }

    /// Returns the domain beneath which the sandbox's ports have their host names. Without a configured domain, the names
    /// are beneath `localhost`, which needs no DNS. They then include the traffic token, so that a browser can use them.
    pub fn domain(&self, record: &Record) -> String {
        if let Some(domain) = &self.sandboxes.server().config().serve.domain {
            return domain.clone();
        }
        let port = self.client_port.map(|port| format!(":{port}")).unwrap_or_default();
        format!("{}.localhost{port}", token(Scope::Traffic, &self.key, record))
    }

    /// Refuses a checkpoint beyond the key's limit. The caller holds the result until the checkpoint is made, so that
    /// concurrent requests count each other.
    pub fn reserve_checkpoint(&self) -> Result<Arc<()>> {
        let reservation = self.sandboxes.quota().pending_checkpoints.clone();
        let pending_count = Arc::strong_count(&reservation) - 1;
        let limit = self.key.grant.max_checkpoints;
        if checkpoints::origins(&self.sandboxes.namespace()?)?.len() + pending_count > limit {
            let message = format!("this key's limit of {limit} checkpoints has been reached; delete some");
            return Err(Error::new(Code::ResourceExhausted, message));
        }
        Ok(reservation)
    }
}
