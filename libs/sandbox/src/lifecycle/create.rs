//! Creates a sandbox, and starts a container's init process.

use std::time::SystemTime;

use smolder_proto::request::Kind;
use smolder_proto::{Signal, Start};
use smolder_store::time::unix_millis;

use super::restore::{restore, wake_guest};
use super::{pod, replace};
use crate::activity::WakeReason;
use crate::agent::Positions;
use crate::backend::{Backend, RestorePlan, SuspendedVm};
use crate::containers::Container;
use crate::error::{Error, Result, VmError};
use crate::id::{ContainerId, ProcessId};
use crate::log::Operation;
use crate::request::CreateRequest;
use crate::state::{Parts, State};
use crate::status::SandboxStatus;

/// Takes the sandbox from `Absent` to `Created`, or to `Pending` if its guest has run before. A failure leaves it
/// `Absent`, with nothing on the host.
pub(super) async fn create<B: Backend>(parts: &mut Parts<B>, request: Box<CreateRequest>) -> Result<()> {
    let log = Operation::begin("create", "request");
    parts.env.cancellation.reset();
    parts.env.status.update(|status| *status = SandboxStatus::default());
    let created = acquire_and_boot(parts, request).await;
    if created.is_err()
        && let Ok((host, guest)) = parts.state.take_resources()
    {
        parts.containers.sandbox_mut().save_requests = None;
        host.release(guest).await;
        parts.containers.remove(&ContainerId::Sandbox).await;
    }
    log.end(created)
}

async fn acquire_and_boot<B: Backend>(parts: &mut Parts<B>, request: Box<CreateRequest>) -> Result<()> {
    let (host, containers, plan) = B::create(&parts.env, request).await?;
    // A guest that has run before is not restored until Start, because restoring it lets its processes run.
    let boots_now = matches!(plan, RestorePlan::Boot);
    parts.containers = containers;
    parts.state = State::Pending { host, plan, vm: SuspendedVm::default() };
    if boots_now {
        let booted = restore(parts, Positions::new()).await;
        booted.map_err(|(VmError::Recoverable(error) | VmError::Fatal(error))| error)?;
    }
    let (host, _) = parts.state.resources()?;
    host.finish_create(&mut parts.containers).await
}

/// Lets a container's init process run. A pod container with a `checkpoint` is restored from that checkpoint
/// instead.
pub(super) async fn start<B: Backend>(
    parts: &mut Parts<B>,
    id: &ContainerId,
    checkpoint: Option<B::Checkpoint>,
) -> Result<()> {
    let cause = match (&parts.state, &checkpoint) {
        (State::Pending { plan: RestorePlan::Recover, .. }, _) => "recovery",
        (State::Pending { .. }, _) if parts.containers.is_resumable() => "state",
        (State::Pending { .. }, _) | (_, Some(_)) => "clone",
        _ if parts.containers[id].is_held || parts.containers[id].is_skipped => "state",
        _ => "request",
    };
    let log = Operation::begin("start", cause).container(id);
    log.end(start_init(parts, id, checkpoint).await)?;
    if parts.containers[id].is_skipped {
        pod::stop_container(parts, id, 0).await;
        return Ok(());
    }
    // A hook may look at the container, which must be shown as running by then.
    parts.env.status.update(|status| status.phase = parts.state.phase());
    // The container runs whether or not its hooks finish, so a kill that cuts them short is not an error.
    let pid = parts.containers.sandbox().processes.init().pid();
    let hooks = async {
        parts.containers[id].hooks.run_poststart(pid).await;
        Ok(())
    };
    let _ = parts.env.cancellation.run(hooks).await;
    Ok(())
}

async fn start_init<B: Backend>(
    parts: &mut Parts<B>,
    id: &ContainerId,
    checkpoint: Option<B::Checkpoint>,
) -> Result<()> {
    let (host, mut guest) = parts.state.resources()?;
    // `ctr --cni` adds its interface between Create and Start. A pod's network was complete before Create.
    if guest.running().is_some() && !parts.containers.is_pod() {
        host.join_network().await?;
    }
    let stdin = parts.containers[id].processes.init().open_stdin()?;
    let started = match (id, checkpoint) {
        (ContainerId::Sandbox, _) => start_sandbox(parts).await,
        (ContainerId::Pod(_), Some(checkpoint)) => replace::start_from(parts, checkpoint).await,
        (ContainerId::Pod(_), None) if parts.containers[id].is_skipped => Ok(()),
        (ContainerId::Pod(_), None) => {
            WakeReason::Exec.report(&parts.env.activity);
            parts.state.resources()?.0.prepare_start(&mut parts.containers, id).await?;
            start_in_guest(&parts.containers[id]).await
        }
    };
    match &started {
        Ok(()) => parts.containers[id].processes.mark_started(&ProcessId::Init, stdin),
        Err(Error::Timeout(..) | Error::Transition(_)) => kill_late_init(parts, id),
        Err(_) => {}
    }
    started
}

async fn start_sandbox<B: Backend>(parts: &mut Parts<B>) -> Result<()> {
    let is_recovery = matches!(parts.state, State::Pending { plan: RestorePlan::Recover, .. });
    if !parts.containers.sandbox().boot.is_ephemeral {
        parts.containers.sandbox().upper.mark_unsaved(is_recovery)?;
    }
    let ttl = parts.state.resources()?.0.schedule().ttl;
    let deadline = &mut parts.containers.sandbox_mut().deadlines.ttl_unix_millis;
    // A recovered guest keeps the deadline that it had.
    if !is_recovery {
        *deadline = ttl.map(|ttl| unix_millis(SystemTime::now() + ttl));
    }
    parts.env.status.update(|status| status.deadline_unix_millis = *deadline);

    if let State::Pending { .. } = parts.state {
        let positions = parts.containers.agent().detach(Vec::new()).await.unwrap_or_default();
        return wake_guest(parts, WakeReason::Start, positions).await;
    }
    start_in_guest(parts.containers.sandbox()).await?;
    parts.state = match parts.state.take() {
        State::Created { host, guest } => State::running(host, guest),
        other => other,
    };
    Ok(())
}

async fn start_in_guest(container: &Container) -> Result<()> {
    container.agent.execute(Kind::Start(Start {})).await
}

/// A guest that did not answer in time may still start the process. The client has been told that the start failed,
/// so the process must not stay.
fn kill_late_init<B: Backend>(parts: &Parts<B>, id: &ContainerId) {
    if parts.state.has_running_guest() {
        let container = &parts.containers[id];
        let process = container.processes.init().guest_id();
        container.agent.send(Kind::Signal(Signal { process, signal: libc::SIGKILL, all: false }));
    }
}
