//! The latest accesses that a sandbox's gates have denied.

use std::cmp::Reverse;
use std::time::SystemTime;

use smolder_proto::Refusal;

/// This many denials are kept from the file server, and as many from the guest. The limits are separate so that the
/// guest cannot push the file server's denials out of the log.
const MAX_DENIALS_PER_SIDE: usize = 1000;
const MAX_DENIAL_BYTES: usize = 8192;

pub struct DenialLog {
    /// The denials, oldest first.
    denials: Vec<Refusal>,
    /// When the task was created. A denial from before that belongs to a checkpoint's earlier task.
    since_unix_nanos: u128,
    has_had_gates: bool,
}

impl DenialLog {
    pub(super) fn new() -> Self {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        Self { denials: Vec::new(), since_unix_nanos: now.as_nanos(), has_had_gates: false }
    }

    /// Records that gates have been applied. There may be denials to collect even after the last gate is removed.
    pub fn note_gates(&mut self) {
        self.has_had_gates = true;
    }

    pub fn has_had_gates(&self) -> bool {
        self.has_had_gates
    }

    pub fn list(&self) -> Vec<Refusal> {
        self.denials.clone()
    }

    /// Adds denials that the guest has reported. The guest cannot pass them off as the file server's.
    pub fn add_from_guest(&mut self, denials: Vec<Refusal>) {
        self.add(
            denials.into_iter().take(MAX_DENIALS_PER_SIDE).map(|denial| Refusal { by_host: false, ..denial }),
        );
    }

    /// Adds denials, and drops repeats. A suspended guest reports the same denials each time that it is inspected.
    pub fn add(&mut self, denials: impl Iterator<Item = Refusal>) {
        let is_valid = |denial: &Refusal| {
            let bytes = denial.operation.len() + denial.gate.len() + denial.name.len() + denial.program.len();
            u128::from(denial.unix_nanos) >= self.since_unix_nanos && bytes < MAX_DENIAL_BYTES
        };
        self.denials.extend(denials.filter(is_valid));
        self.denials.sort_by_key(|denial| Reverse(denial.unix_nanos));
        self.denials.dedup();
        let mut counts = [0; 2];
        self.denials.retain(|denial| {
            let count = &mut counts[usize::from(denial.by_host)];
            *count += 1;
            *count <= MAX_DENIALS_PER_SIDE
        });
        self.denials.reverse();
    }
}
