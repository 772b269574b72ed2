//! Writes the log lines that tell what happened to a sandbox: one for each operation, with its cause and duration.

use std::time::{Duration, Instant};

use crate::error::{Code, Error, Result};
use crate::id::ContainerId;

/// An operation that is under way, and that will be logged when it ends.
pub(crate) struct Operation {
    name: &'static str,
    cause: &'static str,
    began: Instant,
    container: Option<String>,
    checkpoint: Option<String>,
    status: Option<u32>,
}

impl Operation {
    pub fn begin(name: &'static str, cause: &'static str) -> Self {
        Self { name, cause, began: Instant::now(), container: None, checkpoint: None, status: None }
    }

    /// Names the container, if that is a pod container. Every line names the sandbox anyway.
    pub fn container(mut self, container: &ContainerId) -> Self {
        if let ContainerId::Pod(id) = container {
            self.container = Some(id.clone());
        }
        self
    }

    pub fn checkpoint(self, name: &str) -> Self {
        Self { checkpoint: Some(name.into()), ..self }
    }

    pub fn exit_status(self, status: u32) -> Self {
        Self { status: Some(status), ..self }
    }

    pub fn succeeded(self) {
        self.write(None);
    }

    /// Logs the operation with its `result`, and returns that result.
    pub fn end<T>(self, result: Result<T>) -> Result<T> {
        self.write(result.as_ref().err());
        result
    }

    /// A refused request is a warning, since the sandbox itself is unharmed. Any other failure is an error.
    fn write(self, error: Option<&Error>) {
        let Self { name, cause, began, container, checkpoint, status } = self;
        let duration_ms = began.elapsed().as_millis();
        let is_refusal =
            error.is_some_and(|error| !matches!(error.code(), Code::Unknown | Code::ResourceExhausted));
        match error.map(ToString::to_string) {
            None => tracing::info!(cause, duration_ms, container, checkpoint, status, "{name}"),
            Some(error) if is_refusal => {
                tracing::warn!(cause, duration_ms, container, checkpoint, error, "{name}")
            }
            Some(error) => {
                tracing::error!(cause, duration_ms, container, checkpoint, status, error, "{name}")
            }
        }
    }
}

/// Limits how many lines are written about one kind of event that a guest can cause.
#[derive(Default)]
pub(crate) struct LineLimit {
    window_began: Option<Instant>,
    lines: u32,
}

impl LineLimit {
    const MAX_LINES_PER_WINDOW: u32 = 60;
    const WINDOW: Duration = Duration::from_secs(60);

    /// Counts a line, and returns whether it may be written.
    pub fn allows_another(&mut self) -> bool {
        if self.window_began.is_none_or(|began| began.elapsed() >= Self::WINDOW) {
            *self = Self { window_began: Some(Instant::now()), lines: 0 };
        }
        self.lines = self.lines.saturating_add(1);
        self.lines <= Self::MAX_LINES_PER_WINDOW
    }
}
