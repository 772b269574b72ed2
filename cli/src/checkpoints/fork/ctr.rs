//! A clone of a container that `ctr` or a program of the user's has made. Its task has no streams.

use anyhow::{Context, Result, ensure};
use serde_json::json;
use smolder_containerd::{Client, Container};
use smolder_vm_snapshot::random_id;

use super::cni::Attachment;
use super::{Source, with_spec};

/// `ctr run --cni` leaves this, and by it `ctr task kill` knows to undo the network.
const CNI: &str = "ctr.cni-containerd.metadata";

/// Returns its ID, which is its name.
pub async fn clone(source: &Source, id: &str) -> Result<String> {
    let containerd = &source.containerd;
    ensure!(containerd.container(id).await?.is_none(), "there is already such a container");
    let mut spec = source.spec.clone();
    spec["hostname"] = json!(format!("{id:.64}"));
    if let Some(path) = spec["linux"]["cgroupsPath"].as_str().filter(|path| !path.is_empty()) {
        let beside = path.strip_suffix(&source.container.id).map_or_else(|| format!("{path}-"), Into::into);
        spec["linux"]["cgroupsPath"] = json!(beside + id);
    }
    let container =
        with_spec(Container { id: id.into(), snapshot_key: id.into(), ..source.container.clone() }, &spec);
    let create = async |leased: &Client| {
        let image =
            leased.snapshot_parent(&source.container.snapshot_key).await?.context("its snapshot is gone")?;
        let mounts = leased.prepare_snapshot(id, &image).await?;
        anyhow::Ok((mounts, leased.create_container(container).await))
    };
    let (mounts, created) = containerd.under_lease(&random_id(), create).await??;
    let is_created = created.is_ok();
    let started = async {
        created?;
        let pid = containerd.create_task(id, mounts).await?;
        let wants_cni = source.container.extensions.contains_key(CNI);
        let network =
            wants_cni.then(|| Attachment::add(format!("{}-{id}", source.namespace), pid)).transpose()?;
        containerd.start_task(id).await.inspect_err(|_| network.iter().for_each(Attachment::delete))?;
        Ok(id.to_owned())
    };
    let started: Result<_> = started.await;
    if started.is_err() {
        if is_created {
            let _ = (containerd.delete_task(id).await, containerd.delete_container(id).await);
        }
        let _ = containerd.remove_snapshot(id).await;
    }
    started
}
