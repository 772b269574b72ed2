//! A client of Firecracker's HTTP API.

use std::time::Duration;

use http_body_util::{BodyExt, Limited};
use hyper::client::conn::http1::{self, SendRequest};
use hyper::{Method, Request};
use hyper_util::rt::TokioIo;
use serde::{Deserialize, Serialize};
use tokio::net::UnixStream;

use crate::models::{
    Balloon, BalloonUpdate, BootSource, Drive, InstanceAction, MachineConfiguration, NetworkInterface,
    PartialDrive, PartialNetworkInterface, RateLimiter, SnapshotCreateParams, SnapshotLoadParams, VmState,
    Vsock,
};

/// Firecracker is not trusted once a guest has run, so its responses are bounded.
const MAX_RESPONSE_BYTES: usize = 64 << 10;

/// Why a request to Firecracker failed.
#[derive(Debug, thiserror::Error)]
pub enum ApiError {
    /// Firecracker refused the request with this message, which is not safe to show on a terminal.
    #[error("{0}")]
    Fault(String),
    /// The connection failed, or the response was not valid HTTP.
    #[error("{0}")]
    Transport(Box<dyn std::error::Error + Send + Sync>),
    /// No response came within this time.
    #[error("no answer within {0:?}")]
    Timeout(Duration),
}

impl ApiError {
    fn transport(error: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        Self::Transport(error.into())
    }
}

#[derive(Deserialize)]
struct Fault {
    fault_message: String,
}

/// One connection to the API. It is made before any guest code runs, and is kept until the VMM ends.
pub struct Api {
    sender: SendRequest<String>,
    timeout: Duration,
}

impl Api {
    /// Speaks HTTP on `socket`. Each request but [`Self::create_snapshot`] may take up to `timeout`.
    pub async fn new(socket: UnixStream, timeout: Duration) -> Result<Self, ApiError> {
        let (sender, connection) =
            http1::handshake(TokioIo::new(socket)).await.map_err(ApiError::transport)?;
        tokio::spawn(connection);
        Ok(Self { sender, timeout })
    }

    /// Sets the vCPUs and memory of a VM that has not started.
    pub async fn put_machine_configuration(
        &mut self,
        machine: MachineConfiguration<'_>,
    ) -> Result<(), ApiError> {
        self.put("/machine-config", machine).await
    }

    /// Gives a VM that has not started a custom CPU template. This must follow [`Self::put_machine_configuration`].
    pub async fn put_cpu_template(&mut self, template: &serde_json::Value) -> Result<(), ApiError> {
        self.put("/cpu-config", template).await
    }

    /// Sets the kernel of a VM that has not started.
    pub async fn put_boot_source(&mut self, source: BootSource<'_>) -> Result<(), ApiError> {
        self.put("/boot-source", source).await
    }

    /// Adds a block device to a VM that has not started. The guest names its devices in this order.
    pub async fn put_drive(&mut self, drive: Drive<'_>) -> Result<(), ApiError> {
        self.put(&format!("/drives/{}", drive.id()), drive).await
    }

    /// Adds a NIC to a VM that has not started.
    pub async fn put_network_interface(&mut self, nic: NetworkInterface<'_>) -> Result<(), ApiError> {
        self.put(&format!("/network-interfaces/{}", nic.iface_id), nic).await
    }

    /// Adds the vsock device to a VM that has not started.
    pub async fn put_vsock(&mut self, vsock: Vsock<'_>) -> Result<(), ApiError> {
        self.put("/vsock", vsock).await
    }

    /// Adds the balloon to a VM that has not started.
    pub async fn put_balloon(&mut self, balloon: Balloon) -> Result<(), ApiError> {
        self.put("/balloon", balloon).await
    }

    /// Asks the guest to inflate or deflate its balloon. This does not wait for the guest.
    pub async fn resize_balloon(&mut self, amount_mib: u32) -> Result<(), ApiError> {
        self.send(Method::PATCH, "/balloon", BalloonUpdate { amount_mib }, self.timeout).await
    }

    /// Boots the VM.
    pub async fn start_instance(&mut self) -> Result<(), ApiError> {
        self.put("/actions", InstanceAction::InstanceStart).await
    }

    /// Restores a VM from a snapshot, in place of configuring and booting one.
    pub async fn load_snapshot(&mut self, params: SnapshotLoadParams<'_>) -> Result<(), ApiError> {
        self.put("/snapshot/load", params).await
    }

    /// Writes a snapshot of the paused VM. This has its own timeout, since the work grows with the guest's memory.
    pub async fn create_snapshot(
        &mut self,
        params: SnapshotCreateParams<'_>,
        timeout: Duration,
    ) -> Result<(), ApiError> {
        self.send(Method::PUT, "/snapshot/create", params, timeout).await
    }

    /// Has Firecracker open the file of the block device `name` again, and tell the guest its new size.
    pub async fn reopen_drive(&mut self, name: &str) -> Result<(), ApiError> {
        let drive = PartialDrive { drive_id: name, path_on_host: Some(name), rate_limiter: None };
        self.send(Method::PATCH, &format!("/drives/{name}"), drive, self.timeout).await
    }

    /// Replaces the rate limiter of the block device `name`. Reads and writes share that limiter.
    pub async fn limit_drive(&mut self, name: &str, limiter: RateLimiter) -> Result<(), ApiError> {
        let drive = PartialDrive { drive_id: name, path_on_host: None, rate_limiter: Some(limiter) };
        self.send(Method::PATCH, &format!("/drives/{name}"), drive, self.timeout).await
    }

    /// Gives each direction of the NIC `name` a new rate limiter.
    pub async fn limit_network_interface(
        &mut self,
        name: &str,
        limiter: RateLimiter,
    ) -> Result<(), ApiError> {
        let nic =
            PartialNetworkInterface { iface_id: name, rx_rate_limiter: limiter, tx_rate_limiter: limiter };
        self.send(Method::PATCH, &format!("/network-interfaces/{name}"), nic, self.timeout).await
    }

    /// Pauses or resumes the vCPUs.
    pub async fn set_state(&mut self, state: VmState) -> Result<(), ApiError> {
        self.send(Method::PATCH, "/vm", state, self.timeout).await
    }

    async fn put(&mut self, path: &str, body: impl Serialize) -> Result<(), ApiError> {
        self.send(Method::PUT, path, body, self.timeout).await
    }

    async fn send(
        &mut self,
        method: Method,
        path: &str,
        body: impl Serialize,
        timeout: Duration,
    ) -> Result<(), ApiError> {
        let body = serde_json::to_string(&body).map_err(ApiError::transport)?;
        let request = Request::builder().method(method).uri(path).body(body).map_err(ApiError::transport)?;
        tokio::time::timeout(timeout, self.exchange(request)).await.unwrap_or(Err(ApiError::Timeout(timeout)))
    }

    async fn exchange(&mut self, request: Request<String>) -> Result<(), ApiError> {
        self.sender.ready().await.map_err(ApiError::transport)?;
        let (head, body) = self.sender.send_request(request).await.map_err(ApiError::transport)?.into_parts();
        let body = Limited::new(body, MAX_RESPONSE_BYTES).collect().await.map_err(ApiError::Transport)?;
        if head.status.is_success() {
            return Ok(());
        }
        let fault = serde_json::from_slice::<Fault>(&body.to_bytes());
        Err(ApiError::Fault(fault.map_or_else(|_| head.status.as_str().into(), |fault| fault.fault_message)))
    }
}
