//! E2B's snapshots and forks. What E2B calls a snapshot is a named checkpoint.

use axum::Json;
use axum::extract::Path;
use axum::http::StatusCode;
use axum::response::Response;
use serde::Deserialize;
use serde_json::{Value, json};
use smolder_node::{Code, checkpoints};

use super::listing::{Item, page};
use super::{verbs, views};
use crate::body::JsonBody;
use crate::error::{Error, Result};
use crate::query::Query;
use crate::record::Record;
use crate::sandboxes::{DEFAULT_TIMEOUT_SECONDS, Locked};
use crate::tenant::Tenant;
use crate::{create, tokens};

/// The most clones in one request, as in E2B.
const MAX_CLONES: usize = 20;

#[derive(Deserialize)]
pub struct NewSnapshot {
    name: Option<String>,
    memory: Option<bool>,
}

#[derive(Deserialize)]
pub struct Fork {
    count: Option<usize>,
    timeout: Option<u32>,
}

pub async fn create(
    tenant: Tenant,
    Path(id): Path<String>,
    JsonBody(request): JsonBody<NewSnapshot>,
) -> Result<(StatusCode, Json<Value>)> {
    if request.memory == Some(false) {
        return Err(Error::unsupported("snapshots without memory"));
    }
    let name = request.name.unwrap_or_else(|| format!("snapshot-{}", tokens::random_hex::<8>()));
    let work = async move |tenant: Tenant| {
        let sandbox = tenant.sandboxes.lock(&id).await?;
        let name = verbs::make_checkpoint(&tenant, &sandbox, Some(&name)).await?.name;
        Ok((StatusCode::CREATED, Json(view(&name))))
    };
    tenant.detach(work).await
}

pub async fn list(tenant: Tenant, query: Query) -> Result<Response> {
    let work = async move |tenant: Tenant| {
        let mut origins = checkpoints::origins(&tenant.sandboxes.namespace()?)?;
        origins.retain(|(name, origin)| {
            !origin.is_unnamed
                && query.get("name").is_none_or(|wanted| wanted == name)
                && query.get("sandboxID").is_none_or(|wanted| wanted == origin.sandbox)
        });
        let items = origins.into_iter().map(|(name, origin)| Item {
            unix_millis: origin.unix_millis,
            view: view(&name),
            name,
        });
        page(items.collect(), &query)
    };
    tenant.detach(work).await
}

/// A clone that fails stops no other.
pub async fn fork(
    tenant: Tenant,
    Path(id): Path<String>,
    JsonBody(request): JsonBody<Fork>,
) -> Result<(StatusCode, Json<Vec<Value>>)> {
    let count = request.count.unwrap_or(1);
    if !(1..=MAX_CLONES).contains(&count) {
        return Err(Error::invalid(format_args!("count must be from 1 to {MAX_CLONES}")));
    }
    let work = async move |tenant: Tenant| {
        // The lock keeps the source, and so its unnamed checkpoint, until the clones name that checkpoint.
        let mut source = tenant.sandboxes.lock(&id).await?;
        let checkpoint = checkpoint_for_fork(&tenant, &mut source).await?;
        let resolved = create::resolve_checkpoint(&tenant, &checkpoint).await?;
        let (origin, size) =
            resolved.ok_or_else(|| Error::new(Code::Aborted, "the fork's checkpoint has been removed"))?;
        let timeout_seconds = request.timeout.unwrap_or(DEFAULT_TIMEOUT_SECONDS);
        let mut results = Vec::new();
        for _ in 0..count {
            let record = Record {
                id: tokens::random_hex::<16>(),
                size,
                timeout_seconds,
                fork_checkpoints: Vec::new(),
                ..source.clone()
            };
            results.push(match create::create(&tenant, &origin, record).await {
                Ok(record) => json!({"sandbox": views::detail(&tenant, &record, false)}),
                Err(error) => json!({"error": error.to_rest()}),
            });
        }
        Ok((StatusCode::CREATED, Json(results)))
    };
    tenant.detach(work).await
}

/// Makes a fork's checkpoint, and removes those of earlier forks whose clones are gone. E2B's clients cannot see these
/// checkpoints, so they would otherwise pile up until the key's limit.
async fn checkpoint_for_fork(tenant: &Tenant, source: &mut Locked<'_>) -> Result<String> {
    let mut names = Vec::new();
    if !source.fork_checkpoints.is_empty() {
        names = checkpoints::remove_unused(&tenant.sandboxes.namespace()?, &source.fork_checkpoints).await?;
    }
    let name = verbs::make_checkpoint(tenant, source, None).await?.name;
    names.push(name.clone());
    source.update(|record| record.fork_checkpoints = names).await?;
    Ok(name)
}

fn view(name: &str) -> Value {
    json!({"snapshotID": name, "names": [name]})
}
