//! `smolder metrics --listen`. A scrape that fails gets status 500, and the server keeps running.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::{StreamExt, stream};
use hyper::header::{ALLOW, CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use smolder_node::Node;
use tokio::net::{TcpListener, TcpStream};

use super::metrics;
use crate::output::{Output, notice};

/// Further clients wait in the listener's backlog, so that they cannot use up the descriptors needed to reach shims.
const MAX_CLIENTS: usize = 64;
/// How long a client may take to send its request.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a connection may last, so that a client that stops reading makes room for another.
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(120);

pub async fn run(node: &Node, address: &str, output: Output) -> Result<()> {
    // A lack of permission is reported at the start, and not at every scrape.
    node.check_access()?;
    // By the convention of exporters, `:PORT` means every interface.
    let bind_address =
        if address.starts_with(':') { format!("0.0.0.0{address}") } else { address.to_owned() };
    let listener = TcpListener::bind(bind_address).await;
    let listener = listener.with_context(|| format!("cannot listen on {address:?} (HOST:PORT)"))?;
    notice(format!("serving http://{}/metrics", listener.local_addr()?));

    let clients = stream::poll_fn(|context| listener.poll_accept(context).map(Some));
    let serve = async |client: std::io::Result<_>| match client.context("cannot accept a client") {
        Ok((client, _)) => serve_client(node, client, output).await,
        Err(error) => output.error(error),
    };
    clients.for_each_concurrent(MAX_CLIENTS, serve).await;
    Ok(())
}

async fn serve_client(node: &Node, client: TcpStream, output: Output) {
    let service =
        service_fn(|request| async move { Ok::<_, Infallible>(respond(node, request, output).await) });
    let mut http = http1::Builder::new();
    http.keep_alive(false).timer(TokioTimer::new()).header_read_timeout(REQUEST_TIMEOUT);
    // A client that breaks its connection or times out is no failure of the server.
    let _ =
        tokio::time::timeout(CONNECTION_TIMEOUT, http.serve_connection(TokioIo::new(client), service)).await;
}

async fn respond<B>(node: &Node, request: Request<B>, output: Output) -> Response<String> {
    if request.uri().path() != "/metrics" {
        return response(StatusCode::NOT_FOUND, "the metrics are at /metrics\n".to_owned());
    }
    if !matches!(*request.method(), Method::GET | Method::HEAD) {
        let mut not_allowed = response(StatusCode::METHOD_NOT_ALLOWED, String::new());
        not_allowed.headers_mut().insert(ALLOW, HeaderValue::from_static("GET, HEAD"));
        return not_allowed;
    }
    match node
        .list(None, smolder_node::Freshness::Current)
        .await
        .map_err(Into::into)
        .and_then(metrics::encode)
    {
        Ok(text) => response(StatusCode::OK, text),
        Err(error) => {
            let text = format!("{error:#}\n");
            output.error(error);
            response(StatusCode::INTERNAL_SERVER_ERROR, text)
        }
    }
}

fn response(status: StatusCode, text: String) -> Response<String> {
    let mut response = Response::new(text);
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(metrics::CONTENT_TYPE));
    response
}
