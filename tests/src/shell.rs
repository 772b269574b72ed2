//! Running commands, and waiting for conditions.

use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

/// Only a hang takes this long, even under emulation on a busy machine.
pub const PATIENCE: Duration = Duration::from_secs(300);

#[derive(Debug)]
pub struct Outcome {
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    /// Its output, without the last newline.
    #[track_caller]
    pub fn ok(self) -> String {
        assert_eq!(self.status, 0, "{self:#?}");
        self.stdout.trim_end().into()
    }

    #[track_caller]
    pub fn fails_with(self, message: &str) {
        assert!(self.status != 0 && self.stderr.contains(message), "expected {message:?}: {self:#?}");
    }
}

pub fn try_sh(script: &str) -> Outcome {
    let mut command = Command::new("timeout");
    command.args(["-k5", &PATIENCE.as_secs().to_string(), "bash", "-euo", "pipefail", "-c", script]);
    // Most of a short test is `ctr` starting, and it never lives long enough to need its collector.
    command.env("GOGC", "off").env("GODEBUG", "asyncpreemptoff=1");
    let output = command.stdin(Stdio::null()).output().expect("bash runs");
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    assert!(!matches!(output.status.code(), None | Some(124)), "{script} hung: {stdout}{stderr}");
    Outcome { status: output.status.code().unwrap_or_default(), stdout, stderr }
}

#[track_caller]
pub fn sh(script: &str) -> String {
    let outcome = try_sh(script);
    assert_eq!(outcome.status, 0, "{script}: {outcome:#?}");
    outcome.ok()
}

/// As one word for the shell.
pub fn quote(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}

/// Whether `condition` came to hold in time.
pub fn within(limit: Duration, mut condition: impl FnMut() -> bool) -> bool {
    let deadline = Instant::now() + limit;
    while !condition() {
        if Instant::now() > deadline {
            return false;
        }
        std::thread::sleep(Duration::from_millis(100));
    }
    true
}

#[track_caller]
pub fn eventually(what: &str, condition: impl FnMut() -> bool) {
    assert!(within(PATIENCE, condition), "it never happened that {what}");
}
