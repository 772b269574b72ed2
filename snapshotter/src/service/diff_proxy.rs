//! Stands between containerd and the snapshotter's differ, so that no other snapshotter depends on Smolder's.
//!
//! containerd asks its differs in turn, and Smolder's must come first. It goes on to the next one only if a differ answers
//! "unimplemented", so a differ that is down fails every pull and commit on the host. systemd holds this proxy's socket
//! and starts the proxy on demand. The proxy reads no configuration and has no state, so it can always answer.

use std::path::{Path, PathBuf};

use smolder_store::layout::snapshot;
use tonic::Status;
use tonic::transport::Endpoint;

use super::api::containerd::services::diff::v1::diff_client::DiffClient;
use super::api::containerd::services::diff::v1::{ApplyRequest, ApplyResponse};
use super::call::RpcResult;
use super::diff::{in_namespace, upper_dir};

pub struct DiffProxy {
    snapshots: PathBuf,
    snapshotter: Endpoint,
}

impl DiffProxy {
    /// Creates a proxy for the snapshotter that has its store in `root` and listens on `socket`.
    pub fn new(root: &Path, socket: &Path) -> Result<Self, tonic::transport::Error> {
        let snapshotter = Endpoint::from_shared(format!("unix://{}", socket.display()))?;
        Ok(Self { snapshots: root.join(snapshot::ALL), snapshotter })
    }

    /// Passes on a request for one of Smolder's snapshots, and declines any other.
    pub async fn apply(&self, namespace: Option<&str>, request: ApplyRequest) -> RpcResult<ApplyResponse> {
        if !upper_dir(&request.mounts).is_some_and(|upper| upper.starts_with(&self.snapshots)) {
            return Err(Status::unimplemented("not a Smolder snapshot").into());
        }
        let channel = self.snapshotter.connect().await;
        let channel = channel.map_err(|_| Status::unavailable("smolder-snapshotter is not running"))?;
        Ok(DiffClient::new(channel).apply(in_namespace(namespace, request)?).await?.into_inner())
    }
}
