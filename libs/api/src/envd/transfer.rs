//! envd's route `/files`, which streams a file out of a sandbox or files into it.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use async_compression::tokio::bufread::GzipDecoder;
use axum::Json;
use axum::body::{Body, Bytes};
use axum::extract::Request;
use axum::http::HeaderMap;
use axum::http::header::{CONTENT_DISPOSITION, CONTENT_ENCODING, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use axum::response::{IntoResponse, Response};
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};
use smolder_proto::MAX_DATA_BYTES;
use smolder_proto::commands::request::Kind;
use smolder_proto::commands::{Chunk, Write, event};
use tokio_util::io::{ReaderStream, StreamReader};

use super::filesystem::{entry_of, file_name};
use super::guest::{Call, Guest, unexpected_event};
use crate::body::{self, MAX_MESSAGE_BYTES, Pieces};
use crate::error::{Error, Result};
use crate::query::{Query, header};

const METADATA_PREFIX: &str = "x-metadata-";
/// The most bytes in the keys and values of a file's metadata.
const MAX_METADATA_BYTES: usize = 4 << 10;
/// The most files in one upload. The answer lists them all.
const MAX_FILES: usize = 10_000;
const MAX_PATH_BYTES: usize = 4096;

pub async fn download(guest: Guest, request: Request) -> Result<Response> {
    let query = Query::of(request.uri());
    let mut call = guest.call(Kind::Read(query.get("path").ok_or_else(no_path)?.into())).await?;
    entry_of(call.next().await?)?;
    let next = async |mut call: Call| match call.next().await? {
        Some(event::Kind::Data(bytes)) => Ok(Some((bytes, call))),
        Some(_) => Err(unexpected_event()),
        None => Ok(None),
    };
    // A browser must not run a sandbox's file as a page of the server's.
    let headers = [
        (CONTENT_TYPE, "application/octet-stream"),
        (CONTENT_DISPOSITION, "attachment"),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
    ];
    Ok((headers, Body::from_stream(stream::try_unfold(call, next))).into_response())
}

pub async fn upload(guest: Guest, request: Request) -> Result<Response> {
    let (head, body) = request.into_parts();
    let query = Query::of(&head.uri);
    let upload = Upload { guest, metadata: metadata(&head.headers)? };
    let pieces = decode(&head.headers, body::pieces(body))?;
    let path = query.get("path").filter(|path| !path.is_empty());
    let written =
        match multer::parse_boundary(header(&head.headers, CONTENT_TYPE.as_str()).unwrap_or_default()) {
            Ok(boundary) => upload.write_parts(path, pieces, boundary).await?,
            Err(multer::Error::NoBoundary) => {
                return Err(Error::invalid("the multipart request names no boundary"));
            }
            Err(_) => vec![upload.write(path.ok_or_else(no_path)?, pieces.map_err(broken_upload)).await?],
        };
    Ok(Json(written).into_response())
}

struct Upload {
    guest: Guest,
    metadata: BTreeMap<String, String>,
}

impl Upload {
    /// Writes each part that is named `file`. With a `path`, there may be only one such part.
    async fn write_parts(&self, path: Option<&str>, pieces: Pieces, boundary: String) -> Result<Vec<Value>> {
        // The parser buffers a part's headers without limit. `held` counts the bytes that it has read since it last
        // yielded a file's contents.
        let held = Arc::new(AtomicUsize::new(0));
        let counter = held.clone();
        let pieces = pieces.map(move |piece| {
            let length = piece.as_ref().map_or(0, Bytes::len);
            if counter.fetch_add(length, Ordering::Relaxed) > MAX_MESSAGE_BYTES {
                Err(io::Error::other(body::too_large()))
            } else {
                piece
            }
        });
        let mut parts = multer::Multipart::new(one_at_a_time(pieces), boundary);
        let mut written = Vec::new();
        while let Some(part) = parts.next_field().await.map_err(broken_part)? {
            if part.name() != Some("file") {
                continue;
            }
            if written.len() >= if path.is_some() { 1 } else { MAX_FILES } {
                return Err(Error::invalid(
                    "an upload can have 10,000 files, or one file if the URL has a path",
                ));
            }
            let path = path
                .map(Into::into)
                .or_else(|| part.file_name().map(unescape_file_name))
                .ok_or_else(no_path)?;
            let contents = part.inspect(|_| held.store(0, Ordering::Relaxed)).map_err(broken_part);
            written.push(self.write(&path, contents).await?);
        }
        Ok(written)
    }

