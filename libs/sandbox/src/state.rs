//! The state of a sandbox. Each state owns exactly the resources that exist in it.
//!
//! ```text
//!               Create                 Start               Pause, standby
//!   Absent ──┬─────────> Created ───────────────> Running ───────────────> Suspended
//!     ^      │                                     ^  │ │ <───────────────   │  │
//!     │      │ Create from a snapshot     restore  │  │ │   Resume, wake     │  │
//!     │      └─────────> Pending ──────────────────┘  │ │                    │  │
//!     │                     ^      rollback, reset    │ │                    │  │
//!     │                     └─────────────────────────┴─│────────────────────┘  │
//!     │  Delete                                         v                       │
//!     └───────────────────────────────────────────── Stopped <──────────────────┘
//! ```
//!
//! A new task waits in `Pending` for Start. A rollback or a reset restores its guest at once.
//!
//! Every arrow is a transition, during which the state is `Changing` and the transition owns the resources. Any state
//! with resources can go to `Stopped`, by an exit, a kill, or a failure that the guest does not survive. A suspend
//! that fails returns to `Running`, and a wake that fails before the guest has run returns to `Suspended`.

use tokio::time::Instant;

use crate::backend::{Backend, GuestRef, RestorePlan, SuspendedVm};
use crate::containers::Containers;
use crate::env::Env;
use crate::error::{Error, Result};
use crate::request::Response;
use crate::standby::IdleTracker;
use crate::status::Phase;
use crate::task::BoxFuture;
use crate::vm::Limited;

pub(crate) enum State<B: Backend> {
    /// The sandbox has no task.
    Absent,
    /// The guest runs, and the init process waits for Start.
    Created { host: B, guest: B::Guest },
    /// There is no guest yet, and `plan` will start one.
    Pending { host: B, plan: RestorePlan<B>, vm: SuspendedVm },
    /// The init process runs. There is an idle tracker if the sandbox goes into standby by itself.
    Running { host: B, guest: B::Guest, idle: Option<IdleTracker> },
    /// The guest is only a snapshot.
    Suspended { host: B, vm: SuspendedVm, reason: SuspendReason },
    /// A transition owns the resources and the containers. It gives them back with the next state.
    Changing { job: BoxFuture<(Parts<B>, Result<Response>)>, shown_as: Phase },
    /// Every process has exited. The resources are released by a transition of their own, so that clients learn of
    /// the exit without waiting for that.
    Stopped { unreleased: Option<(B, Option<B::Guest>)> },
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum SuspendReason {
    /// Only Resume wakes the guest.
    Paused,
    /// The guest is woken by a packet, by any activity after `since`, and at `wake_at`, when one of its timers falls
    /// due. After a wake has failed, packets are ignored until `backoff_until`.
    Standby { since: Instant, wake_at: Option<Instant>, backoff_until: Option<Instant> },
}

/// All that a transition works on.
pub(crate) struct Parts<B: Backend> {
    pub env: Env,
    pub state: State<B>,
    pub containers: Containers,
}

impl<B: Backend> State<B> {
    /// Returns the `Running` state, with an idle time that begins now.
    pub fn running(host: B, guest: B::Guest) -> Self {
        let schedule = host.schedule();
        let idle =
            schedule.standby_after.map(|after| IdleTracker::new(after, schedule.idle_cpu, Instant::now()));
        Self::Running { host, guest, idle }
    }

    pub fn phase(&self) -> Phase {
        match self {
            Self::Absent => Phase::Absent,
            Self::Created { .. } => Phase::Created,
            Self::Pending { .. } => Phase::Pending,
            Self::Running { .. } => Phase::Running,
            Self::Suspended { reason: SuspendReason::Paused, .. } => Phase::Paused,
            Self::Suspended { reason: SuspendReason::Standby { .. }, .. } => Phase::Standby,
            Self::Changing { shown_as, .. } => *shown_as,
            Self::Stopped { .. } => Phase::Stopped,
        }
    }

    pub fn is_changing(&self) -> bool {
        matches!(self, Self::Changing { .. })
    }

    pub fn has_running_guest(&self) -> bool {
        matches!(self, Self::Created { .. } | Self::Running { .. })
    }

    /// If there is a running guest, starts to limit the rates of these devices, and to lift the limits of the others.
    pub fn limit_rates(&self, limited: Limited) {
        if let Self::Created { guest, .. } | Self::Running { guest, .. } = self {
            B::limit_rates(guest, limited);
        }
    }

    /// Moves the state out. The caller must put the next state in its place.
    pub fn take(&mut self) -> Self {
        std::mem::replace(self, Self::Absent)
    }

    /// Borrows the resources. This fails if the task has stopped.
    pub fn resources(&mut self) -> Result<(&mut B, GuestRef<'_, B>)> {
        match self {
            Self::Created { host, guest } | Self::Running { host, guest, .. } => {
                Ok((host, GuestRef::Running(guest)))
            }
            Self::Pending { host, vm, .. } | Self::Suspended { host, vm, .. } => {
                Ok((host, GuestRef::Suspended(vm)))
            }
            Self::Absent | Self::Changing { .. } | Self::Stopped { .. } => Err(Error::finished()),
        }
    }

    /// Moves the resources out, and the caller must then put the next state in place. If the task has stopped, this
    /// fails and changes nothing.
    pub fn take_resources(&mut self) -> Result<(B, Option<B::Guest>)> {
        match self.take() {
            Self::Created { host, guest } | Self::Running { host, guest, .. } => Ok((host, Some(guest))),
            Self::Pending { host, .. } | Self::Suspended { host, .. } => Ok((host, None)),
            other => {
                *self = other;
                Err(Error::finished())
            }
        }
    }

    /// Begins the idle time anew, if the sandbox is running.
    pub fn restart_idle_time(&mut self) {
        if let Self::Running { idle: Some(idle), .. } = self {
            idle.restart(Instant::now());
        }
    }
}
