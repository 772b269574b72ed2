//! Clones a container that `ctr` or a user's own program created. The clone's task has no standard streams.

use serde_json::json;
use smolder_containerd::{Client, Container, Mount};
use smolder_vm_snapshot::random_id;

use super::source::Source;
use crate::cni::Network;
use crate::error::{Error, Result};
use crate::spec;

/// The extension that `ctr run --cni` adds to a container, and by which `ctr task kill` knows to undo its network.
const CNI_EXTENSION: &str = "ctr.cni-containerd.metadata";

/// Creates and starts a clone, and returns its ID, which is the name that it was given.
pub(super) async fn start_clone(source: &Source, id: &str) -> Result<String> {
    let containerd = &source.containerd;
    if containerd.container(id).await?.is_some() {
        return Err(Error::AlreadyExists("there is already such a container".into()));
    }
    let mounts =
        containerd.under_lease(&random_id(), async |leased| create(leased, source, id).await).await??;
    if let Err(error) = start_task(source, id, mounts).await {
        let _ = containerd.delete_task(id).await;
        let _ = containerd.delete_container(id).await;
        let _ = containerd.remove_snapshot(id).await;
        return Err(error);
    }
    Ok(id.to_owned())
}

/// Creates both the clone's containerd snapshot and its container, or neither. Returns the snapshot's mounts.
async fn create(leased: &Client, source: &Source, id: &str) -> Result<Vec<Mount>> {
    let image = leased.snapshot_parent(&source.container.snapshot_key).await?;
    let image = image.ok_or_else(|| Error::NotFound("its snapshot is gone".into()))?;
    let mounts = leased.prepare_snapshot(id, &image).await?;
    if let Err(error) = leased.create_container(clone_record(source, id)).await {
        let _ = leased.remove_snapshot(id).await;
        return Err(error.into());
    }
    Ok(mounts)
}

/// Returns the source's record with the clone's own ID, hostname and cgroup.
fn clone_record(source: &Source, id: &str) -> Container {
    let mut spec = source.spec.clone();
    spec["hostname"] = json!(format!("{id:.64}"));
    if let Some(path) = spec["linux"]["cgroupsPath"].as_str().filter(|path| !path.is_empty()) {
        let prefix = path.strip_suffix(&source.container.id).map_or_else(|| format!("{path}-"), Into::into);
        spec["linux"]["cgroupsPath"] = json!(prefix + id);
    }
    let mut container = Container {
        id: id.into(),
        snapshot_key: id.into(),
        sandbox: String::new(),
        created_at: None,
        updated_at: None,
        ..source.container.clone()
    };
    spec::write(&mut container, &spec);
    container
}

async fn start_task(source: &Source, id: &str, mounts: Vec<Mount>) -> Result<()> {
    let pid = source.containerd.create_task(id, mounts).await?;
    let network =
        source.container.extensions.contains_key(CNI_EXTENSION).then(Network::of_ctr).transpose()?;
    let cni_id = format!("{}-{id}", source.namespace);
    if let Some(network) = &network {
        network.add(&cni_id, pid)?;
    }
    let started = source.containerd.start_task(id).await;
    if let (Err(_), Some(network)) = (&started, network) {
        network.delete(&cni_id, Some(pid));
    }
    Ok(started?)
}
