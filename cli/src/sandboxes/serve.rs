//! `smolder metrics --listen`. A scrape that fails gets a 500, and the server goes on.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::{StreamExt, stream};
use hyper::header::{ALLOW, CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::{TcpListener, TcpStream};

use super::metrics;
use super::node::Node;
use crate::output;

/// More wait in the listener's backlog, so that clients cannot use up the descriptors that shims need.
const MAX_CLIENTS: usize = 64;
/// And one that stops sending or reading gives up its place.
const REQUEST_DEADLINE: Duration = Duration::from_secs(10);
const CLIENT_DEADLINE: Duration = Duration::from_secs(120);

pub async fn run(node: &Node, address: &str) -> Result<()> {
    // Without root, fail now rather than at every scrape.
    node.check_access()?;
    // Exporters take `:PORT` for every interface.
    let full = if address.starts_with(':') { format!("0.0.0.0{address}") } else { address.to_owned() };
    let listener = TcpListener::bind(full).await;
    let listener = listener.with_context(|| format!("cannot listen on {address:?} (HOST:PORT)"))?;
    output::remark(format!("serving http://{}/metrics", listener.local_addr()?));

    let clients = stream::poll_fn(|context| listener.poll_accept(context).map(Some));
    let serve = async |client: std::io::Result<_>| match client.context("cannot accept a client") {
        Ok((client, _)) => converse(node, client).await,
        Err(error) => output::remark(&error),
    };
    clients.for_each_concurrent(MAX_CLIENTS, serve).await;
    Ok(())
}

async fn converse(node: &Node, client: TcpStream) {
    let service = service_fn(|request| async move { Ok::<_, Infallible>(respond(node, request).await) });
    let mut http = http1::Builder::new();
    http.keep_alive(false).timer(TokioTimer::new()).header_read_timeout(REQUEST_DEADLINE);
    // How a client's connection ends is its own affair.
    let _ = tokio::time::timeout(CLIENT_DEADLINE, http.serve_connection(TokioIo::new(client), service)).await;
}

async fn respond<B>(node: &Node, request: Request<B>) -> Response<String> {
    if request.uri().path() != "/metrics" {
        return response(StatusCode::NOT_FOUND, "the metrics are at /metrics\n".to_owned());
    }
    if !matches!(*request.method(), Method::GET | Method::HEAD) {
        let mut refusal = response(StatusCode::METHOD_NOT_ALLOWED, String::new());
        refusal.headers_mut().insert(ALLOW, HeaderValue::from_static("GET, HEAD"));
        return refusal;
    }
    match node.list(None).await.and_then(metrics::text) {
        Ok(text) => response(StatusCode::OK, text),
        Err(error) => {
            output::remark(&error);
            response(StatusCode::INTERNAL_SERVER_ERROR, format!("{error:#}\n"))
        }
    }
}

fn response(status: StatusCode, text: String) -> Response<String> {
    let mut response = Response::new(text);
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(metrics::CONTENT_TYPE));
    response
}
