//! The time that a wake takes, phase by phase.

use std::time::Instant;

use smolder_proto::control::Phase;

pub struct Timings {
    last: Instant,
    pub phases: Vec<Phase>,
}

impl Timings {
    pub fn start() -> Self {
        Self { last: Instant::now(), phases: Vec::new() }
    }

    /// Ends the phase of this name.
    pub fn lap(&mut self, name: &str) {
        let began = std::mem::replace(&mut self.last, Instant::now());
        let micros = (self.last - began).as_micros().try_into().unwrap_or(u64::MAX);
        self.phases.push(Phase { name: name.into(), micros });
    }
}
