//! The most memory that scratch files and processes have taken. The kernel keeps only their sum with its
//! caches, so they are sampled: often while they change, and seldom in a guest that is idle.

use std::time::{Duration, Instant};

use crate::memory;

const OFTEN: Duration = Duration::from_millis(250);
const SELDOM: Duration = Duration::from_secs(4);

pub struct Peaks {
    pub scratch: u64,
    pub processes: u64,
    last: [u64; 2],
    interval: Duration,
    due: Instant,
}

impl Peaks {
    pub fn new() -> Self {
        Self { scratch: 0, processes: 0, last: [0; 2], interval: OFTEN, due: Instant::now() }
    }

    /// A process is about to start.
    pub fn expect_change(&mut self) {
        (self.interval, self.due) = (OFTEN, Instant::now() + OFTEN);
    }

    /// Takes a sample if one is due, and returns the time until the next.
    pub fn attend(&mut self) -> Duration {
        if self.due <= Instant::now() {
            self.sample();
        }
        self.due.saturating_duration_since(Instant::now())
    }

    pub fn sample(&mut self) {
        let names = ["Shmem:", "AnonPages:", "PageTables:", "SwapTotal:", "SwapFree:"];
        let [scratch, anonymous, tables, swap, free_swap] = memory::figures(names).unwrap_or_default();
        let now = [scratch, anonymous + tables + swap.saturating_sub(free_swap)].map(|kib| kib << 10);
        (self.scratch, self.processes) = (self.scratch.max(now[0]), self.processes.max(now[1]));
        let is_steady =
            std::mem::replace(&mut self.last, now).map(|bytes| bytes >> 20) == now.map(|bytes| bytes >> 20);
        self.interval = if is_steady { SELDOM.min(self.interval * 2) } else { OFTEN };
        self.due = Instant::now() + self.interval;
    }
}
