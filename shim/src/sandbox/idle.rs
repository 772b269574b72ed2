//! Decides from samples when a running sandbox has been idle for long enough. This file has no effects.

use std::time::Duration;

use tokio::time::Instant;

#[derive(Clone, Copy)]
pub struct Sample {
    pub at: Instant,
    /// The CPU time that the container has used or been denied by its quota, and its waits for bind mounts.
    pub cpu: Duration,
    /// Bytes written to attached clients.
    pub output: u64,
    /// Of any traffic, input, signal or exec.
    pub last_activity: Option<Instant>,
}

impl Sample {
    /// Whether the container used more than `percent` of one CPU for `span`, since `earlier`.
    pub fn exceeds(&self, earlier: &Self, percent: u8, span: Duration) -> bool {
        self.cpu.saturating_sub(earlier.cpu) > span * percent.into() / 100
    }
}

pub struct Idleness {
    after: Duration,
    percent: u8,
    since: Instant,
    looked: Instant,
    /// The first sample since then, and the latest.
    samples: Option<[Sample; 2]>,
}

impl Idleness {
    pub fn new(after: Duration, percent: u8, now: Instant) -> Self {
        Self { after, percent, since: now, looked: now, samples: None }
    }

    pub fn restart(&mut self, now: Instant) {
        *self = Self::new(self.after, self.percent, now);
    }

    pub fn next_look(&self) -> Instant {
        self.looked + (self.after / 8).clamp(Duration::from_millis(100), Duration::from_secs(2))
    }

    /// Returns whether it is time to sleep. CPU use is judged over the whole time, so that a timer's
    /// brief ticks do not count, and over the last moment, so that work which has just begun does.
    pub fn observe(&mut self, sample: Sample) -> bool {
        self.looked = sample.at;
        self.since = self.since.max(sample.last_activity.unwrap_or(self.since));
        let Some([mut first, last]) = self.samples else {
            self.samples = Some([sample; 2]);
            return false;
        };
        let span = self.after.max(sample.at - first.at);
        if sample.output != last.output || sample.exceeds(&first, self.percent, span) {
            (self.since, first) = (sample.at, sample);
        } else if self.since > last.at {
            first = last;
        }
        self.samples = Some([first, sample]);
        sample.at - self.since >= self.after && !sample.exceeds(&last, self.percent, sample.at - last.at)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The second at which a sandbox with 16 s and 5% sleeps, given what it does in each two seconds.
    fn sleeps_at(behaviour: impl Fn(u64, &mut Sample)) -> Option<u64> {
        let start = Instant::now();
        let mut idleness = Idleness::new(Duration::from_secs(16), 5, start);
        let mut sample = Sample { at: start, cpu: Duration::ZERO, output: 0, last_activity: None };
        (0..500).find_map(|_| {
            sample.at = idleness.next_look();
            let second = (sample.at - start).as_secs();
            behaviour(second, &mut sample);
            idleness.observe(sample).then_some(second)
        })
    }

    fn burn(sample: &mut Sample, millis: u64) {
        sample.cpu += Duration::from_millis(millis);
    }

    #[test]
    fn the_time_counts_from_the_last_sign_of_life() {
        assert_eq!(sleeps_at(|_, _| {}), Some(16));
        assert_eq!(sleeps_at(|second, sample| sample.output = second.min(30)), Some(46));
        assert_eq!(sleeps_at(|second, sample| burn(sample, if second <= 30 { 2000 } else { 0 })), Some(46));
        let traffic = |second, sample: &mut Sample| {
            sample.last_activity = sample.last_activity.max((second <= 30).then_some(sample.at))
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
