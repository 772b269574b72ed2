//! Waits for what can happen to a sandbox in its present state, apart from calls and jobs.

use std::time::{Duration, SystemTime};

use tokio::net::UnixStream;
use tokio::time::Instant;

use crate::activity::{Activity, WakeReason};
use crate::backend::{Backend, HostEvent, Interest};
use crate::containers::Containers;
use crate::error::Result;
use crate::id::ContainerId;
use crate::request::Response;
use crate::state::{Parts, State, SuspendReason};
use crate::status::Phase;
use crate::task::sleep_until;

pub(super) enum Event<B: Backend> {
    /// The transition has finished.
    Changed(Box<Parts<B>>, Result<Response>),
    Host(HostEvent),
    TtlExpired,
    /// A pod container has not exited in time after SIGKILL.
    PodKillExpired(ContainerId),
    IdleSampleDue,
    BackgroundSaveDue,
    /// Something needs the guest, which is in standby.
    Activity(WakeReason),
    /// Packets may wake the guest again, after a wake that failed.
    BackoffEnded,
    SaveRequested(ContainerId, UnixStream),
}

/// What the owner is busy with, which decides which events it waits for.
#[derive(Clone, Copy)]
pub(super) struct Busy {
    /// The task has been sent SIGKILL, so only the guest's exit matters.
    pub is_killing: bool,
    /// A transition is waiting to begin, so no event may ask for another.
    pub has_next_transition: bool,
    pub is_sampling: bool,
    /// When the next background save is due. This is `None` while one is under way.
    pub save_at: Option<Instant>,
}

/// Waits for the next event. No event is lost if the future is dropped.
pub(super) async fn next<B: Backend>(
    state: &mut State<B>,
    containers: &Containers,
    activity: &Activity,
    busy: Busy,
) -> Event<B> {
    if let State::Changing { job, .. } = state {
        let (parts, result) = job.await;
        return Event::Changed(Box::new(parts), result);
    }
    let phase = state.phase();
    let is_free = !busy.is_killing && !busy.has_next_transition;
    let (standby_since, wake_at, backoff_until) = match *state {
        State::Suspended { reason: SuspendReason::Standby { since, wake_at, backoff_until }, .. } => {
            (Some(since), wake_at, backoff_until)
        }
        _ => (None, None, None),
    };
    let sample_at = match state {
        State::Running { idle: Some(idle), .. } if is_free && !busy.is_sampling => {
            Some(idle.next_sample_at())
        }
        _ => None,
    };
    let save_at = busy.save_at.filter(|_| is_free && state.has_running_guest());
    let Ok((host, mut guest)) = state.resources() else { return std::future::pending().await };
    let ttl_at = ttl_deadline(containers).filter(|_| !busy.is_killing && phase != Phase::Pending);
    let pod_kills =
        containers.living_pod_containers().filter_map(|(id, pod)| Some((pod.deadlines.kill?, id)));
    let pod_kill = pod_kills.min().filter(|_| is_free);
    let interest = Interest {
        helpers: !busy.is_killing,
        new_work: is_free && matches!(phase, Phase::Running | Phase::Standby) && backoff_until.is_none(),
    };
    tokio::select! {
        // The guest's own events come last, so that a guest which floods the host with them cannot hold off a timer.
        biased;
        () = sleep_until(ttl_at) => Event::TtlExpired,
        Some(id) = async { let (at, id) = pod_kill?; tokio::time::sleep_until(at).await; Some(id) } => {
            Event::PodKillExpired(id.clone())
        }
        () = sleep_until(sample_at) => Event::IdleSampleDue,
        () = sleep_until(backoff_until) => Event::BackoffEnded,
        // During a kill, the snapshotter's request is not accepted. It waits until the exit has saved the upper.
        (id, snapshotter) = containers.next_save_request(), if !busy.is_killing => Event::SaveRequested(id, snapshotter),
        Some(reason) = async { Some(activity.after(standby_since?).await) }, if is_free => Event::Activity(reason),
        () = sleep_until(wake_at), if is_free => Event::Activity(WakeReason::Timer),
        () = sleep_until(save_at) => Event::BackgroundSaveDue,
        event = host.next_event(guest.running(), interest) => Event::Host(event),
    }
}

fn ttl_deadline(containers: &Containers) -> Option<Instant> {
    let deadline = Duration::from_millis(containers.sandbox().deadlines.ttl_unix_millis?);
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    Instant::now().checked_add(deadline.saturating_sub(now))
}
