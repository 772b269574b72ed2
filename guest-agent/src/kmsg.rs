//! The agent's log.

/// Writes a line to the kernel's log, or to standard error if that fails.
///
/// The kernel prints its log without interrupts, and the UART may raise none after a restore.
pub fn log(message: &str) {
    if std::fs::write("/dev/kmsg", format!("<2>smolder-agent: {message}\n")).is_err() {
        eprintln!("smolder-agent: {message}");
    }
}

/// Writes a line to the kernel's log, with a priority that keeps the line off the console.
pub fn note(message: &str) {
    let _ = std::fs::write("/dev/kmsg", format!("<6>smolder-agent: {message}\n"));
}
