//! E2B's routes that create a sandbox, change its state or its settings, and kill it.

use std::collections::BTreeMap;

use axum::Json;
use axum::extract::Path;
use axum::http::{HeaderMap, StatusCode};
use serde::Deserialize;
use serde_json::Value;
use smolder_node::Code;
use smolder_proto::control::ChangeNetworkRequest;

use super::views;
use crate::body::JsonBody;
use crate::create::{self, WantedSize};
use crate::error::{Error, Result};
use crate::network::{Network, Rules, has_content};
use crate::query::header;
use crate::record::{PauseMode, Record, check_size};
use crate::sandboxes::DEFAULT_TIMEOUT_SECONDS;
use crate::tenant::Tenant;
use crate::time::{millis_after, now_millis};
use crate::tokens;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NewSandbox {
    #[serde(rename = "templateID")]
    template: String,
    timeout: Option<u32>,
    cpu_count: Option<u8>,
    #[serde(rename = "memoryMB")]
    memory_mib: Option<u32>,
    metadata: Option<BTreeMap<String, String>>,
    env_vars: Option<BTreeMap<String, String>>,
    auto_pause: Option<bool>,
    auto_pause_memory: Option<bool>,
    auto_resume: Option<Switch>,
    paused_retention_seconds: Option<u32>,
    #[serde(rename = "allow_internet_access")]
    allow_internet_access: Option<bool>,
    network: Option<Network>,
    #[serde(default)]
    mcp: Value,
    #[serde(default)]
    iam: Value,
    #[serde(default)]
    volume_mounts: Value,
}

