//! Passes a request on to a port of a sandbox. Each request gets a connection of its own, which an upgrade then takes over.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::Request;
use axum::http::header::{CONNECTION, HOST, UPGRADE};
use axum::http::{HeaderMap, HeaderValue, StatusCode};
use axum::response::Response;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use smolder_node::Code;

use crate::envd::TOKEN_HEADER;
use crate::error::{Error, Result};
use crate::query::header;
use crate::record::Record;
use crate::router::{ID_HEADER, PORT_HEADER, Target};
use crate::sandboxes::{Sandboxes, Tunnel};
use crate::server::Server;
use crate::tenant::KEY_HEADER;
use crate::tokens::{Scope, are_equal, token};

const TRAFFIC_TOKEN_HEADER: &str = "e2b-traffic-access-token";
/// The port on which E2B's code interpreter listens.
const INTERPRETER_PORT: u16 = 49999;
/// The headers that concern only one connection, apart from those that `Connection` names.
const HOP_BY_HOP_HEADERS: [&str; 6] =
    ["connection", "keep-alive", "proxy-connection", "te", "transfer-encoding", "upgrade"];

pub async fn respond(server: &Arc<Server>, target: Target, mut request: Request) -> Result<Response> {
    let (sandboxes, record) = authorize(server, &target, request.headers_mut()).await?;
    let Tunnel { stream, permit } =
        sandboxes.dial(&record, Some(target.port)).await.map_err(|error| match error.code() {
            Code::Unknown => port_is_closed(&target, &error),
            _ => error,
        })?;
    let client_upgrade = hyper::upgrade::on(&mut request);
    prepare_request(&mut request, &record, &target)?;

    let failed =
        |error| Error::unreachable(format_args!("port {} gave no HTTP response: {error}", target.port));
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(stream)).await.map_err(failed)?;
    let permit = Arc::new(permit);
    let connection_permit = permit.clone();
    tokio::spawn(async move { (connection.with_upgrades().await, connection_permit) });
    let mut response = sender.send_request(request).await.map_err(failed)?;
    if response.status() == StatusCode::SWITCHING_PROTOCOLS {
        let guest_upgrade = hyper::upgrade::on(&mut response);
        tokio::spawn(async move { (join(client_upgrade, guest_upgrade).await, permit) });
    }
    remove_hop_by_hop_headers(response.headers_mut());
    // A server of HTTP/1.0 would otherwise end the client's connection too.
    *response.version_mut() = axum::http::Version::HTTP_11;
    Ok(response.map(Body::new))
}

/// Checks that the request may reach the sandbox, and takes the API's own credentials out of it. A client without them
/// gets the same answer whether or not the sandbox exists.
async fn authorize(
    server: &Arc<Server>,
    target: &Target,
    headers: &mut HeaderMap,
) -> Result<(Sandboxes, Record)> {
    let refusal = || {
        let advice = "send its token in E2B-Traffic-Access-Token, or create it with allowPublicTraffic";
        Error::new(
            Code::PermissionDenied,
            format_args!("the sandbox does not exist, or its ports are private; {advice}"),
        )
    };
    let namespace = server.index.namespace_of(&target.id).ok_or_else(refusal)?;
    let sandboxes = Sandboxes::new(server, &namespace)?;
    let record = sandboxes.find(&target.id).await?.ok_or_else(refusal)?;
    let is_token = |scope, text: &str| -> Result<bool> {
        let key = server.keys.find_by_token(text)?;
        Ok(key.is_some_and(|key| are_equal(text, &token(scope, &key, &record))))
    };

    let mut is_allowed = record.network.allow_public_traffic == Some(true)
        || is_token(Scope::Traffic, target.next_label.as_deref().unwrap_or_default())?
        || is_token(Scope::Traffic, header(headers, TRAFFIC_TOKEN_HEADER).unwrap_or_default())?;
    // The program in the sandbox may have its own use for these two headers.
    if is_token(Scope::Access, header(headers, TOKEN_HEADER).unwrap_or_default())? {
        headers.remove(TOKEN_HEADER);
        is_allowed = true;
    }
    if let Some(key) = server.keys.find(header(headers, KEY_HEADER).unwrap_or_default())? {
        headers.remove(KEY_HEADER);
        is_allowed |= key.grant.namespace == namespace;
    }
    for name in [TRAFFIC_TOKEN_HEADER, ID_HEADER, PORT_HEADER] {
        headers.remove(name);
    }
    if is_allowed { Ok((sandboxes, record)) } else { Err(refusal()) }
}

fn prepare_request(request: &mut Request, record: &Record, target: &Target) -> Result<()> {
    let headers = request.headers_mut();
    remove_hop_by_hop_headers(headers);
    if let Some(mask) = &record.network.mask_request_host {
        let host = HeaderValue::try_from(mask.replace("${PORT}", &target.port.to_string()))
            .map_err(Error::invalid)?;
        if let Some(original) = headers.insert(HOST, host) {
            headers.insert("x-forwarded-host", original);
        }
    }
    Ok(())
}

/// An upgrade is kept, since the proxy passes it on.
fn remove_hop_by_hop_headers(headers: &mut HeaderMap) {
    let upgrade = headers.get(UPGRADE).cloned();
    let named = header(headers, CONNECTION.as_str()).unwrap_or_default().to_owned();
    for name in named.split(',').map(str::trim).chain(HOP_BY_HOP_HEADERS) {
        headers.remove(name);
    }
    if let Some(upgrade) = upgrade {
        headers.insert(UPGRADE, upgrade);
        headers.insert(CONNECTION, HeaderValue::from_static("upgrade"));
    }
}

/// Copies between the two upgraded connections until they end.
async fn join(client: OnUpgrade, guest: OnUpgrade) {
    if let Ok((client, guest)) = tokio::try_join!(client, guest) {
        let _ = tokio::io::copy_bidirectional(&mut TokioIo::new(client), &mut TokioIo::new(guest)).await;
    }
}

/// E2B's SDKs look for the words "port is not open".
fn port_is_closed(target: &Target, cause: &Error) -> Error {
    if target.port.get() == INTERPRETER_PORT {
        return Error::unsupported("E2B's code interpreter, and nothing in the sandbox listens on its port");
    }
    Error::unreachable(format_args!(
        "The sandbox is running but port is not open: port {}: {cause}",
        target.port
    ))
}
