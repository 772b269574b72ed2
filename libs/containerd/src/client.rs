//! The calls for containers, images, snapshots, tasks and leases.
//!
//! Leases keep containerd's garbage collector away. There is one for each image that has checkpoints,
//! and a short-lived one for work that is under way.

use std::collections::BTreeSet;
use std::time::{Duration, SystemTime};

use containerd_client::services::v1::containers_client::ContainersClient;
use containerd_client::services::v1::images_client::ImagesClient;
use containerd_client::services::v1::leases_client::LeasesClient;
use containerd_client::services::v1::namespaces_client::NamespacesClient;
use containerd_client::services::v1::snapshots::snapshots_client::SnapshotsClient;
use containerd_client::services::v1::tasks_client::TasksClient;
use containerd_client::services::v1::{self as api, Container, snapshots};
use containerd_client::types::Mount;
use containerd_client::types::v1::Status as TaskStatus;
use prost_types::{Any, FieldMask};
use smolder_config::Config;
use smolder_config::names::SNAPSHOTTER;
use tonic::metadata::{Ascii, MetadataValue};
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Request, Response, Status};

use crate::error::{Error, Result};
use crate::images::Images;

const IMAGE_LEASE_PREFIX: &str = "smolder-checkpoints-";
/// How long a temporary lease outlives a program that crashed while holding it.
const TEMPORARY_LEASE_LIFETIME: Duration = Duration::from_secs(3600);

/// A connection to containerd whose calls all act in one namespace.
#[derive(Clone)]
pub struct Client {
    channel: Channel,
    namespace: MetadataValue<Ascii>,
    /// The snapshotter that the calls about snapshots go to.
    snapshotter: String,
    /// The lease that protects whatever this client creates from the garbage collector.
    lease: Option<MetadataValue<Ascii>>,
}

impl Client {
    /// Creates a client, which connects at its first call.
    pub fn new(config: &Config, namespace: &str) -> Result<Self> {
        let address = format!("unix://{}", config.containerd_address.display());
        let endpoint = Endpoint::from_shared(address).map_err(Error::invalid_argument)?;
        Ok(Self {
            channel: endpoint.timeout(config.timeouts.snapshot.0).connect_lazy(),
            namespace: namespace.parse().map_err(Error::invalid_argument)?,
            snapshotter: SNAPSHOTTER.into(),
            lease: None,
        })
    }

    /// Returns a client whose calls about snapshots go to this snapshotter, and not to Smolder's.
    #[must_use]
    pub fn with_snapshotter(&self, snapshotter: &str) -> Self {
        Self { snapshotter: snapshotter.into(), ..self.clone() }
    }

    /// Returns a client for another namespace, on the same connection.
    pub fn in_namespace(&self, namespace: &str) -> Result<Self> {
        Ok(Self { namespace: namespace.parse().map_err(Error::invalid_argument)?, ..self.clone() })
    }

    /// Returns the names of all namespaces.
    pub async fn namespaces(&self) -> Result<Vec<String>> {
        let request = self.request(api::ListNamespacesRequest::default());
        let response = NamespacesClient::new(self.channel.clone()).list(request).await?.into_inner();
        Ok(response.namespaces.into_iter().map(|namespace| namespace.name).collect())
    }

