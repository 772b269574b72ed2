//! Reports the guest kernel's OOM kills to clients and to the log.

use std::time::Duration;

use tokio::time::Instant;

use crate::containers::Containers;
use crate::env::Env;
use crate::frontend::TaskEvent;
use crate::log::Operation;

/// A guest can report OOM kills at will, so only this many are logged in each window.
const MAX_LINES_PER_WINDOW: u32 = 60;
const WINDOW: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct OomReporter {
    window_began: Option<Instant>,
    lines: u32,
}

impl OomReporter {
    /// Reports an OOM kill in each living container whose number in the guest is set in `mask`.
    pub fn report(&mut self, env: &Env, containers: &Containers, mask: u32) {
        for (id, container) in containers.living() {
            if mask & 1 << container.agent.container() == 0 {
                continue;
            }
            env.publish(id, TaskEvent::OutOfMemory);
            if self.may_log() {
                Operation::begin("oom", "memory").container(id).succeeded();
            }
        }
    }

    fn may_log(&mut self) -> bool {
        if self.window_began.is_none_or(|began| began.elapsed() >= WINDOW) {
            *self = Self { window_began: Some(Instant::now()), lines: 0 };
        }
        self.lines = self.lines.saturating_add(1);
        self.lines <= MAX_LINES_PER_WINDOW
    }
}
