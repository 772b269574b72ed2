//! Tells the three kinds of request apart. One that names no sandbox is for the REST routes. One that names a sandbox is
//! for envd if it also names envd's port, and is otherwise for the proxy.

use std::num::NonZeroU16;
use std::sync::Arc;

use axum::body::Body;
use axum::extract::Request;
use axum::http::header::{CONNECTION, HOST};
use axum::http::{HeaderMap, HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use hyper::body::Incoming;
use tower::ServiceExt;

use crate::error::{Error, Result};
use crate::query::header;
use crate::server::Server;
use crate::{envd, proxy, rest, sandboxes};

pub const ID_HEADER: &str = "e2b-sandbox-id";
pub const PORT_HEADER: &str = "e2b-sandbox-port";
const ENVD_PORT: NonZeroU16 = NonZeroU16::new(49983).unwrap();

#[derive(Clone)]
pub struct Router {
    server: Arc<Server>,
    rest: axum::Router,
}

/// The sandbox and the port that a request names.
#[derive(Debug, PartialEq)]
pub struct Target {
    pub id: String,
    pub port: NonZeroU16,
    /// The label after the first in the host name, which may be the traffic token.
    pub next_label: Option<String>,
}

impl Router {
    pub fn new(server: Arc<Server>) -> Self {
        Self { rest: rest::routes().with_state(server.clone()), server }
    }

    pub async fn respond(self, request: Request<Incoming>) -> Response {
        let request = request.map(Body::new);
        let response = match Target::of(request.headers()) {
            Ok(Some(target)) if target.port == ENVD_PORT => {
                envd::respond(&self.server, Some(&target.id), request).await
            }
            Ok(Some(target)) => {
                return proxy::respond(&self.server, target, request).await.unwrap_or_else(refuse);
            }
            // With E2B_SANDBOX_URL, a signed URL names no sandbox.
            Ok(None) if request.uri().path() == envd::FILES_PATH => {
                envd::respond(&self.server, None, request).await
            }
            Ok(None) => self.rest.oneshot(request).await.into_response(),
            Err(error) => return refuse(error),
        };
        if response.status() == StatusCode::UNAUTHORIZED { closing(response) } else { response }
    }
}

fn refuse(error: Error) -> Response {
    closing(error.into_response())
}

/// Ends the connection after this response, so that a client without a key cannot keep it open.
fn closing(mut response: Response) -> Response {
    response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    response
}

impl Target {
    /// Reads a host name of the form `PORT-ID.DOMAIN`, or else E2B's two headers.
    fn of(headers: &HeaderMap) -> Result<Option<Self>> {
        let host = header(headers, HOST.as_str()).unwrap_or_default().to_ascii_lowercase();
        let mut labels = host.split('.');
        let in_host =
            labels.next().and_then(|label| label.split_once('-')).filter(|(_, id)| sandboxes::is_id(id));
        let in_headers = header(headers, ID_HEADER).map(|id| (header(headers, PORT_HEADER), id));
        let Some((port, id)) = in_host.map(|(port, id)| (Some(port), id)).or(in_headers) else {
            return Ok(None);
        };
        let parse =
            |port: &str| port.parse().map_err(|_| Error::invalid(format_args!("{port:?} is not a port")));
        let port = port.map_or(Ok(ENVD_PORT), parse)?;
        Ok(Some(Self { id: id.into(), port, next_label: in_host.and(labels.next()).map(Into::into) }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_host_name_comes_before_the_headers() {
        let id = "a".repeat(32);
        let target = |pairs: &[(&'static str, &str)]| {
            let headers =
                pairs.iter().map(|&(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect();
            Target::of(&headers).map(|target| target.map(|target| (target.id, target.port.get())))
        };
        let host = format!("80-{}.Example.org:1", id.to_uppercase());
        assert_eq!(target(&[("host", &host), (ID_HEADER, "b")]).unwrap(), Some((id, 80)));
        assert_eq!(
            target(&[("host", "my-api.example.org"), (ID_HEADER, "b")]).unwrap(),
            Some(("b".into(), 49983))
        );
        assert_eq!(target(&[("host", "127.0.0.1:7480")]).unwrap(), None);
        assert!(target(&[(ID_HEADER, "b"), (PORT_HEADER, "0")]).is_err());
    }
}
