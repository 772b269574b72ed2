//! Checkpoints, and the commands that use them.

mod bake;
mod failures;
mod fork;
mod rollback;
mod store;
mod transfer;
mod walk;

use serde_json::Value;
use smolder_tests::host::with_checkpoints;
pub use smolder_tests::repl::{eval, start_repl, start_repl_in};
use smolder_tests::shell::quote;
use smolder_tests::*;

/// Starts a clone of the checkpoint `name`. Its own command would fail, so a running clone was restored.
pub fn clone_of(name: &str, flags: &str) -> Container {
    Runtime::Smolder.start(&format!("--annotation smolder.from={name} {flags}"), "exit 1")
}

/// Runs `command`, and parses its output as JSON.
pub fn json(command: &str) -> Value {
    serde_json::from_str(&sh(command)).unwrap()
}

/// Returns the names of all checkpoints, oldest first.
fn checkpoint_names() -> Vec<String> {
    json("smolder log --json")
        .as_array()
        .unwrap()
        .iter()
        .map(|entry| entry["name"].as_str().unwrap().into())
        .collect()
}

/// Runs `body` under [`tidy`], and then removes all checkpoints.
fn test(body: impl FnOnce()) {
    tidy(|| {
        let _checkpoints = with_checkpoints();
        body();
    });
}
