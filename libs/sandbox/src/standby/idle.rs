//! Decides from samples when a running sandbox has been idle for long enough. This module has no side effects.

use std::time::Duration;

use tokio::time::Instant;

use crate::activity::{AwakeReason, WakeReason};

const MIN_SAMPLE_INTERVAL: Duration = Duration::from_millis(100);
const MAX_SAMPLE_INTERVAL: Duration = Duration::from_secs(2);

/// A sandbox's counters at one time.
#[derive(Clone, Copy)]
pub struct Sample {
    pub at: Instant,
    /// The CPU time that the containers have used or been denied by their quotas, and the time for which they have
    /// waited for bind mounts.
    pub cpu: Duration,
    /// The bytes that have been written to attached clients.
    pub output: u64,
    /// The kind and the time of the latest traffic, input, signal or exec.
    pub last_activity: Option<(WakeReason, Instant)>,
}

impl Sample {
    /// Returns whether the CPU time since `earlier` is more than `percent` of `span`.
    pub fn exceeds(&self, earlier: &Self, percent: u8, span: Duration) -> bool {
        self.cpu.saturating_sub(earlier.cpu) > span * percent.into() / 100
    }
}

/// Tracks for how long a sandbox has been idle.
pub struct IdleTracker {
    standby_after: Duration,
    /// A sandbox that uses no more than this percentage of one CPU is idle.
    cpu_percent: u8,
    idle_since: Instant,
    /// What happened at `idle_since`.
    reason: AwakeReason,
    sampled_at: Instant,
    /// The first sample of the present idle time, and the latest sample.
    samples: Option<[Sample; 2]>,
}

impl IdleTracker {
    pub fn new(standby_after: Duration, cpu_percent: u8, now: Instant) -> Self {
        Self {
            standby_after,
            cpu_percent,
            idle_since: now,
            reason: AwakeReason::Start,
            sampled_at: now,
            samples: None,
        }
    }

    /// Begins the idle time anew.
    pub fn restart(&mut self, now: Instant) {
        *self = Self::new(self.standby_after, self.cpu_percent, now);
    }

    /// Begins the idle time anew because of something that the samples do not show.
    pub fn keep_awake(&mut self, reason: AwakeReason, now: Instant) {
        self.restart(now);
        self.reason = reason;
    }

    pub fn reason(&self) -> AwakeReason {
        self.reason
    }

    pub fn next_sample_at(&self) -> Instant {
        self.sampled_at + (self.standby_after / 8).clamp(MIN_SAMPLE_INTERVAL, MAX_SAMPLE_INTERVAL)
    }

    /// Takes the next sample, and returns whether it is time for standby.
    ///
    /// CPU use is judged over the whole idle time, so that a timer's brief ticks do not count as work. It is also
    /// judged since the last sample, so that work which has just begun does count.
    pub fn observe(&mut self, sample: Sample) -> bool {
        self.sampled_at = sample.at;
        if let Some((reason, time)) = sample.last_activity.filter(|&(_, time)| time > self.idle_since) {
            self.idle_since = time;
            self.reason = AwakeReason::Activity(reason);
        }
        let Some([mut first, last]) = self.samples else {
            self.samples = Some([sample; 2]);
            return false;
        };
        let span = self.standby_after.max(sample.at - first.at);
        if sample.output != last.output || sample.exceeds(&first, self.cpu_percent, span) {
            self.idle_since = sample.at;
            self.reason = if sample.output == last.output { AwakeReason::Cpu } else { AwakeReason::Output };
            first = sample;
        } else if self.idle_since > last.at {
            first = last;
        }
        self.samples = Some([first, sample]);
        sample.at - self.idle_since >= self.standby_after
            && !sample.exceeds(&last, self.cpu_percent, sample.at - last.at)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the second at which a sandbox goes into standby, with an idle time of 16 s and a CPU threshold of
    /// 5%. `behaviour` updates the counters every two seconds.
    fn sleeps_at(behaviour: impl Fn(u64, &mut Sample)) -> Option<u64> {
        let start = Instant::now();
        let mut tracker = IdleTracker::new(Duration::from_secs(16), 5, start);
        let mut sample = Sample { at: start, cpu: Duration::ZERO, output: 0, last_activity: None };
        (0..500).find_map(|_| {
            sample.at = tracker.next_sample_at();
            let second = (sample.at - start).as_secs();
            behaviour(second, &mut sample);
            tracker.observe(sample).then_some(second)
        })
    }

    fn burn(sample: &mut Sample, millis: u64) {
        sample.cpu += Duration::from_millis(millis);
    }

    #[test]
    fn the_time_counts_from_the_last_activity() {
        assert_eq!(sleeps_at(|_, _| {}), Some(16));
        assert_eq!(sleeps_at(|second, sample| sample.output = second.min(30)), Some(46));
        assert_eq!(sleeps_at(|second, sample| burn(sample, if second <= 30 { 2000 } else { 0 })), Some(46));
        let traffic = |second, sample: &mut Sample| {
            sample.last_activity =
                (second <= 30).then_some((WakeReason::Packet, sample.at)).or(sample.last_activity)
        };
        assert_eq!(sleeps_at(traffic), Some(46));
    }

    #[test]
    fn ticks_do_not_keep_it_awake_and_work_does() {
        assert_eq!(sleeps_at(|_, sample| burn(sample, 40)), Some(16));
        assert_eq!(sleeps_at(|_, sample| burn(sample, 110)), None);
        assert_eq!(sleeps_at(|second, sample| burn(sample, if second % 10 == 0 { 1000 } else { 0 })), None);
    }

    #[test]
    fn work_that_has_just_begun_is_not_cut_off() {
        assert_eq!(sleeps_at(|second, sample| burn(sample, if second >= 16 { 300 } else { 0 })), None);
    }
}
