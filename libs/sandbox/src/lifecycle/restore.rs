//! The one way in which a sandbox gets a running guest. Boot, reset, wake, recovery, clone and rollback differ only
//! in their [`RestorePlan`].

use smolder_store::time::now_millis;

use super::stop::{self, Stop};
use crate::activity::WakeReason;
use crate::agent::Positions;
use crate::backend::{Backend, RestorePlan, Restored};
use crate::error::{Error, Result, VmError};
use crate::state::{Parts, State, SuspendReason};
use crate::status::WakeInfo;
use crate::time::Timings;

/// Restores the guest of a `Pending` or `Suspended` sandbox. After a failure the sandbox is still `Pending` or
/// `Suspended`.
///
/// Returns the timings, and the error of a guest that is running but is late to answer.
pub(super) async fn restore<B: Backend>(
    parts: &mut Parts<B>,
    positions: Positions,
) -> Result<(Timings, Option<Error>), VmError> {
    let (host, plan, vm) = match &mut parts.state {
        State::Pending { host, plan, vm } => (host, std::mem::replace(plan, RestorePlan::Wake), vm),
        State::Suspended { host, vm, .. } => (host, RestorePlan::Wake, vm),
        _ => return Err(Error::finished().into()),
    };
    let awaits_start = matches!(plan, RestorePlan::Boot);
    let Restored { guest, timings, late } =
        host.restore(&mut parts.containers, plan, positions, &mut vm.deferred).await?;
    let (host, _) = parts.state.take_resources()?;
    parts.state = if awaits_start { State::Created { host, guest } } else { State::running(host, guest) };
    Ok((timings, late))
}

/// Restores a guest that has run before, and publishes that as a wake.
///
/// If a suspended guest's snapshot does not load, the snapshot is kept and the task stays as it was. Any other
/// failure ends the task, because its streams and its network are half handed over to the new guest by then.
pub(super) async fn wake_guest<B: Backend>(
    parts: &mut Parts<B>,
    reason: WakeReason,
    positions: Positions,
) -> Result<()> {
    let (action, outcome_of_failure) = match &parts.state {
        State::Suspended { reason: SuspendReason::Paused, .. } => ("resume", "the task is still paused"),
        State::Suspended { .. } => ("wake", "the task is still in standby"),
        State::Pending { plan: RestorePlan::Rollback(_), .. } => ("roll back", "the task has been killed"),
        State::Pending { plan: RestorePlan::Recover, .. } => {
            ("continue the container where it slept", "its snapshot is kept")
        }
        State::Pending { .. } => ("start from the checkpoint", "the task has been killed"),
        _ => return Err(Error::finished()),
    };
    let unix_millis = now_millis();
    match restore(parts, positions).await {
        Ok((timings, late)) => {
            let wake = WakeInfo { reason, unix_millis, steps: timings.into_steps() };
            parts.env.status.update(|status| {
                status.wakes += 1;
                status.last_wake = Some(wake);
                status.failure.clear();
            });
            late.map_or(Ok(()), |error| Err(Error::Transition(format!("the task is waking, but {error}"))))
        }
        Err(VmError::Recoverable(error)) => {
            let failure = format!("cannot {action}, so {outcome_of_failure}: {error}");
            parts.env.status.update(|status| status.failure.clone_from(&failure));
            if let State::Pending { .. } = parts.state {
                stop::stop(parts, Stop::Lost(failure.clone())).await;
            }
            Err(Error::Transition(failure))
        }
        Err(VmError::Fatal(error)) => Err(stop::abort(parts, action, error).await),
    }
}