    /// Returns the calls that fetch and read the namespace's images.
    pub fn images(&self) -> Images<'_> {
        Images::new(self, self.channel.clone())
    }

    /// Returns the container with this ID, if there is one.
    pub async fn container(&self, id: &str) -> Result<Option<Container>> {
        let request = self.request(api::GetContainerRequest { id: id.into() });
        let response = found(self.container_service().get(request).await)?;
        Ok(response.and_then(|response| response.container))
    }

    /// Returns every container of the namespace.
    pub async fn containers(&self) -> Result<Vec<Container>> {
        let request = self.request(api::ListContainersRequest::default());
        let mut stream = self.container_service().list_stream(request).await?.into_inner();
        let mut containers = Vec::new();
        while let Some(message) = stream.message().await? {
            containers.extend(message.container);
        }
        Ok(containers)
    }

    /// Creates a container's record.
    pub async fn create_container(&self, container: Container) -> Result<()> {
        let request = self.request(api::CreateContainerRequest { container: Some(container) });
        self.container_service().create(request).await?;
        Ok(())
    }

    /// Replaces the stored spec of a container, and no other field.
    pub async fn update_spec(&self, container: Container) -> Result<()> {
        self.update_field(container, "spec".into()).await
    }

    /// Replaces one stored extension of a container, and no other field.
    pub async fn update_extension(&self, id: &str, name: &str, value: Any) -> Result<()> {
        let container =
            Container { id: id.into(), extensions: [(name.into(), value)].into(), ..Default::default() };
        self.update_field(container, format!("extensions.{name}")).await
    }

    async fn update_field(&self, container: Container, path: String) -> Result<()> {
        let update_mask = Some(FieldMask { paths: vec![path] });
        let request = self.request(api::UpdateContainerRequest { container: Some(container), update_mask });
        self.container_service().update(request).await?;
        Ok(())
    }

    /// Deletes a container's record.
    pub async fn delete_container(&self, id: &str) -> Result<()> {
        let request = self.request(api::DeleteContainerRequest { id: id.into() });
        self.container_service().delete(request).await?;
        Ok(())
    }

    /// Returns the digest of an image's manifest or index, if there is such an image.
    pub async fn image_target(&self, name: &str) -> Result<Option<String>> {
        let request = self.request(api::GetImageRequest { name: name.into() });
        let response = found(ImagesClient::new(self.channel.clone()).get(request).await)?;
        Ok(response.and_then(|response| Some(response.image?.target?.digest)))
    }

    /// Returns the parent of a snapshot, or `None` if there is no such snapshot.
    pub async fn snapshot_parent(&self, key: &str) -> Result<Option<String>> {
        let message =
            snapshots::StatSnapshotRequest { snapshotter: self.snapshotter.clone(), key: key.into() };
        let response = found(self.snapshot_service().stat(self.request(message)).await)?;
        Ok(response.and_then(|response| Some(response.info?.parent)))
    }

    /// Creates a writable snapshot over `parent`, and returns its mounts.
    pub async fn prepare_snapshot(&self, key: &str, parent: &str) -> Result<Vec<Mount>> {
        let request = self.request(snapshots::PrepareSnapshotRequest {
            snapshotter: self.snapshotter.clone(),
            key: key.into(),
            parent: parent.into(),
            ..Default::default()
        });
        Ok(self.snapshot_service().prepare(request).await?.into_inner().mounts)
    }

    /// Returns the mounts of a snapshot.
    pub async fn snapshot_mounts(&self, key: &str) -> Result<Vec<Mount>> {
        let message = snapshots::MountsRequest { snapshotter: self.snapshotter.clone(), key: key.into() };
        Ok(self.snapshot_service().mounts(self.request(message)).await?.into_inner().mounts)
    }

    /// Removes a snapshot.
    pub async fn remove_snapshot(&self, key: &str) -> Result<()> {
        let message =
            snapshots::RemoveSnapshotRequest { snapshotter: self.snapshotter.clone(), key: key.into() };
        self.snapshot_service().remove(self.request(message)).await?;
        Ok(())
    }

    /// Creates a task with no standard streams, and returns its PID.
    pub async fn create_task(&self, id: &str, rootfs: Vec<Mount>) -> Result<u32> {
        let message = api::CreateTaskRequest { container_id: id.into(), rootfs, ..Default::default() };
        Ok(self.task_service().create(self.request(message)).await?.into_inner().pid)
    }

    /// Starts the init process of a created task.
    pub async fn start_task(&self, id: &str) -> Result<()> {
        let request = self.request(api::StartRequest { container_id: id.into(), ..Default::default() });
        self.task_service().start(request).await?;
        Ok(())
    }

    /// Returns the status of a container's task, if it has one.
    pub async fn task_status(&self, id: &str) -> Result<Option<TaskStatus>> {
        let request = self.request(api::GetRequest { container_id: id.into(), ..Default::default() });
        let response = found(self.task_service().get(request).await)?;
        Ok(response.and_then(|response| Some(response.process?.status())))
    }

    /// Pauses a running task.
    pub async fn pause_task(&self, id: &str) -> Result<()> {
        self.task_service().pause(self.request(api::PauseTaskRequest { container_id: id.into() })).await?;
        Ok(())
    }

    /// Resumes a paused task.
    pub async fn resume_task(&self, id: &str) -> Result<()> {
        self.task_service().resume(self.request(api::ResumeTaskRequest { container_id: id.into() })).await?;
        Ok(())
    }

    /// Sends SIGKILL to a task, and waits for its exit. A task that has exited or is gone is no error.
    pub async fn kill_task(&self, id: &str) -> Result<()> {
        const SIGKILL: u32 = 9;
        let kill = api::KillRequest { container_id: id.into(), signal: SIGKILL, ..Default::default() };
        found(self.task_service().kill(self.request(kill)).await)?;
        let wait = api::WaitRequest { container_id: id.into(), ..Default::default() };
        found(self.task_service().wait(self.request(wait)).await).map(drop)
    }

    /// Deletes a task that is not running.
    pub async fn delete_task(&self, id: &str) -> Result<()> {
        let request = self.request(api::DeleteTaskRequest { container_id: id.into() });
        self.task_service().delete(request).await?;
        Ok(())
    }

    /// Protects the layers under the snapshot `chain`, and the content under the manifest `target`, from
    /// the garbage collector.
    pub async fn lease_image(&self, chain: &str, target: Option<&str>) -> Result<()> {
        let id = image_lease_id(chain);
        let request = self.request(api::ListResourcesRequest { id: id.clone() });
        let leased = match found(self.lease_service().list_resources(request).await)? {
            Some(response) => response.resources,
            None => {
                let request = self.request(api::CreateRequest { id: id.clone(), ..Default::default() });
                self.lease_service().create(request).await?;
                Vec::new()
            }
        };
        let content = target.map(|digest| api::Resource { id: digest.into(), r#type: "content".into() });
        let layers = api::Resource { id: chain.into(), r#type: format!("snapshots/{}", self.snapshotter) };
        for resource in content.into_iter().chain([layers]) {
            if !leased.contains(&resource) {
                let message = api::AddResourceRequest { id: id.clone(), resource: Some(resource) };
                self.lease_service().add_resource(self.request(message)).await?;
            }
        }
        Ok(())
    }

    /// Deletes the leases that [`Self::lease_image`] made, except those of the images with these chains.
    pub async fn retain_image_leases(&self, chains: impl Iterator<Item = &str>) -> Result<()> {
        let needed: BTreeSet<_> = chains.map(image_lease_id).collect();
        let request = self.request(api::ListRequest::default());
        for lease in self.lease_service().list(request).await?.into_inner().leases {
            if lease.id.starts_with(IMAGE_LEASE_PREFIX) && !needed.contains(&lease.id) {
                self.delete_lease(lease.id).await?;
            }
        }
        Ok(())
    }

    /// Runs `work` with a client that holds a temporary lease, whose ID is made from `unique`.
    ///
    /// Whatever `work` creates and leaves without an owner is collected afterwards, or an hour after a crash.
    pub async fn under_lease<T>(&self, unique: &str, work: impl AsyncFnOnce(&Self) -> T) -> Result<T> {
        let id = format!("smolder-{unique}");
        let leased = Self { lease: Some(id.parse().map_err(Error::invalid_argument)?), ..self.clone() };
        let expiry = humantime::format_rfc3339_seconds(SystemTime::now() + TEMPORARY_LEASE_LIFETIME);
        let labels = [("containerd.io/gc.expire".into(), expiry.to_string())].into();
        self.lease_service().create(self.request(api::CreateRequest { id: id.clone(), labels })).await?;
        let outcome = work(&leased).await;
        // A lease that cannot be deleted expires by itself.
        let _ = self.delete_lease(id).await;
        Ok(outcome)
    }

    async fn delete_lease(&self, id: String) -> Result<()> {
        self.lease_service().delete(self.request(api::DeleteRequest { id, sync: false })).await?;
        Ok(())
    }

    /// Wraps a message in a request that names the namespace and any lease.
    pub(crate) fn request<T>(&self, message: T) -> Request<T> {
        let mut request = Request::new(message);
        request.metadata_mut().insert("containerd-namespace", self.namespace.clone());
        if let Some(lease) = &self.lease {
            request.metadata_mut().insert("containerd-lease", lease.clone());
        }
        request
    }

    fn container_service(&self) -> ContainersClient<Channel> {
        ContainersClient::new(self.channel.clone())
    }

    fn lease_service(&self) -> LeasesClient<Channel> {
        LeasesClient::new(self.channel.clone())
    }

    fn snapshot_service(&self) -> SnapshotsClient<Channel> {
        SnapshotsClient::new(self.channel.clone())
    }

    fn task_service(&self) -> TasksClient<Channel> {
        TasksClient::new(self.channel.clone())
    }
}

fn image_lease_id(chain: &str) -> String {
    format!("{IMAGE_LEASE_PREFIX}{}", chain.replace(':', "-"))
}

/// Returns the message of a response, or `None` if containerd answered "not found".
pub(crate) fn found<T>(outcome: std::result::Result<Response<T>, Status>) -> Result<Option<T>> {
    match outcome {
        Ok(response) => Ok(Some(response.into_inner())),
        Err(status) if status.code() == Code::NotFound => Ok(None),
        Err(status) => Err(status.into()),
    }
}
