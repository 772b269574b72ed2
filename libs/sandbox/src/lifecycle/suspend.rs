//! Suspends and wakes a guest. A pause and a standby are the same suspend. They differ in what containerd is told,
//! and in what wakes the guest.

use std::time::Duration;

use smolder_config::Timers;
use tokio::time::Instant;

use super::restore::wake_guest;
use super::{save, stop};
use crate::activity::WakeReason;
use crate::agent::Positions;
use crate::backend::{Backend, SuspendedVm};
use crate::error::{Error, Result, VmError};
use crate::frontend::TaskEvent;
use crate::id::ContainerId;
use crate::log::Operation;
use crate::standby::{self, Observation, PendingWork};
use crate::state::{Parts, State, SuspendReason};
use crate::status::Phase;

/// After a wake has failed, packets do not cause another attempt for this long.
const WAKE_BACKOFF: Duration = Duration::from_secs(1);
/// After a wake or a search for timers has failed, the next wake for a timer comes this much later.
const TIMER_BACKOFF: Duration = Duration::from_secs(30);

pub(super) async fn pause<B: Backend>(parts: &mut Parts<B>) -> Result<()> {
    let log = Operation::begin("pause", "request");
    let paused = match &mut parts.state {
        State::Suspended { reason, .. } => {
            *reason = SuspendReason::Paused;
            Ok(())
        }
        _ => suspend(parts, SuspendReason::Paused, "pause").await,
    };
    log.end(paused)?;
    save::save_at_pause(parts).await;
    parts.env.publish(&ContainerId::Sandbox, TaskEvent::Paused);
    Ok(())
}

pub(super) async fn standby_on_request<B: Backend>(parts: &mut Parts<B>) -> Result<()> {
    let (host, _) = parts.state.resources()?;
    let observation =
        parts.env.cancellation.run(standby::wait_until_idle(host, &mut parts.containers)).await?;
    // A guest with no memory left cannot search, and the client still wants it to sleep. The sandbox then wakes
    // soon, because a peer may be waiting for a timer.
    let wake_at = match find_pending_work(parts).await {
        Err(Error::Guest(cause)) => {
            tracing::warn!("cannot find the sandbox's next timer: {cause}");
            let timers = parts.state.resources()?.0.schedule().timers;
            (timers != Timers::Never).then(|| Instant::now() + TIMER_BACKOFF)
        }
        pending => pending?.wake_at(),
    };
    standby(parts, "request", observation, wake_at).await
}

/// Puts a sandbox that has been found idle into standby, unless the guest has work coming that keeps it awake.
pub(super) async fn standby_when_idle<B: Backend>(
    parts: &mut Parts<B>,
    observation: Observation,
) -> Result<()> {
    let pending = find_pending_work(parts).await;
    let pending = pending.inspect_err(|error| {
        tracing::warn!("cannot tell whether the sandbox is idle: {error}");
        parts.state.restart_idle_time();
    })?;
    let Some(reason) = pending.reason_to_stay_awake() else {
        return standby(parts, "idle", observation, pending.wake_at()).await;
    };
    if let State::Running { idle: Some(idle), .. } = &mut parts.state {
        idle.keep_awake(reason, Instant::now());
    }
    Ok(())
}

async fn find_pending_work<B: Backend>(parts: &mut Parts<B>) -> Result<PendingWork> {
    let timers = parts.state.resources()?.0.schedule().timers;
    let is_attached = parts.containers.client_activity().is_attached;
    parts.env.cancellation.run(PendingWork::find(parts.containers.agent(), timers, is_attached)).await
}

/// Goes into standby, and arranges to wake again at once if anything has arrived since `observation`.
async fn standby<B: Backend>(
    parts: &mut Parts<B>,
    cause: &'static str,
    observation: Observation,
    wake_at: Option<Instant>,
) -> Result<()> {
    let log = Operation::begin("standby", cause);
    let reason = SuspendReason::Standby { since: observation.at, wake_at, backoff_until: None };
    log.end(suspend(parts, reason, "go into standby").await)?;
    let traffic = parts.state.resources()?.0.traffic().await;
    if !traffic.is_ok_and(|traffic| traffic.received_bytes == observation.received_bytes) {
        WakeReason::Packet.report(&parts.env.activity);
    } else if parts.containers.has_unreported_exit() {
        WakeReason::Exit.report(&parts.env.activity);
    }
    Ok(())
}

/// Suspends a running guest for an operation that wakes it again. If that wake fails, the sandbox is in standby.
pub(super) async fn suspend_briefly<B: Backend>(
    parts: &mut Parts<B>,
    cause: &'static str,
    action: &str,
) -> Result<()> {
    let log = Operation::begin("standby", cause);
    log.end(
        suspend(
            parts,
            SuspendReason::Standby { since: Instant::now(), wake_at: None, backoff_until: None },
            action,
        )
        .await,
    )
}

/// The VM is ended only once its snapshot is durable, so a failure normally leaves the task running.
async fn suspend<B: Backend>(parts: &mut Parts<B>, reason: SuspendReason, action: &str) -> Result<()> {
    let (mut host, guest) = match parts.state.take() {
        State::Running { host, guest, .. } => (host, guest),
        other => {
            parts.state = other;
            return Err(Error::finished());
        }
    };
    let Err((guest, error)) = host.suspend(&mut parts.containers, guest).await else {
        parts.state = State::Suspended { host, vm: SuspendedVm::default(), reason };
        parts.env.status.update(|status| {
            status.suspends += 1;
            status.failure.clear();
        });
        return Ok(());
    };
    parts.state = State::running(host, guest);
    match error {
        VmError::Recoverable(error) => {
            let failure = format!("cannot {action}, so the task is still running: {error}");
            parts.env.status.update(|status| status.failure.clone_from(&failure));
            Err(if error.is_disk_full() { Error::DiskFull(failure) } else { Error::Transition(failure) })
        }
        VmError::Fatal(error) => Err(stop::abort(parts, action, error).await),
    }
}

pub(super) async fn wake<B: Backend>(parts: &mut Parts<B>, reason: WakeReason) -> Result<()> {
    let was_paused = parts.state.phase() == Phase::Paused;
    parts.state.resources()?;
    let log = Operation::begin("wake", reason.name());
    let woken = log.end(wake_guest(parts, reason, Positions::new()).await);
    if parts.state.has_running_guest() {
        // The packet, input or signal that woke the guest reaches it only now, so the activity is recorded again
        // with the present time.
        if !matches!(reason, WakeReason::Request | WakeReason::Resume) {
            reason.report(&parts.env.activity);
        }
        if was_paused {
            parts.env.publish(&ContainerId::Sandbox, TaskEvent::Resumed);
        }
    }
    woken
}

/// Wakes the guest when no caller waits for it. If the wake fails, the packets and the activity that caused it are
/// discarded, so that they do not cause another attempt.
pub(super) async fn wake_on_activity<B: Backend>(parts: &mut Parts<B>, reason: WakeReason) -> Result<()> {
    let began_at = Instant::now();
    let woken = wake(parts, reason).await;
    if let State::Suspended { host, reason, .. } = &mut parts.state {
        host.drop_held_packets();
        let now = Instant::now();
        let wake_at = match *reason {
            SuspendReason::Standby { wake_at, .. } => wake_at.map(|due| due.max(now + TIMER_BACKOFF)),
            SuspendReason::Paused => None,
        };
        *reason =
            SuspendReason::Standby { since: began_at, wake_at, backoff_until: Some(now + WAKE_BACKOFF) };
    }
    woken
}
