//! A container whose init process is a shell that takes commands, so that a test can check its memory.

use crate::shell::quote;
use crate::{BUSYBOX, Container, Outcome, Runtime};

/// A script that evaluates each line from the FIFO `/in`, and writes the output to the FIFO `/out`. One shell
/// runs all the lines, so its variables and open files last from one to the next.
///
/// A child's exit interrupts busybox's wait to open a FIFO, so each open is repeated until it succeeds.
pub const REPL_SCRIPT: &str = r#"mkfifo /in /out; while :; do read -r line 2>/dev/null < /in || continue
    until { eval "$line"; :; } 2>/dev/null > /out 2>&1; do :; done; done"#;

/// Starts [`REPL_SCRIPT`] in busybox under Smolder, and waits until it is ready.
pub fn start_repl(flags: &str) -> Container {
    start_repl_in(BUSYBOX, flags)
}

/// Starts [`REPL_SCRIPT`] in `image` under Smolder, and waits until it is ready.
pub fn start_repl_in(image: &str, flags: &str) -> Container {
    let container = Runtime::Smolder.start_in(image, flags, REPL_SCRIPT);
    container.exec("until [ -p /out ]; do sleep .1; done").ok();
    container
}

/// Has the container's shell evaluate `line`, and returns the output.
#[track_caller]
pub fn eval(container: &Container, line: &str) -> String {
    try_eval(container, line).ok()
}

/// Has the container's shell evaluate `line`. The status is that of the exec which delivers the line.
pub fn try_eval(container: &Container, line: &str) -> Outcome {
    container.exec(&format!(
        "until [ -p /out ]; do sleep .1; done; printf '%s\\n' {} > /in; cat /out",
        quote(line)
    ))
}
