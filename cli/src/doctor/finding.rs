//! The outcome of one of `doctor`'s checks.

use std::fmt::Display;

use serde::Serialize;

/// What a check found, and how to fix it. Serialized, it is part of the released `--json` object.
#[derive(Serialize)]
pub struct Finding {
    pub status: Status,
    pub detail: String,
    pub fix: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Ok,
    /// Smolder runs, with some drawback.
    Warn,
    /// Smolder cannot run, or would harm the host's other work.
    Fail,
}

pub fn ok(detail: impl Display) -> Finding {
    Finding { status: Status::Ok, detail: detail.to_string(), fix: None }
}

pub fn warn(detail: impl Display, fix: impl Display) -> Finding {
    Finding { status: Status::Warn, ..fail(detail, fix) }
}

pub fn fail(detail: impl Display, fix: impl Display) -> Finding {
    Finding { status: Status::Fail, detail: format!("{detail:#}"), fix: Some(fix.to_string()) }
}
