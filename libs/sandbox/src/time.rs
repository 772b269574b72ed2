//! Measures the steps of a wake, for clients to see.

use std::time::{Duration, Instant};

/// How long each step of a wake took.
pub(crate) struct Timings {
    step_began: Instant,
    steps: Vec<(&'static str, Duration)>,
}

impl Timings {
    /// Begins the first step.
    pub fn start() -> Self {
        Self { step_began: Instant::now(), steps: Vec::new() }
    }

    /// Ends the present step under `name`, and begins the next.
    pub fn end_step(&mut self, name: &'static str) {
        let began = std::mem::replace(&mut self.step_began, Instant::now());
        self.steps.push((name, self.step_began - began));
    }

    pub fn into_steps(self) -> Vec<(&'static str, Duration)> {
        self.steps
    }
}
