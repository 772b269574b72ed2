//! The routes of envd, E2B's service for one sandbox's commands and files. Each becomes a request to the command server
//! in the sandbox's guest.

mod auth;
mod connect;
mod filesystem;
mod guest;
mod process;
mod transfer;

use std::sync::Arc;

use axum::extract::Request;
use axum::http::{Method, StatusCode};
use axum::response::{IntoResponse, Response};

pub use self::auth::TOKEN_HEADER;
use self::guest::Guest;
pub use self::process::check_env;
use crate::error::{Error, Result};
use crate::server::Server;

pub const FILES_PATH: &str = "/files";

/// `id` is `None` only for a signed URL.
pub async fn respond(server: &Arc<Server>, id: Option<&str>, request: Request) -> Response {
    let (head, body) = request.into_parts();
    let guest = auth::authorize(server, id, &head).await;
    let request = Request::from_parts(head, body);
    let path = request.uri().path().to_owned();
    if path == FILES_PATH || path == "/health" {
        return async { serve_http(guest?, request).await }.await.into_response();
    }
    let is_streaming = connect::is_streaming(request.headers());
    let called = async { call(guest?, &path, request).await }.await;
    called.unwrap_or_else(|error| connect::failure(&error, is_streaming))
}

async fn serve_http(guest: Guest, request: Request) -> Result<Response> {
    match (request.method(), request.uri().path()) {
        (&Method::GET, FILES_PATH) => transfer::download(guest, request).await,
        (&Method::POST, FILES_PATH) => transfer::upload(guest, request).await,
        (&Method::GET, _) => guest.check_health().await.map(|()| StatusCode::NO_CONTENT.into_response()),
        (method, path) => Err(Error::unsupported(format_args!("{method} {path}"))),
    }
}

async fn call(guest: Guest, path: &str, request: Request) -> Result<Response> {
    match path.rsplit_once('/').filter(|_| request.method() == Method::POST) {
        Some(("/process.Process", method)) => process::call(guest, method, request).await,
        Some(("/filesystem.Filesystem", method)) => filesystem::call(guest, method, request).await,
        _ => Err(Error::unsupported(format_args!("{} {path} of envd", request.method()))),
    }
}
