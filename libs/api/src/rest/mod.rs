//! The routes that take a key. Each handler's first argument is a [`Tenant`], which checks the key.

mod lifecycle;
mod listing;
mod metrics;
mod snapshots;
mod verbs;
mod views;

use std::sync::Arc;

use axum::Router;
use axum::http::header::CONTENT_TYPE;
use axum::http::{Method, Uri};
use axum::response::IntoResponse;
use axum::routing::{delete, get, post, put};
use smolder_node::Code;

use crate::error::Error;
use crate::server::Server;
use crate::tenant::Tenant;

/// The description of the routes under `/smolder`.
const OPENAPI: &str = include_str!("../../../../docs/openapi.yaml");

pub fn routes() -> Router<Arc<Server>> {
    Router::new()
        .route("/sandboxes", post(lifecycle::create).get(listing::list_running))
        .route("/v2/sandboxes", post(lifecycle::create).get(listing::list))
        .route("/sandboxes/{id}", get(listing::info).delete(lifecycle::kill))
        .route("/sandboxes/{id}/connect", post(lifecycle::connect))
        .route("/v2/sandboxes/{id}/connect", post(lifecycle::connect))
        .route("/sandboxes/{id}/resume", post(lifecycle::connect))
        .route("/sandboxes/{id}/timeout", post(lifecycle::set_timeout))
        .route("/sandboxes/{id}/pause", post(lifecycle::pause))
        .route("/sandboxes/{id}/paused-retention", put(lifecycle::set_retention))
        .route("/sandboxes/{id}/network", put(lifecycle::set_network))
        .route("/sandboxes/{id}/metrics", get(metrics::get))
        .route("/sandboxes/{id}/fork", post(snapshots::fork))
        .route("/sandboxes/{id}/snapshots", post(snapshots::create))
        .route("/snapshots", get(snapshots::list))
        .route("/templates/{name}", delete(verbs::forget))
        .route("/smolder/sandboxes/{id}/checkpoints", post(verbs::checkpoint).get(verbs::log))
        .route("/smolder/sandboxes/{id}/bake", post(verbs::bake))
        .route("/smolder/sandboxes/{id}/rollback", post(verbs::rollback))
        .route("/smolder/sandboxes/{id}/diff", get(verbs::diff))
        .route("/smolder/sandboxes/{id}/undo", post(verbs::undo))
        .route("/smolder/sandboxes/{id}/gates", put(verbs::set_gate).get(verbs::gates))
        .route("/smolder/sandboxes/{id}/standby", post(verbs::standby))
        .route("/smolder/sandboxes/{id}/wake", post(verbs::wake))
        .route("/smolder/checkpoints/{name}", delete(verbs::forget))
        .route("/smolder/openapi.yaml", get(openapi))
        .method_not_allowed_fallback(unknown_route)
        .fallback(unknown_route)
}

async fn openapi(_: Tenant) -> impl IntoResponse {
    ([(CONTENT_TYPE, "application/yaml")], OPENAPI)
}

/// The status is never 404, which E2B's SDKs would take to mean that a sandbox is gone.
async fn unknown_route(_: Tenant, method: Method, uri: Uri) -> Error {
    let path = uri.path().trim_start_matches("/v2").trim_start_matches("/v3");
    match path.split('/').nth(1).unwrap_or_default() {
        "templates" => {
            Error::unsupported("template builds; build an OCI image, and give its name as the template")
        }
        "secrets" => Error::unsupported("secrets"),
        "volumes" | "volumecontent" => Error::unsupported("E2B's volumes"),
        _ => Error::new(Code::Unimplemented, format_args!("Smolder has no route {method} {}", uri.path())),
    }
}
