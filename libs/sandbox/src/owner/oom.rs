//! Reports the guest kernel's OOM kills to clients and to the log.

use crate::containers::Containers;
use crate::env::Env;
use crate::frontend::TaskEvent;
use crate::log::{LineLimit, Operation};

#[derive(Default)]
pub(super) struct OomReporter {
    /// A guest can report OOM kills at will.
    lines: LineLimit,
}

impl OomReporter {
    /// Reports an OOM kill in each living container whose number in the guest is set in `mask`.
    pub fn report(&mut self, env: &Env, containers: &Containers, mask: u32) {
        for (id, container) in containers.living() {
            if mask & 1 << container.agent.container() == 0 {
                continue;
            }
            env.publish(id, TaskEvent::OutOfMemory);
            if self.lines.allows_another() {
                Operation::begin("oom", "memory").container(id).succeeded();
            }
        }
    }
}
