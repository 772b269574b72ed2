//! The routes for Smolder's own verbs, which `docs/openapi.yaml` describes. Their objects are those of `smolder --json`.

use axum::Json;
use axum::extract::Path;
use axum::http::StatusCode;
use serde::Deserialize;
use serde_json::{Value, json};
use smolder_config::container_path;
use smolder_node::Code;
use smolder_node::changes::{self, ChangedPath, Detail, DiffEntry, DiffOptions, Scope};
use smolder_node::checkpoints::{self, LogEntry};
use smolder_node::sandbox::{Gate, access_name};
use smolder_proto::Access;
use smolder_proto::control::CheckpointResponse;

use super::lifecycle::no_content;
use crate::body::JsonBody;
use crate::error::{Error, Result};
use crate::query::Query;
use crate::sandboxes::Locked;
use crate::tenant::Tenant;

/// The most memory that the answer to one diff may take.
const MAX_DIFF_BYTES: usize = 32 << 20;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct MaybeNamed {
    name: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Named {
    name: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Undo {
    paths: Vec<String>,
    to: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NewGate {
    path: String,
    access: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Wake {
    #[serde(default)]
    hint: bool,
}

pub async fn make_checkpoint(
    tenant: &Tenant,
    sandbox: &Locked<'_>,
    name: Option<&str>,
) -> Result<CheckpointResponse> {
    let name = name.map(own_name).transpose()?;
    let _reservation = tenant.reserve_checkpoint()?;
    sandbox.ensure_shim().await?;
    Ok(checkpoints::create(&tenant.sandboxes.namespace()?, &sandbox.id, name).await?)
}

pub async fn checkpoint(
    tenant: Tenant,
    Path(id): Path<String>,
    JsonBody(request): JsonBody<MaybeNamed>,
) -> Result<(StatusCode, Json<Value>)> {
    let work = async move |tenant: Tenant| {
        make_checkpoint(&tenant, &tenant.sandboxes.lock(&id).await?, request.name.as_deref()).await
    };
    tenant.detach(work).await.map(created)
}

pub async fn bake(
    tenant: Tenant,
    Path(id): Path<String>,
    JsonBody(request): JsonBody<Named>,
) -> Result<(StatusCode, Json<Value>)> {
    let work = async move |tenant: Tenant| {
        let sandbox = tenant.sandboxes.lock(&id).await?;
        let _reservation = tenant.reserve_checkpoint()?;
        sandbox.ensure_shim().await?;
        Ok(checkpoints::bake(&tenant.sandboxes.namespace()?, &id, own_name(&request.name)?).await?)
    };
    tenant.detach(work).await.map(created)
}

pub async fn log(tenant: Tenant, Path(id): Path<String>) -> Result<Json<Vec<LogEntry>>> {
    let work = async move |tenant: Tenant| {
        // Only the shim knows the current checkpoint.
        let _sandbox = lock_with_shim(&tenant, &id).await?;
        Ok(Json(checkpoints::log(&tenant.sandboxes.namespace()?, Some(&id)).await?.items))
    };
    tenant.detach(work).await
}

pub async fn rollback(
    tenant: Tenant,
    Path(id): Path<String>,
    JsonBody(request): JsonBody<Named>,
) -> Result<StatusCode> {
    let work = async move |tenant: Tenant| {
        let _sandbox = lock_running(&tenant, &id).await?;
        tenant.sandboxes.shim(&id).await?.roll_back(own_name(&request.name)?).await?;
        Ok(())
    };
    tenant.detach(work).await.map(no_content)
}

pub async fn forget(tenant: Tenant, Path(name): Path<String>) -> Result<StatusCode> {
    let work = async move |tenant: Tenant| {
        let namespace = tenant.sandboxes.namespace()?;
        if checkpoints::origins(&namespace)?.iter().all(|(own, _)| *own != name) {
            return Err(Error::new(Code::NotFound, format_args!("there is no checkpoint {name:?}")));
        }
        let mut forgotten = checkpoints::forget(&namespace, &[own_name(&name)?.into()]).await;
        forgotten.errors.pop().map_or(Ok(()), |error| Err(error.into()))
    };
    tenant.detach(work).await.map(no_content)
}

pub async fn diff(tenant: Tenant, Path(id): Path<String>, query: Query) -> Result<Json<Vec<DiffEntry>>> {
    let paths = parse_paths(query.all("path"))?;
    let detail = if query.parse("patch")? == Some(true) { Detail::PatchPerPath } else { Detail::Size };
    let work = async move |tenant: Tenant| {
        let _sandbox = lock_with_shim(&tenant, &id).await?;
        let scope = Scope { paths: &paths, ..Scope::default() };
        let options = DiffOptions {
            scope,
            since: query.get("since").map(own_name).transpose()?,
            detail,
            no_renames: false,
        };
        let mut entries = Vec::new();
        let mut bytes = 0;
        let collect = |entry: DiffEntry| {
            bytes += size_of::<DiffEntry>() + entry.path.len() + entry.patch.as_ref().map_or(0, String::len);
            entries.push(entry);
            if bytes > MAX_DIFF_BYTES {
                Err(Error::invalid("the diff is larger than 32 MiB; name fewer paths"))
            } else {
                Ok(())
            }
        };
        changes::diff(&tenant.sandboxes.namespace()?, &id, options, collect).await?;
        Ok(Json(entries))
    };
    tenant.detach(work).await
}

pub async fn undo(
    tenant: Tenant,
    Path(id): Path<String>,
    JsonBody(request): JsonBody<Undo>,
) -> Result<Json<Vec<ChangedPath>>> {
    let paths = parse_paths(request.paths.iter().map(String::as_str))?;
    if paths.is_empty() {
        return Err(Error::invalid("name the paths to undo"));
    }
    let work = async move |tenant: Tenant| {
        let _sandbox = lock_running(&tenant, &id).await?;
        let checkpoint = request.to.as_deref().map(own_name).transpose()?;
        Ok(Json(changes::undo(&tenant.sandboxes.namespace()?, &id, &paths, checkpoint).await?))
    };
    tenant.detach(work).await
}

pub async fn gates(tenant: Tenant, Path(id): Path<String>) -> Result<Json<Vec<Gate>>> {
    let work = async move |tenant: Tenant| {
        let _sandbox = lock_with_shim(&tenant, &id).await?;
        Ok(Json(tenant.sandboxes.namespace()?.describe(&id).await?.stats.gates.unwrap_or_default()))
    };
    tenant.detach(work).await
}

pub async fn set_gate(
    tenant: Tenant,
    Path(id): Path<String>,
    JsonBody(request): JsonBody<NewGate>,
) -> Result<Json<Gate>> {
    let path = container_path(&request.path).map_err(Error::invalid)?;
    let is_named = |access: &Access| access_name(*access).eq_ignore_ascii_case(&request.access);
    let access = [Access::Allow, Access::ReadOnly, Access::Deny].into_iter().find(is_named);
    let access = access.ok_or_else(|| Error::invalid("access must be allow, ro or deny"))?;
    let work = async move |tenant: Tenant| {
        let _sandbox = lock_running(&tenant, &id).await?;
        let path = tenant.sandboxes.shim(&id).await?.set_gate(&path, access).await?;
        Ok(Json(Gate { path, access: access_name(access) }))
    };
    tenant.detach(work).await
}

pub async fn standby(tenant: Tenant, Path(id): Path<String>) -> Result<StatusCode> {
    let work = async move |tenant: Tenant| {
        let _sandbox = lock_with_shim(&tenant, &id).await?;
        Ok(tenant.sandboxes.shim(&id).await?.standby().await?)
    };
    tenant.detach(work).await.map(no_content)
}

pub async fn wake(
    tenant: Tenant,
    Path(id): Path<String>,
    JsonBody(request): JsonBody<Wake>,
) -> Result<StatusCode> {
    let work = async move |tenant: Tenant| {
        let _sandbox = lock_running(&tenant, &id).await?;
        Ok(tenant.sandboxes.shim(&id).await?.wake(request.hint).await?)
    };
    tenant.detach(work).await.map(no_content)
}

async fn lock_with_shim<'a>(tenant: &'a Tenant, id: &str) -> Result<Locked<'a>> {
    let sandbox = tenant.sandboxes.lock(id).await?;
    sandbox.ensure_shim().await?;
    Ok(sandbox)
}

async fn lock_running<'a>(tenant: &'a Tenant, id: &str) -> Result<Locked<'a>> {
    let mut sandbox = tenant.sandboxes.lock(id).await?;
    sandbox.activate().await?;
    Ok(sandbox)
}

/// Refuses a checkpoint's name that has a slash, since that would name a pod's checkpoint in another namespace.
fn own_name(name: &str) -> Result<&str> {
    if name.is_empty() || name.contains('/') {
        return Err(Error::invalid(format_args!("{name:?} is not a checkpoint's name")));
    }
    Ok(name)
}

fn parse_paths<'a>(texts: impl Iterator<Item = &'a str>) -> Result<Vec<std::path::PathBuf>> {
    texts.map(|text| container_path(text).map_err(Error::invalid)).collect()
}

fn created(checkpoint: CheckpointResponse) -> (StatusCode, Json<Value>) {
    let CheckpointResponse { name, stop_micros, removed, removed_count, warnings } = checkpoint;
    let view = json!({"name": name, "stop_micros": stop_micros, "removed": removed, "removed_count": removed_count, "warnings": warnings});
    (StatusCode::CREATED, Json(view))
}
