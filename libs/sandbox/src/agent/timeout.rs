//! Times a guest's answers, without counting the time for which the host has kept the guest from running.

use std::fs;
use std::pin::pin;
use std::time::Duration;

use tokio::time::Instant;

use crate::error::{Error, Result};

/// Most answers come sooner than this, and for those the host's load is not read at all.
const QUICK_ANSWER: Duration = Duration::from_secs(1);
/// A guest can also make its own vCPUs wait, by keeping all of them busy. So a timeout grows to at most this many times its length.
const MAX_STRETCH: u32 = 10;

/// Gives `work` up once the VMM with this PID has had `limit` of time in which it could run. The error then names the work as `step`.
pub async fn with_guest_timeout<T>(
    vmm_pid: u32,
    limit: Duration,
    step: &'static str,
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    with_stretching_timeout(|| longest_wait_for_cpu(vmm_pid), limit, work)
        .await
        .unwrap_or(Err(Error::Timeout(step, limit)))
}

/// `delay` returns a growing total of the time that must not count.
async fn with_stretching_timeout<T>(
    delay: impl Fn() -> Duration,
    limit: Duration,
    work: impl Future<Output = T>,
) -> Option<T> {
    let mut work = pin!(work);
    let mut next_wait = limit.min(QUICK_ANSWER);
    let start = Instant::now();
    let mut first_delay = None;
    while !next_wait.is_zero() {
        if let Ok(result) = tokio::time::timeout(next_wait, &mut work).await {
            return Some(result);
        }
        let delay = delay();
        let excused = delay.saturating_sub(*first_delay.get_or_insert(delay));
        next_wait = limit
            .saturating_add(excused)
            .min(limit.saturating_mul(MAX_STRETCH))
            .saturating_sub(start.elapsed());
    }
    None
}

/// Returns the longest time that one of a process's threads has spent waiting for a CPU, or zero if the kernel does not tell.
fn longest_wait_for_cpu(pid: u32) -> Duration {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let nanos = threads.filter_map(|thread| {
        fs::read_to_string(thread.path().join("schedstat")).ok()?.split(' ').nth(1)?.parse().ok()
    });
    Duration::from_nanos(nanos.max().unwrap_or(0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn only_the_time_in_which_the_guest_could_run_counts() {
        for (starved_share, expected_seconds) in [(0.0, 30), (0.5, 59), (1.0, 300)] {
            let start = Instant::now();
            let delay = || Duration::from_secs(7) + start.elapsed().mul_f64(starved_share);
            assert!(
                with_stretching_timeout(delay, Duration::from_secs(30), std::future::pending::<()>())
                    .await
                    .is_none()
            );
            assert_eq!((start.elapsed() + Duration::from_millis(500)).as_secs(), expected_seconds);
        }
    }
}
