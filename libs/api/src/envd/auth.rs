//! Finds the sandbox that a request to envd is for, and checks the request's token or signature.

use std::sync::Arc;

use axum::http::Method;
use axum::http::header::AUTHORIZATION;
use axum::http::request::Parts;
use base64::Engine;
use base64::engine::general_purpose::{STANDARD, STANDARD_NO_PAD};
use sha2::{Digest, Sha256};
use smolder_node::Code;

use super::FILES_PATH;
use super::guest::Guest;
use crate::error::{Error, Result};
use crate::query::{Query, header};
use crate::record::Record;
use crate::sandboxes::Sandboxes;
use crate::server::Server;
use crate::time::now_millis;
use crate::tokens::{Scope, are_equal, token};

pub const TOKEN_HEADER: &str = "x-access-token";

pub async fn authorize(server: &Arc<Server>, id: Option<&str>, head: &Parts) -> Result<Guest> {
    let query = Query::of(&head.uri);
    let is_file_transfer = head.uri.path() == FILES_PATH;
    let (sandboxes, record) = match (id.zip(header(&head.headers, TOKEN_HEADER)), query.get("signature")) {
        (Some((id, text)), _) => by_token(server, id, text).await?,
        (None, Some(signature)) if is_file_transfer => {
            by_signature(server, id, signature, &head.method, &query).await?
        }
        _ => return Err(refusal("the sandbox's access token is missing")),
    };
    // A signature covers the user in the query, so no header may replace that user.
    let user = if is_file_transfer { query.get("username").map(Into::into) } else { basic_user(head)? };
    Ok(Guest::new(sandboxes, record, user.unwrap_or_default()))
}

/// A token leads only to the namespace of its key, so it reveals nothing about other namespaces' sandboxes.
async fn by_token(server: &Arc<Server>, id: &str, text: &str) -> Result<(Sandboxes, Record)> {
    let wrong = || refusal("the sandbox's access token is wrong, or its key has been removed");
    let key = server.keys.find_by_token(text)?.ok_or_else(wrong)?;
    let sandboxes = Sandboxes::new(server, &key.grant.namespace)?;
    let record = sandboxes.find(id).await?.ok_or_else(Error::sandbox_is_gone)?;
    if are_equal(text, &token(Scope::Access, &key, &record)) { Ok((sandboxes, record)) } else { Err(wrong()) }
}

/// A signature names no key and may name no sandbox, so every key is tried with each candidate sandbox.
async fn by_signature(
    server: &Arc<Server>,
    id: Option<&str>,
    signature: &str,
    method: &Method,
    query: &Query,
) -> Result<(Sandboxes, Record)> {
    let expiry = query.parse::<i64>("signature_expiration").map_err(|error| refusal(&error.to_string()))?;
    if expiry.is_some_and(|expiry| i128::from(expiry) < i128::from(now_millis() / 1000)) {
        return Err(refusal("signature is already expired"));
    }
    let mut keys = server.keys.list()?;
    keys.sort_by(|a, b| a.grant.namespace.cmp(&b.grant.namespace));
    let mut _turn = None;
    match id.map(|id| server.index.namespace_of(id)) {
        Some(namespace) => keys.retain(|key| Some(&key.grant.namespace) == namespace.as_ref()),
        None => _turn = Some(server.signature_search.acquire().await),
    }
    for keys in keys.chunk_by(|a, b| a.grant.namespace == b.grant.namespace) {
        let sandboxes = Sandboxes::new(server, &keys[0].grant.namespace)?;
        let records = match id {
            Some(id) => Vec::from_iter(sandboxes.find(id).await?),
            None => sandboxes.records().await?,
        };
        let is_signed = |record: &Record| {
            keys.iter()
                .any(|key| are_equal(signature, &sign(&token(Scope::Access, key, record), method, query)))
        };
        if let Some(record) = records.into_iter().filter(Record::is_live).find(is_signed) {
            return Ok((sandboxes, record));
        }
    }
    Err(refusal("the signature is wrong"))
}

fn sign(token: &str, method: &Method, query: &Query) -> String {
    let operation = if method == Method::GET { "read" } else { "write" };
    let mut parts = vec![
        query.get("path").unwrap_or_default(),
        operation,
        query.get("username").unwrap_or_default(),
        token,
    ];
    parts.extend(query.get("signature_expiration"));
    format!("v1_{}", STANDARD_NO_PAD.encode(Sha256::digest(parts.join(":"))))
}

/// E2B's SDKs name the user by Basic authentication with an empty password.
fn basic_user(head: &Parts) -> Result<Option<String>> {
    let encoded =
        header(&head.headers, AUTHORIZATION.as_str()).and_then(|value| value.strip_prefix("Basic "));
    let Some(encoded) = encoded else { return Ok(None) };
    let credentials = STANDARD.decode(encoded).ok().and_then(|bytes| String::from_utf8(bytes).ok());
    let user = credentials.as_deref().and_then(|credentials| credentials.rsplit_once(':'));
    Ok(Some(user.ok_or_else(|| Error::invalid("the header Authorization names no user"))?.0.into()))
}

fn refusal(message: &str) -> Error {
    Error::new(Code::Unauthenticated, message)
}
