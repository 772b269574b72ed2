//! Keeps a running guest's wall clock in step with the host's.

use std::io;
use std::os::fd::OwnedFd;
use std::time::{Duration, SystemTime};

use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create, timerfd_settime,
};
use smolder_proto::AdjustClock;
use smolder_proto::request::Kind;
use tokio::io::unix::AsyncFd;

use crate::agent::AgentClient;
use crate::error::Result;
use crate::host::awaitable;

/// NTP changes the rate of the host's clock by at most 0.05%, so a guest drifts by at most 15 ms in this time.
const CHECK_INTERVAL: Duration = Duration::from_secs(30);

/// Says when to compare the clocks: at regular intervals, and whenever the host's clock has been set.
pub struct ClockTimer(AsyncFd<OwnedFd>);

impl ClockTimer {
    pub fn start() -> io::Result<Self> {
        let flags = TimerfdFlags::NONBLOCK | TimerfdFlags::CLOEXEC;
        let timer = Self(awaitable(timerfd_create(TimerfdClockId::Realtime, flags)?)?);
        timer.arm()?;
        Ok(timer)
    }

    /// Waits until the next check is due. No check is lost if the future is dropped.
    pub async fn due(&self) -> io::Result<()> {
        self.0.readable().await?.clear_ready();
        // The read fails with ECANCELED if the host's clock was set, and that too makes a check due.
        let _ = rustix::io::read(&self.0, &mut [0; 8]);
        self.arm()
    }

    fn arm(&self) -> io::Result<()> {
        let it_value = (host_time() + CHECK_INTERVAL).try_into().map_err(io::Error::other)?;
        let flags = TimerfdTimerFlags::ABSTIME | TimerfdTimerFlags::CANCEL_ON_SET;
        match timerfd_settime(&self.0, flags, &Itimerspec { it_interval: Timespec::default(), it_value }) {
            // The timer is armed even if the host's clock has been set again since the read.
            Ok(_) | Err(rustix::io::Errno::CANCELED) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }
}

/// Reads the guest's clock, and corrects it if it is certain to differ from the host's.
pub async fn synchronize(agent: AgentClient) -> Result<()> {
    let before = host_time();
    let guest = agent.read_clock().await?;
    match correction(before, guest, host_time()) {
        Some(nanos) => agent.execute(Kind::AdjustClock(AdjustClock { nanos })).await,
        None => Ok(()),
    }
}

/// Returns the smallest change that puts the guest's reading between the host's two. A slow answer can therefore never
/// make a clock worse.
fn correction(before: Duration, guest: Duration, after: Duration) -> Option<i64> {
    let nanos = |time: Duration| i64::try_from(time.as_nanos()).ok();
    let nearest = (before <= after).then(|| guest.clamp(before, after))?;
    nanos(nearest)?.checked_sub(nanos(guest)?).filter(|&change| change != 0)
}

fn host_time() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_certain_part_of_an_error_is_corrected() {
        let correct = |times: [u64; 3]| {
            let [before, guest, after] = times.map(Duration::from_nanos);
            correction(before, guest, after)
        };
        assert_eq!(correct([100, 150, 900]), None);
        assert_eq!(correct([100, 70, 900]), Some(30));
        assert_eq!(correct([100, 950, 900]), Some(-50));
        assert_eq!(correct([900, 70, 100]), None);
        assert_eq!(correct([100, u64::MAX, 900]), None);
    }
}
