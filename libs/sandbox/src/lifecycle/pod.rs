//! Adds and stops the containers of a pod.
//!
//! The VM goes on whatever becomes of a pod container. Kubernetes never starts a container twice, so a pod
//! container's files are not saved when it stops. The exception is a pod with `smolder.resume`, which
//! [`resume`](super::resume) handles.

use smolder_proto::Remove;
use smolder_proto::request::Kind;

use crate::backend::Backend;
use crate::containers::Container;
use crate::error::{Error, Result};
use crate::id::ContainerId;
use crate::log::Operation;
use crate::state::Parts;
use crate::status::{KILLED, METRIC_FILES};

pub(super) async fn add_container<B: Backend>(
    parts: &mut Parts<B>,
    id: &ContainerId,
    container: Container,
) -> Result<()> {
    let (host, mut guest) = parts.state.resources()?;
    let guest = guest.running().ok_or_else(Error::finished)?;
    let log = Operation::begin("create", "request").container(id);
    let added =
        parts.env.cancellation.run(host.add_container(&mut parts.containers, guest, id, container)).await;
    if added.is_err() && parts.containers.get(id).is_some() {
        release(parts, id).await;
        parts.containers.remove(id).await;
    }
    log.end(added)
}

/// Stops a pod container, unless it has stopped or been deleted already.
pub(super) async fn stop_container<B: Backend>(parts: &mut Parts<B>, id: &ContainerId, status: u32) {
    let Some(container) = parts.containers.get(id).filter(|container| !container.has_stopped()) else {
        return;
    };
    let was_killed = container.deadlines.kill.is_some();
    let log = Operation::begin("exit", if was_killed { "kill" } else { "process" }).container(id);
    // containerd may hear of an exit before the OOM kill that caused it, and then looks at the container's statistics.
    if status == KILLED && !was_killed && parts.state.has_running_guest() {
        let stats = parts.env.cancellation.run(container.agent.stats(&METRIC_FILES, false)).await;
        if let Ok(stats) = stats {
            parts.containers.record_stats(&parts.env.status, id, stats);
        }
    }
    if let Ok((host, _)) = parts.state.resources() {
        host.note_exit(&parts.containers, id, status).await;
    }
    release(parts, id).await;
    parts.containers[id].processes.stop_all(status).await;
    parts.state.restart_idle_time();
    log.exit_status(status).succeeded();
}

/// Has the guest forget the container, unless it is held, and releases what the container has on the host.
pub(super) async fn release<B: Backend>(parts: &mut Parts<B>, id: &ContainerId) {
    if let Ok((host, mut guest)) = parts.state.resources() {
        if !parts.containers[id].is_held {
            guest.send(&parts.containers[id].agent, Kind::Remove(Remove {}));
        }
        host.release_container(&mut parts.containers, id, guest.running()).await;
    }
}
