//! Replaces the guest of a running task, for a rollback or a reset. The task keeps its PID, streams and network.
//!
//! Everything that can be refused is refused while the old guest is unharmed. A failure after that ends the task.

use super::restore::{restore, wake_guest};
use super::stop;
use crate::activity::WakeReason;
use crate::agent::Positions;
use crate::backend::{Backend, RestorePlan, SuspendedVm};
use crate::error::{Error, Result, VmError};
use crate::log::Operation;
use crate::request::RollbackReport;
use crate::state::{Parts, State};

pub(super) async fn roll_back<B: Backend>(
    parts: &mut Parts<B>,
    name: &str,
    checkpoint: B::Checkpoint,
) -> Result<RollbackReport> {
    let log = Operation::begin("rollback", "request").checkpoint(name);
    log.end(replace_with_checkpoint(parts, checkpoint, false).await)
}

/// Starts a pod's container as a clone of a checkpoint. A pod needs a guest before its container is known, so the pod
/// has booted from a template and is rolled back now.
pub(super) async fn start_from<B: Backend>(parts: &mut Parts<B>, checkpoint: B::Checkpoint) -> Result<()> {
    replace_with_checkpoint(parts, checkpoint, true).await.map(drop)
}

pub(super) async fn reset<B: Backend>(parts: &mut Parts<B>) -> Result<()> {
    let log = Operation::begin("reset", "request");
    log.end(replace_with_template(parts).await)
}

async fn replace_with_checkpoint<B: Backend>(
    parts: &mut Parts<B>,
    checkpoint: B::Checkpoint,
    inherits_gates: bool,
) -> Result<RollbackReport> {
    let (host, mut guest) = parts.state.resources()?;
    let planning = host.plan_rollback(&parts.containers, guest.running(), checkpoint, inherits_gates);
    let (rollback, report) = parts.env.cancellation.run(planning).await?;
    let positions = discard_guest(parts, RestorePlan::Rollback(Box::new(rollback)), "roll back").await?;
    wake_guest(parts, WakeReason::Rollback, positions).await?;
    Ok(report)
}

async fn replace_with_template<B: Backend>(parts: &mut Parts<B>) -> Result<()> {
    let (host, mut guest) = parts.state.resources()?;
    parts.env.cancellation.run(host.plan_reset(&parts.containers, guest.running())).await?;
    let positions = discard_guest(parts, RestorePlan::Reset, "reset it").await?;
    match restore(parts, positions).await {
        Ok(_) => Ok(()),
        Err(VmError::Recoverable(error) | VmError::Fatal(error)) => {
            Err(stop::abort(parts, "reset it", error).await)
        }
    }
}

/// Ends the old guest, and leaves the sandbox `Pending` with `plan`. Returns the positions of the streams.
///
/// If an init process has exited in the meantime, the old guest is kept and this fails. That exit then stops the
/// container in the usual way, and can never be taken for an exit in the new guest.
async fn discard_guest<B: Backend>(
    parts: &mut Parts<B>,
    plan: RestorePlan<B>,
    action: &str,
) -> Result<Positions> {
    let inits =
        parts.containers.living().map(|(_, container)| container.processes.init().guest_id()).collect();
    let positions = parts.containers.agent().detach(inits).await.ok_or_else(Error::finished)?;
    let (mut host, guest) = parts.state.take_resources()?;
    let discarded = host.discard_guest(guest).await;
    parts.state = State::Pending { host, plan, vm: SuspendedVm::default() };
    match discarded {
        Ok(()) => Ok(positions),
        Err(error) => Err(stop::abort(parts, action, error).await),
    }
}
