//! Connect RPC with JSON messages, the wire format of envd's services.
//!
//! A unary call is plain JSON. A stream is a series of envelopes, each with a flag byte and a big-endian length, and the
//! last envelope of a response has the outcome.

use std::convert::Infallible;
use std::io::ErrorKind;
use std::time::Duration;

use axum::Json;
use axum::body::Body;
use axum::http::HeaderMap;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use smolder_proto::commands::event::Kind;
use tokio::io::{AsyncRead, AsyncReadExt};

use super::guest::Call;
use crate::body::{self, MAX_MESSAGE_BYTES};
use crate::error::{Error, Result};
use crate::query::header;

const STREAM_TYPE: &str = "application/connect+json";
const END_FLAG: u8 = 2;
const DEFAULT_KEEPALIVE_SECONDS: u64 = 50;

/// Turns an event of the command server into a message for the client.
pub type Translate = fn(Kind) -> Result<Value>;

pub fn is_streaming(headers: &HeaderMap) -> bool {
    header(headers, CONTENT_TYPE.as_str()).is_some_and(|kind| kind.starts_with("application/connect+"))
}

/// Returns the client's timeout for the whole call, or 0 if it has none.
pub fn timeout_millis(headers: &HeaderMap) -> Result<u64> {
    let parse = |text: &str| text.parse().map_err(|_| Error::invalid("Connect-Timeout-Ms is not a number"));
    header(headers, "connect-timeout-ms").map_or(Ok(0), parse)
}

/// Reads the request of a unary call.
pub async fn read_message<T: DeserializeOwned>(body: Body) -> Result<T> {
    body::parse(&body::read(body).await?)
}

/// Reads the request of a call whose response is a stream.
pub async fn read_only_envelope<T: DeserializeOwned>(body: Body) -> Result<T> {
    read_envelope(&mut &body::read(body).await?[..])
        .await?
        .ok_or_else(|| Error::invalid("the request has no message"))
}

/// Reads the next message of a stream. Returns `None` at the end.
pub async fn read_envelope<T: DeserializeOwned>(reader: &mut (impl AsyncRead + Unpin)) -> Result<Option<T>> {
    match reader.read_u8().await {
        Err(error) if error.kind() == ErrorKind::UnexpectedEof => return Ok(None),
        Ok(0) => {}
        Ok(_) => return Err(Error::unsupported("compressed messages")),
        Err(error) => return Err(error.into()),
    }
    let cut_short =
        |error: std::io::Error| error.downcast().unwrap_or_else(|_| Error::invalid("a message is cut short"));
    let length = reader.read_u32().await.map_err(cut_short)? as usize;
    if length > MAX_MESSAGE_BYTES {
        return Err(body::too_large());
    }
    let mut bytes = vec![0; length];
    reader.read_exact(&mut bytes).await.map_err(cut_short)?;
    body::parse(&bytes).map(Some)
}

pub fn unary(message: Value) -> Response {
    Json(message).into_response()
}

/// Answers a call whose request was a stream.
pub fn only_envelope(message: &Value) -> Response {
    stream_response([envelope(0, message), envelope(END_FLAG, &json!({}))].concat().into())
}

/// Answers a unary call with `{field: [...]}`, where the list has one item for each event. The list is not held in
/// memory, so a failure after its first item can only break the response off.
pub async fn list(mut call: Call, field: &str, translate: Translate) -> Result<Response> {
    let Some(first) = call.next().await? else { return Ok(unary(json!({}))) };
    let head = format!(r#"{{"{field}":[{}"#, translate(first)?);
    let next = move |call: Option<Call>| async move {
        let Some(mut call) = call else { return Ok::<_, Error>(None) };
        Ok(Some(match call.next().await? {
            Some(event) => (format!(",{}", translate(event)?), Some(call)),
            None => ("]}".into(), None),
        }))
    };
    let pieces = stream::iter([Ok(head)]).chain(stream::try_unfold(Some(call), next));
    Ok(([(CONTENT_TYPE, "application/json")], Body::from_stream(pieces)).into_response())
}

/// Answers with one message for each event, and with `keepalive` whenever the call has been silent for a while. Those
/// messages come from the server, so they do not keep the sandbox awake.
pub fn events(call: Call, headers: &HeaderMap, keepalive: &Value, translate: Translate) -> Response {
    let seconds = header(headers, "keepalive-ping-interval").and_then(|text| text.parse().ok());
    let interval = Duration::from_secs(seconds.unwrap_or(DEFAULT_KEEPALIVE_SECONDS).max(1));
    let keepalive = envelope(0, keepalive);
    let next = move |call: Option<Call>| {
        let keepalive = keepalive.clone();
        async move {
            let mut call = call?;
            let Ok(event) = tokio::time::timeout(interval, call.next()).await else {
                return Some((keepalive, Some(call)));
            };
            Some(match event.and_then(|event| event.map(translate).transpose()) {
                Ok(Some(message)) => (envelope(0, &message), Some(call)),
                Ok(None) => (envelope(END_FLAG, &json!({})), None),
                Err(error) => (end_with(&error), None),
            })
        }
    };
    stream_response(Body::from_stream(stream::unfold(Some(call), next).map(Ok::<_, Infallible>)))
}

/// A stream reports its failure in its last envelope. A wrong token gets HTTP 401 even in a stream, so that the
/// router closes the connection.
pub fn failure(error: &Error, is_streaming: bool) -> Response {
    if is_streaming && error.code() != smolder_node::Code::Unauthenticated {
        return stream_response(end_with(error).into());
    }
    (error.status(), Json(error.to_connect())).into_response()
}

fn stream_response(body: Body) -> Response {
    ([(CONTENT_TYPE, STREAM_TYPE)], body).into_response()
}

fn end_with(error: &Error) -> Vec<u8> {
    envelope(END_FLAG, &json!({"error": error.to_connect()}))
}

fn envelope(flags: u8, message: &Value) -> Vec<u8> {
    let text = message.to_string();
    let length = u32::try_from(text.len()).expect("an event is far shorter than 4 GiB");
    [&[flags], &length.to_be_bytes()[..], text.as_bytes()].concat()
}