#[derive(Deserialize)]
struct Switch {
    enabled: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Connect {
    timeout: Option<u32>,
    /// `false` starts the sandbox afresh, with only its files.
    memory: Option<bool>,
    cpu_count: Option<u8>,
    #[serde(rename = "memoryMB")]
    memory_mib: Option<u32>,
}

#[derive(Deserialize)]
pub struct Timeout {
    timeout: u32,
}

#[derive(Deserialize)]
pub struct Pause {
    memory: Option<bool>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Retention {
    paused_retention_seconds: Option<u32>,
}

impl NewSandbox {
    /// Checks the request, and returns its settings. The record has no ID or size yet.
    fn into_record(self, has_public_ports: bool) -> Result<Record> {
        let features = [
            (&self.mcp, "E2B's MCP gateway"),
            (&self.iam, "E2B's IAM"),
            (&self.volume_mounts, "E2B's volumes"),
        ];
        if let Some((_, feature)) = features.iter().find(|(value, _)| has_content(value)) {
            return Err(Error::unsupported(feature));
        }
        let mut network = self.network.unwrap_or_default();
        network.allow_internet_access = self.allow_internet_access.or(network.allow_internet_access);
        network.allow_public_traffic.get_or_insert(has_public_ports);
        network.rules()?;
        let metadata = self.metadata.unwrap_or_default();
        check_size("metadata", &metadata)?;
        let env = self.env_vars.unwrap_or_default();
        check_size("envVars", &env)?;
        crate::envd::check_env(&env)?;
        Ok(Record {
            template: self.template,
            metadata,
            env,
            network,
            timeout_seconds: self.timeout.unwrap_or(DEFAULT_TIMEOUT_SECONDS),
            auto_pause: (self.auto_pause == Some(true))
                .then(|| PauseMode::keeping_memory(self.auto_pause_memory)),
            auto_resume: self.auto_resume.is_some_and(|switch| switch.enabled),
            retention_seconds: self.paused_retention_seconds,
            ..Record::default()
        })
    }
}

pub async fn create(
    tenant: Tenant,
    headers: HeaderMap,
    JsonBody(new): JsonBody<NewSandbox>,
) -> Result<(StatusCode, Json<Value>)> {
    let wanted = WantedSize { cpus: new.cpu_count, memory_mib: new.memory_mib };
    let record = new.into_record(tenant.sandboxes.server().config().serve.public_ports)?;
    // A repeated request leads to the same ID, and so to the same sandbox, even after a restart of the server.
    let id = match header(&headers, "idempotency-key") {
        Some(text) => tokens::derive(&["id", tenant.key.hash(), text]),
        None => tokens::random_hex::<16>(),
    };
    let work = async move |tenant: Tenant| {
        let (origin, size) = create::resolve(&tenant, &record.template, wanted).await?;
        let record = create::create(&tenant, &origin, Record { id, size, ..record }).await?;
        Ok((StatusCode::CREATED, Json(views::detail(&tenant, &record, record.is_paused()))))
    };
    tenant.detach(work).await
}

pub async fn connect(
    tenant: Tenant,
    Path(id): Path<String>,
    JsonBody(request): JsonBody<Connect>,
) -> Result<(StatusCode, Json<Value>)> {
    let work = async move |tenant: Tenant| {
        let mut sandbox = tenant.sandboxes.lock(&id).await?;
        WantedSize { cpus: request.cpu_count, memory_mib: request.memory_mib }.check_equals(sandbox.size)?;
        let was_paused = sandbox.is_task_paused().await?;
        if was_paused && request.memory == Some(false) {
            sandbox.stop_task().await?;
        }
        sandbox.resume(request.timeout.unwrap_or(DEFAULT_TIMEOUT_SECONDS)).await?;
        let status = if was_paused { StatusCode::CREATED } else { StatusCode::OK };
        Ok((status, Json(views::detail(&tenant, &sandbox, false))))
    };
    tenant.detach(work).await
}

pub async fn pause(
    tenant: Tenant,
    Path(id): Path<String>,
    JsonBody(request): JsonBody<Pause>,
) -> Result<StatusCode> {
    let work = async move |tenant: Tenant| {
        let mut sandbox = tenant.sandboxes.lock(&id).await?;
        if sandbox.is_paused() {
            return Err(Error::new(Code::FailedPrecondition, "the sandbox is already paused"));
        }
        // E2B's SDKs take any 409 to mean that the sandbox is paused.
        let paused = sandbox.pause(PauseMode::keeping_memory(request.memory)).await;
        paused.map_err(|error| error.with_status(StatusCode::INTERNAL_SERVER_ERROR))
    };
    tenant.detach(work).await.map(no_content)
}

pub async fn kill(tenant: Tenant, Path(id): Path<String>) -> Result<StatusCode> {
    tenant
        .detach(async move |tenant| tenant.sandboxes.lock(&id).await?.kill("kill").await)
        .await
        .map(no_content)
}

pub async fn set_timeout(
    tenant: Tenant,
    Path(id): Path<String>,
    JsonBody(request): JsonBody<Timeout>,
) -> Result<StatusCode> {
    let work = async move |tenant: Tenant| {
        let mut sandbox = tenant.sandboxes.lock(&id).await?;
        if sandbox.is_paused() {
            return Err(Error::new(
                Code::FailedPrecondition,
                "the sandbox is paused; give the timeout when you connect",
            ));
        }
        sandbox.update(|record| record.end_unix_millis = millis_after(now_millis(), request.timeout)).await
    };
    tenant.detach(work).await.map(no_content)
}

pub async fn set_retention(
    tenant: Tenant,
    Path(id): Path<String>,
    JsonBody(request): JsonBody<Retention>,
) -> Result<StatusCode> {
    let work = async move |tenant: Tenant| {
        tenant
            .sandboxes
            .lock(&id)
            .await?
            .update(|record| record.retention_seconds = request.paused_retention_seconds)
            .await
    };
    tenant.detach(work).await.map(no_content)
}

/// Replaces the rules for outgoing traffic. The settings for incoming traffic stay as they are.
pub async fn set_network(
    tenant: Tenant,
    Path(id): Path<String>,
    JsonBody(mut network): JsonBody<Network>,
) -> Result<StatusCode> {
    let Rules { allow, deny } = network.rules()?;
    if network.allow_public_traffic.is_some() || network.mask_request_host.is_some() {
        return Err(Error::unsupported("changing allowPublicTraffic or maskRequestHost"));
    }
    let work = async move |tenant: Tenant| {
        let mut sandbox = tenant.sandboxes.lock(&id).await?;
        sandbox.ensure_shim().await?;
        tenant
            .sandboxes
            .shim(&id)
            .await?
            .change_network(ChangeNetworkRequest { clear: true, allow, deny })
            .await?;
        network.allow_public_traffic = sandbox.network.allow_public_traffic;
        network.mask_request_host.clone_from(&sandbox.network.mask_request_host);
        sandbox.update(|record| record.network = network).await
    };
    tenant.detach(work).await.map(no_content)
}

pub fn no_content((): ()) -> StatusCode {
    StatusCode::NO_CONTENT
}
