//! Ends a pod that has `smolder.resume` in such a way that the next pod can continue it.
//!
//! Kubelet stops a pod's containers one at a time, and then its sandbox. Each container is therefore *held*: the guest keeps it
//! frozen, and containerd is told that it has exited. When the sandbox stops, the whole guest is saved as a *pod state*.

use std::time::Duration;

use smolder_proto::Empty;
use smolder_proto::request::Kind;
use tokio::time::Instant;

use super::{pod, suspend};
use crate::backend::{Backend, GuestRef};
use crate::error::Result;
use crate::id::ContainerId;
use crate::log::Operation;
use crate::state::{Parts, State};
use crate::status::KILLED;

/// How long to wait before a failed save is tried again. The delay grows, because each attempt may fill the disk again.
const MIN_RETRY_DELAY: Duration = Duration::from_secs(5);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(60);

/// Holds a pod container, and reports `status` as its exit. A container that is not running is stopped in the usual way.
pub(super) async fn hold_container<B: Backend>(parts: &mut Parts<B>, id: &ContainerId, status: u32) {
    let is_running =
        parts.containers.get(id).is_some_and(|container| container.processes.init().is_running());
    let Some((_, guest)) = parts.state.resources().ok().filter(|_| is_running) else {
        return pod::stop_container(parts, id, status).await;
    };
    let log = Operation::begin("hold", "kill").container(id).exit_status(status);
    let container = &mut parts.containers[id];
    let hold = || Kind::Hold(Empty {});
    match guest {
        GuestRef::Running(_) => {
            // The container is frozen first, so that its last output reaches its log before its exit is reported.
            let held = container.agent.while_frozen(async { container.agent.execute(hold()).await }).await;
            if let Err(error) = held {
                tracing::warn!("the container is slow to freeze: {error}");
                container.agent.send(hold());
            }
        }
        mut suspended @ GuestRef::Suspended(_) => suspended.send(&container.agent, hold()),
    }
    container.is_held = true;
    pod::release(parts, id).await;
    parts.containers[id].processes.stop_all(status).await;
    log.succeeded();
}

pub(super) async fn save_standby_state<B: Backend>(parts: &mut Parts<B>) {
    if let State::Suspended { host, .. } = &mut parts.state {
        host.save_standby_state(&parts.containers).await;
    }
}

/// Makes sure that no pod continues this one. If its `smolder.ttl` has run out, its last state cannot be recovered either.
pub(super) async fn leave_no_state<B: Backend>(parts: &mut Parts<B>, has_expired: bool) {
    let Ok((host, _)) = parts.state.resources() else { return };
    let left = if has_expired { host.discard_state().await } else { host.revoke_standby_state().await };
    if let Err(error) = left {
        tracing::error!("{error}");
    }
}

/// Holds the containers that still run, and saves the pod state. The sandbox is then suspended, unless that has failed.
pub(super) async fn save_state<B: Backend>(parts: &mut Parts<B>) {
    let living: Vec<_> = parts.containers.living_pod_containers().map(|(id, _)| id.clone()).collect();
    for id in &living {
        hold_container(parts, id, KILLED).await;
    }
    let Ok((host, _)) = parts.state.resources() else { return };
    let Some(time) = host.time_to_save_state() else { return };
    host.move_directories().await;
    // The guest is the only copy of the pod's work, so a failed save is tried again. On a full disk, that goes on until there is room.
    let began_at = Instant::now();
    let mut deadline = began_at + time;
    while let Err(error) = Operation::begin("save-state", "kill").end(suspend_and_save(parts).await) {
        parts.env.status.update(|status| status.failure = format!("cannot save the pod's state: {error}"));
        let retry_at = Instant::now() + (began_at.elapsed() / 10).clamp(MIN_RETRY_DELAY, MAX_RETRY_DELAY);
        if error.is_disk_full() {
            deadline = retry_at + time;
        }
        if parts.state.resources().is_err() || retry_at > deadline {
            return tracing::error!("giving up on saving the pod's state");
        }
        tokio::time::sleep_until(retry_at).await;
    }
    parts.env.status.update(|status| status.failure.clear());
}

async fn suspend_and_save<B: Backend>(parts: &mut Parts<B>) -> Result<()> {
    if parts.state.has_running_guest() {
        suspend::suspend_briefly(parts, "stop", "save the pod's state").await?;
    }
    parts.state.resources()?.0.save_state(&parts.containers).await
}
