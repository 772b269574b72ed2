//! The work that an idle guest is waiting to do, which a standby must not hold up.

use std::time::Duration;

use smolder_config::Timers;
use smolder_proto::FindPendingWork;
use tokio::time::Instant;

use crate::activity::{AwakeReason, WakeReason};
use crate::agent::AgentClient;
use crate::error::Result;

/// A sleep that a timer would end sooner than this is not worth its cost.
const MIN_SLEEP: Duration = Duration::from_secs(10);

/// What a guest reports just before a standby.
#[derive(Default)]
pub(crate) struct PendingWork {
    is_held: bool,
    next_timer: Option<Instant>,
}

impl PendingWork {
    /// Asks the guest. `timers` decides whether its timers count.
    pub async fn find(agent: &AgentClient, timers: Timers, has_attached_client: bool) -> Result<Self> {
        if !agent.speaks_version_6() {
            return Ok(Self::default());
        }
        let request = FindPendingWork {
            timers_if_connected: timers == Timers::Connected,
            timers_always: timers == Timers::Always,
            has_attached_client,
        };
        let found = agent.find_pending_work(request).await?;
        // The guest is not trusted to keep to `smolder.standby.timers=never`.
        let millis = found.next_timer_millis.filter(|_| timers != Timers::Never);
        let next_timer = millis.and_then(|millis| Instant::now().checked_add(Duration::from_millis(millis)));
        Ok(Self { is_held: found.is_held, next_timer })
    }

    /// Returns why an idle sandbox must not go into standby by itself, if it must not.
    pub fn reason_to_stay_awake(&self) -> Option<AwakeReason> {
        if self.is_held {
            return Some(AwakeReason::Hold);
        }
        let is_soon = self.next_timer.is_some_and(|due| due < Instant::now() + MIN_SLEEP);
        is_soon.then_some(AwakeReason::Activity(WakeReason::Timer))
    }

    /// Returns when a sandbox that goes into standby now must be woken.
    pub fn wake_at(&self) -> Option<Instant> {
        self.next_timer
    }
}
