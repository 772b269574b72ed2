//! Decides when the changes of a running guest are saved, and reports how those saves went.

use std::time::Duration;

use tokio::time::Instant;

use crate::error::Result;
use crate::log::{LineLimit, Operation};
use crate::status::StatusPublisher;

const FAILURE_PREFIX: &str = "the host's copy of the files is falling behind: ";

/// The timer for the next background save.
#[derive(Default)]
pub(super) struct SaveSchedule {
    /// When the next save is due, and its cause for the log.
    due: Option<(Instant, &'static str)>,
    /// A guest can ask for saves at will.
    lines: LineLimit,
}

impl SaveSchedule {
    pub fn due_at(&self) -> Option<Instant> {
        self.due.map(|(at, _)| at)
    }

    /// Schedules a save of changes that have just been made. It begins after half of `interval`, which leaves it the
    /// other half to finish in. An urgent save begins at once.
    pub fn request(&mut self, interval: Duration, is_urgent: bool) {
        let due = if is_urgent { (Instant::now(), "sync") } else { (Instant::now() + interval / 2, "timer") };
        self.due = Some(self.due.map_or(due, |earlier| earlier.min(due)));
    }

    pub fn clear(&mut self) {
        self.due = None;
    }

    /// Notes that the save that was due begins.
    pub fn begin(&mut self) -> Operation {
        Operation::begin("save", self.due.take().map_or("timer", |(_, cause)| cause))
    }

    /// Reports a save that has ended, unless it found nothing to save. After a failure, another save is scheduled.
    pub fn finish(
        &mut self,
        log: Operation,
        result: Result<bool>,
        interval: Duration,
        status: &StatusPublisher,
    ) {
        status.update(|status| match &result {
            Ok(_) if status.failure.starts_with(FAILURE_PREFIX) => status.failure.clear(),
            Ok(_) => {}
            Err(error) => status.failure = format!("{FAILURE_PREFIX}{error}"),
        });
        if result.is_err() {
            self.request(interval, false);
        }
        if !matches!(result, Ok(false)) && self.lines.allows_another() {
            let _ = log.end(result);
        }
    }
}
