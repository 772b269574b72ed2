//! Faults lose nothing. `hack/test faults` runs these in the lab.

mod damage;
mod guests;
mod soak;
mod strike;
mod sweeps;

use std::io::Write;
use std::str::FromStr;

fn setting<T: FromStr>(name: &str) -> Option<T> {
    let text = std::env::var(name).ok()?;
    Some(text.parse().unwrap_or_else(|_| panic!("{name} cannot be {text:?}")))
}

fn is_full_run() -> bool {
    std::env::var_os("FULL").is_some()
}

/// For `hack/test` to show, also when the test passes.
fn report(text: &str) {
    // `eprintln!` would be captured.
    std::io::stderr().write_all(format!("seen: {text}\n").as_bytes()).unwrap();
}
