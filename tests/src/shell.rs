//! Runs commands, and waits for conditions.

use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

/// The timeout of every command and wait. Only a hang takes this long, even under emulation on a busy
/// machine.
pub const TIMEOUT: Duration = Duration::from_secs(300);

/// The result of a command that has ended.
#[derive(Debug)]
pub struct Outcome {
    /// The exit status.
    pub status: i32,
    /// All of the standard output.
    pub stdout: String,
    /// All of the standard error.
    pub stderr: String,
}

impl Outcome {
    /// Asserts that the command succeeded, and returns its output without trailing whitespace.
    #[track_caller]
    pub fn ok(self) -> String {
        assert_eq!(self.status, 0, "{self:#?}");
        self.stdout.trim_end().into()
    }

    /// Asserts that the command failed with `message` in its standard error.
    #[track_caller]
    pub fn fails_with(self, message: &str) {
        assert!(self.status != 0 && self.stderr.contains(message), "expected {message:?}: {self:#?}");
    }
}

/// Runs `script` with `bash -euo pipefail`. Panics only if the script hangs or a signal kills it.
pub fn try_sh(script: &str) -> Outcome {
    let mut command = Command::new("timeout");
    command.args(["-k5", &TIMEOUT.as_secs().to_string(), "bash", "-euo", "pipefail", "-c", script]);
    // Starting `ctr` takes most of a short test's time, and `ctr` never lives long enough to need Go's
    // garbage collector.
    command.env("GOGC", "off").env("GODEBUG", "asyncpreemptoff=1");
    let output = command.stdin(Stdio::null()).output().expect("bash runs");
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    assert!(!matches!(output.status.code(), None | Some(124)), "{script} hung: {stdout}{stderr}");
    Outcome { status: output.status.code().unwrap_or_default(), stdout, stderr }
}

/// Runs `script`, asserts that it succeeded, and returns its output without trailing whitespace.
#[track_caller]
pub fn sh(script: &str) -> String {
    let outcome = try_sh(script);
    assert_eq!(outcome.status, 0, "{script}: {outcome:#?}");
    outcome.ok()
}

/// Quotes `text` as one word for the shell.
pub fn quote(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}

/// Polls `condition`, and returns whether it became true within `timeout`.
pub fn within(timeout: Duration, mut condition: impl FnMut() -> bool) -> bool {
    let deadline = Instant::now() + timeout;
    while !condition() {
        if Instant::now() > deadline {
            return false;
        }
        std::thread::sleep(Duration::from_millis(100));
    }
    true
}

/// Waits until `condition` is true. `what` describes the condition for the failure's message.
#[track_caller]
pub fn eventually(what: &str, condition: impl FnMut() -> bool) {
    assert!(within(TIMEOUT, condition), "timed out waiting until {what}");
}
