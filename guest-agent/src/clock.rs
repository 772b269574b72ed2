//! The guest's wall clock, which the shim keeps in step with the host's.

use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use rustix::time::{ClockId, clock_settime};

use crate::sys;

/// A larger error is corrected at once, and a smaller one gradually. NTP has the same threshold.
const STEP_THRESHOLD: Duration = Duration::from_millis(128);
/// If a wake finds the clock further behind than this, the guest's clocks have stood still while it slept.
const MAX_WAKE_LAG: Duration = Duration::from_secs(5);

/// What the agent has learned of the guest's clocks.
#[derive(Default)]
pub struct Clock {
    has_been_set: bool,
    stops_in_sleep: bool,
}

impl Clock {
    /// Sets the wall clock at a wake.
    pub fn set(&mut self, unix_nanos: u64) -> Result<()> {
        let time = Duration::from_nanos(unix_nanos);
        self.stops_in_sleep |= self.has_been_set && time.saturating_sub(now()) > MAX_WAKE_LAG;
        self.has_been_set = true;
        set_time(time)
    }

    /// Returns whether a sleep has been seen to delay the guest's timers by its own length.
    pub fn stops_in_sleep(&self) -> bool {
        self.stops_in_sleep
    }
}

/// Returns the time since the Unix epoch.
pub fn now() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

/// Moves the wall clock forward by `nanos`, or back if that is negative.
pub fn adjust(nanos: i64) -> Result<()> {
    let error = Duration::from_nanos(nanos.unsigned_abs());
    if error < STEP_THRESHOLD {
        return sys::slew_clock(nanos / 1000).context("cannot adjust the clock");
    }
    set_time(if nanos > 0 { now() + error } else { now().saturating_sub(error) })
}

fn set_time(time: Duration) -> Result<()> {
    clock_settime(ClockId::Realtime, time.try_into()?).context("cannot set the clock")
}
