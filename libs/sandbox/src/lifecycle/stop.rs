//! Stops a sandbox, releases its resources, and deletes its tasks.
//!
//! Whatever ends the VM goes through [`stop`]: the init process's exit, a kill, a crash of Firecracker, or a guest that
//! breaks the protocol. A suspended guest's snapshot is given up only if the task was killed on purpose and its files
//! have been saved. Otherwise the snapshot stays, and the container's next task continues it.

use std::time::Duration;

use super::{pod, resume, save};
use crate::backend::{Backend, SaveCause};
use crate::error::Error;
use crate::id::ContainerId;
use crate::log::Operation;
use crate::state::{Parts, State};
use crate::status::{KILLED, Phase};

/// How long to wait for Firecracker to exit after the connection to the guest has failed. Firecracker has usually
/// just died then, and its exit explains more than the connection's error does.
const VMM_EXIT_TIMEOUT: Duration = Duration::from_millis(200);

/// Why a sandbox stops.
pub(crate) enum Stop {
    /// The init process has exited or been killed, and the guest can still be read. `cause` is for the log.
    Exit { status: u32, cause: &'static str },
    /// The guest is of no more use, as the message says.
    Lost(String),
    /// The connection to the guest has failed, as the message says.
    Disconnected(String),
}

/// Takes the sandbox to `Stopped`. The exit is reported only after the container's files have been saved.
pub(super) async fn stop<B: Backend>(parts: &mut Parts<B>, cause: Stop) {
    let Ok((_, mut guest)) = parts.state.resources() else { return };
    let failure = match (cause, guest.running()) {
        (Stop::Exit { status, cause }, _) => {
            let log = Operation::begin("exit", cause).exit_status(status);
            // A pod cannot go on without its sandbox container, and `smolder.ttl` is meant to end it for good.
            if matches!(cause, "process" | "ttl") {
                resume::leave_no_state(parts, cause == "ttl").await;
            } else if parts.containers.is_resumable() {
                Box::pin(resume::save_state(parts)).await;
            }
            save_files(parts).await;
            stop_processes(parts, status).await;
            return log.succeeded();
        }
        (Stop::Disconnected(fault), Some(guest)) => {
            tokio::time::timeout(VMM_EXIT_TIMEOUT, B::guest_exited(guest)).await.unwrap_or(fault)
        }
        (Stop::Lost(failure) | Stop::Disconnected(failure), _) => failure,
    };
    let log = Operation::begin("exit", "failure").exit_status(KILLED);
    parts.env.status.update(|status| status.failure.clone_from(&failure));
    stop_processes(parts, KILLED).await;
    let _ = log.end::<()>(Err(Error::Transition(failure)));
}

/// Stops the sandbox because `action` has failed with `error`, and returns the error for the caller of that action.
pub(super) async fn abort<B: Backend>(parts: &mut Parts<B>, action: &str, error: Error) -> Error {
    let failure = format!("cannot {action}, and the task has been killed: {error}");
    stop(parts, Stop::Lost(failure.clone())).await;
    Error::Transition(failure)
}

async fn save_files<B: Backend>(parts: &mut Parts<B>) {
    if let State::Created { host, guest } | State::Running { host, guest, .. } = &mut parts.state {
        host.prepare_to_end(guest).await;
    }
    // A task that was never started has written nothing, and must leave a previous task's snapshot alone.
    if matches!(parts.state.phase(), Phase::Created | Phase::Pending) {
        return;
    }
    let is_saved = parts.containers.sandbox().boot.is_ephemeral || save::save_at_exit(parts).await;
    if is_saved
        && let State::Suspended { host, .. } = &mut parts.state
        && let Err(error) = host.invalidate_snapshot()
    {
        tracing::error!("{error}");
    }
}

async fn stop_processes<B: Backend>(parts: &mut Parts<B>, status: u32) {
    if let Ok((_, mut guest)) = parts.state.resources()
        && let Some(guest) = guest.running()
    {
        B::kill_guest(guest);
    }
    let _ = save::write_back(parts, SaveCause::Exit).await;
    let Ok((mut host, guest)) = parts.state.take_resources() else { return };
    host.move_directories().await;
    let pod_containers: Vec<_> = parts.containers.living_pod_containers().map(|(id, _)| id.clone()).collect();
    for id in &pod_containers {
        let log = Operation::begin("exit", "sandbox").container(id).exit_status(KILLED);
        host.release_container(&mut parts.containers, id, None).await;
        parts.containers[id].processes.stop_all(KILLED).await;
        log.succeeded();
    }
    // Kubernetes starts the next pod once it has heard of this one's exit.
    host.release_state().await;
    host.end_placeholder().await;
    parts.containers.sandbox_mut().processes.stop_all(status).await;
    parts.state = State::Stopped { unreleased: Some((host, guest)) };
}

pub(super) async fn release<B: Backend>(parts: &mut Parts<B>) {
    if let State::Stopped { unreleased } = &mut parts.state
        && let Some((host, guest)) = unreleased.take()
    {
        parts.containers.sandbox_mut().save_requests = None;
        host.release(guest).await;
    }
}

/// Forgets a container's task. A pod container that was never started is stopped first.
pub(super) async fn delete<B: Backend>(parts: &mut Parts<B>, id: &ContainerId) {
    if let ContainerId::Pod(_) = id {
        pod::stop_container(parts, id, KILLED).await;
    }
    parts.containers.remove(id).await;
    if *id == ContainerId::Sandbox {
        parts.env.frontend.close_control_api();
        parts.state = State::Absent;
    }
}