    async fn write(&self, path: &str, contents: impl Stream<Item = Result<Bytes>>) -> Result<Value> {
        let mut call = self
            .guest
            .call(Kind::Write(Write { path: path.into(), metadata: self.metadata.clone() }))
            .await?;
        let mut contents = std::pin::pin!(contents);
        while let Some(piece) = contents.try_next().await? {
            for bytes in piece.chunks(MAX_DATA_BYTES) {
                call.send(&Chunk { bytes: bytes.into() }).await?;
            }
        }
        call.send(&Chunk::default()).await?;
        let entry = entry_of(call.finish().await?)?;
        if entry.path.len() > MAX_PATH_BYTES {
            return Err(unexpected_event());
        }
        Ok(json!({"name": file_name(&entry), "type": "file", "path": entry.path, "metadata": self.metadata}))
    }
}

/// Makes a stream wait before each piece and before its end. The multipart parser takes all pieces that are ready before it
/// gives any out, and a decompressor can have a great many ready. The parser also fails if the end arrives together with the
/// first boundary.
fn one_at_a_time<S: Stream + Unpin>(pieces: S) -> impl Stream<Item = S::Item> {
    stream::unfold(pieces, async |mut pieces| {
        tokio::task::yield_now().await;
        Some((pieces.next().await?, pieces))
    })
}

fn decode(headers: &HeaderMap, pieces: Pieces) -> Result<Pieces> {
    match header(headers, CONTENT_ENCODING.as_str()).map(str::to_ascii_lowercase).as_deref() {
        None | Some("identity") => Ok(pieces),
        Some("gzip") => {
            let mut decoder = GzipDecoder::new(StreamReader::new(pieces));
            decoder.multiple_members(true);
            Ok(Box::pin(ReaderStream::with_capacity(decoder, MAX_DATA_BYTES)))
        }
        Some(other) => Err(Error::unsupported(format_args!("the content encoding {other:?}"))),
    }
}

fn metadata(headers: &HeaderMap) -> Result<BTreeMap<String, String>> {
    let mut metadata = BTreeMap::<String, String>::new();
    for (name, value) in headers {
        if let Some(key) = name.as_str().strip_prefix(METADATA_PREFIX) {
            metadata.insert(key.into(), value.to_str().map_err(Error::invalid)?.into());
        }
    }
    if metadata.iter().map(|(key, value)| key.len() + value.len()).sum::<usize>() > MAX_METADATA_BYTES {
        return Err(Error::invalid("a file's metadata is larger than 4 KiB"));
    }
    Ok(metadata)
}

/// Undoes what browsers and HTTP libraries do to the name of a part's file.
fn unescape_file_name(name: &str) -> String {
    name.replace("%22", "\"").replace("%0A", "\n").replace("%0D", "\r").replace(r"\\", r"\")
}

fn no_path() -> Error {
    Error::invalid("the request names no path")
}

fn broken_upload(error: io::Error) -> Error {
    error.downcast().unwrap_or_else(|error| Error::invalid(format_args!("the upload is damaged: {error}")))
}

fn broken_part(error: multer::Error) -> Error {
    broken_upload(match error {
        multer::Error::StreamReadFailed(cause) => {
            cause.downcast().map_or_else(io::Error::other, |cause| *cause)
        }
        error => io::Error::other(error),
    })
}
