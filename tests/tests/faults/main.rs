//! Tests that crashes, a full disk, damaged files and hostile guests lose no data. `hack/test faults` runs
//! them in the lab.

mod damage;
mod guests;
mod injection;
mod soak;
mod strikes;
mod sweeps;

use std::io::Write;
use std::str::FromStr;

/// Parses the environment variable `name`, if it is set.
fn setting<T: FromStr>(name: &str) -> Option<T> {
    let text = std::env::var(name).ok()?;
    Some(text.parse().unwrap_or_else(|_| panic!("{name} cannot be {text:?}")))
}

fn is_full_run() -> bool {
    std::env::var_os("FULL").is_some()
}

/// Prints a line that `hack/test` shows even when the test passes.
fn report(text: &str) {
    // The test harness would capture `eprintln!`.
    std::io::stderr().write_all(format!("seen: {text}\n").as_bytes()).unwrap();
}
