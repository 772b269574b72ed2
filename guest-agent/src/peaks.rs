//! Tracks the peak memory use of tmpfs files and of processes.
//!
//! The kernel records only the peak of their sum with its caches, so the agent takes samples: often while
//! the usage changes, and seldom in an idle guest.

use std::time::{Duration, Instant};

use crate::memory;

const MIN_INTERVAL: Duration = Duration::from_millis(250);
const MAX_INTERVAL: Duration = Duration::from_secs(4);

/// The guest's memory use, in bytes.
#[derive(Clone, Copy, Default)]
struct Usage {
    scratch: u64,
    processes: u64,
}

impl Usage {
    fn read(counts_swap: bool) -> Self {
        let keys = ["Shmem:", "AnonPages:", "PageTables:", "SwapTotal:", "SwapFree:"];
        let [shmem, anonymous, page_tables, swap, free_swap] = memory::read_meminfo(keys).unwrap_or_default();
        let processes_kib =
            anonymous + page_tables + if counts_swap { swap.saturating_sub(free_swap) } else { 0 };
        Self { scratch: shmem << 10, processes: processes_kib << 10 }
    }

    fn in_mib(self) -> [u64; 2] {
        [self.scratch >> 20, self.processes >> 20]
    }
}

/// The highest usage that any sample has found, and the schedule of the samples.
pub struct MemoryPeaks {
    peak: Usage,
    last: Usage,
    interval: Duration,
    next_sample: Instant,
    /// Whether processes may use swap. If not, whatever is swapped out is the upper's.
    counts_swap: bool,
}

impl MemoryPeaks {
    pub fn new() -> Self {
        Self {
            peak: Usage::default(),
            last: Usage::default(),
            interval: MIN_INTERVAL,
            next_sample: Instant::now(),
            counts_swap: false,
        }
    }

    pub fn scratch_bytes(&self) -> u64 {
        self.peak.scratch
    }

    pub fn process_bytes(&self) -> u64 {
        self.peak.processes
    }

    pub fn count_swap(&mut self) {
        self.counts_swap = true;
    }

    /// Goes back to frequent samples, because a process is about to start.
    pub fn expect_change(&mut self) {
        self.interval = MIN_INTERVAL;
        self.next_sample = self.next_sample.min(Instant::now() + MIN_INTERVAL);
    }

    pub fn time_to_next_sample(&self) -> Duration {
        self.next_sample.saturating_duration_since(Instant::now())
    }

    /// Takes a sample if one is due, and returns whether it was. The interval doubles for as long as the usage stays
    /// within the same MiB.
    pub fn sample_if_due(&mut self) -> bool {
        if !self.time_to_next_sample().is_zero() {
            return false;
        }
        let before = self.last;
        self.last = self.measure();
        let is_steady = self.last.in_mib() == before.in_mib();
        self.interval = if is_steady { MAX_INTERVAL.min(self.interval * 2) } else { MIN_INTERVAL };
        self.next_sample = Instant::now() + self.interval;
        true
    }

    /// Takes an extra sample. The regular schedule stays as it is, because the upper spills on that schedule.
    pub fn sample_now(&mut self) {
        self.measure();
    }

    fn measure(&mut self) -> Usage {
        let usage = Usage::read(self.counts_swap);
        self.peak.scratch = self.peak.scratch.max(usage.scratch);
        self.peak.processes = self.peak.processes.max(usage.processes);
        usage
    }
}
