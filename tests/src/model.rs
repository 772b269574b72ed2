//! A container that changes its files by a seeded model, and that checks them against the model when it starts.

use crate::shell::{eventually, quote};
use crate::{Container, PYTHON, Runtime};

/// Starts the model's program in a new container with this ID. Its output goes to the file `log`.
pub fn start(container: &Container, seed: u64, log: &str) {
    let program = quote(include_str!("model.py"));
    crate::sh(&format!(
        "{} -d --log-uri file://{log} --privileged --annotation smolder.upper.sync=4s {PYTHON} {} python3 -S -c {program} {seed}",
        Runtime::Smolder.ctr_run(),
        container.id
    ));
}

/// Returns the steps and the rows of each line in `log` that begins with `word`.
pub fn reports(log: &str, word: &str) -> Vec<[u64; 2]> {
    let text = std::fs::read_to_string(log).unwrap_or_default();
    assert!(!text.contains("Error"), "{text}");
    let parse = |line: &str| {
        let (steps, rows) = line.strip_prefix(word)?.strip_suffix('\n')?.trim().split_once(' ')?;
        Some([steps.parse().ok()?, rows.parse().ok()?])
    };
    text.split_inclusive('\n').filter_map(parse).collect()
}

/// Waits for the program's next sync.
pub fn await_sync(log: &str) {
    let count = reports(log, "synced").len();
    eventually("the model has synced", || reports(log, "synced").len() > count);
}

/// Starts the container again, and asserts that it finds the files of one instant, no older than its last sync.
pub fn assert_recovers(container: &Container, log: &str) {
    let synced = reports(log, "synced").pop().expect("the model has synced");
    let starts = reports(log, "recovered").len();
    container.task(&format!("start -d --log-uri file://{log}")).ok();
    eventually("the model has checked its files", || reports(log, "recovered").len() > starts);
    let recovered = reports(log, "recovered")[starts];
    assert!(recovered[0] >= synced[0] && recovered[1] >= synced[1], "{recovered:?} is before {synced:?}");
}
