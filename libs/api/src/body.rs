//! Reads request bodies within limits of size and time.

use std::io;
use std::pin::Pin;
use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::extract::{FromRequest, Request};
use axum::http::StatusCode;
use futures_util::{Stream, StreamExt, stream};
use serde::de::DeserializeOwned;
use smolder_node::Code;
use tokio::io::AsyncReadExt;
use tokio_util::io::StreamReader;

use crate::error::{Error, Result};

/// The longest JSON message.
pub const MAX_MESSAGE_BYTES: usize = 4 << 20;
/// How long a JSON message may take to arrive.
const MESSAGE_TIMEOUT: Duration = Duration::from_secs(10);
/// How long an upload or a stream of input may be silent.
const IDLE_TIMEOUT: Duration = Duration::from_secs(120);

/// The pieces of a body. An error holds an [`Error`].
pub type Pieces = Pin<Box<dyn Stream<Item = io::Result<Bytes>> + Send>>;

/// A body of JSON. An empty body counts as an empty object.
pub struct JsonBody<T>(pub T);

impl<S: Sync, T: DeserializeOwned> FromRequest<S> for JsonBody<T> {
    type Rejection = Error;

    async fn from_request(request: Request, _: &S) -> Result<Self> {
        parse(&read(request.into_body()).await?).map(Self)
    }
}

pub fn parse<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
    serde_json::from_slice(if bytes.is_empty() { b"{}" } else { bytes })
        .map_err(|error| Error::invalid(format_args!("the request's JSON is not valid: {error}")))
}

/// Reads a body that holds one message.
pub async fn read(body: Body) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let mut reader = StreamReader::new(pieces(body)).take(MAX_MESSAGE_BYTES as u64 + 1);
    tokio::time::timeout(MESSAGE_TIMEOUT, reader.read_to_end(&mut bytes)).await.map_err(|_| too_slow())??;
    if bytes.len() > MAX_MESSAGE_BYTES { Err(too_large()) } else { Ok(bytes) }
}

/// Streams a body of any length.
pub fn pieces(body: Body) -> Pieces {
    let next = async |mut pieces: axum::body::BodyDataStream| {
        let piece = match tokio::time::timeout(IDLE_TIMEOUT, pieces.next()).await {
            Ok(piece) => {
                piece?.map_err(|error| Error::invalid(format_args!("the request broke off: {error}")))
            }
            Err(_) => Err(too_slow()),
        };
        Some((piece.map_err(io::Error::other), pieces))
    };
    Box::pin(stream::unfold(body.into_data_stream(), next).fuse())
}

pub fn too_large() -> Error {
    Error::invalid("the request is larger than 4 MiB").with_status(StatusCode::PAYLOAD_TOO_LARGE)
}

fn too_slow() -> Error {
    Error::new(Code::DeadlineExceeded, "the request arrived too slowly")
        .with_status(StatusCode::REQUEST_TIMEOUT)
}
