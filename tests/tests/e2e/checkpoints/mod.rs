//! Checkpoints, and all that is done with them.

mod bake;
mod failures;
mod fork;
mod rollback;
mod store;
mod transfer;
mod walk;

use serde_json::Value;
use smolder_tests::host::with_checkpoints;
pub use smolder_tests::servant::{servant, servant_in, told};
use smolder_tests::shell::quote;
use smolder_tests::*;

pub fn clone_of(name: &str, flags: &str) -> Container {
    Runtime::Smolder.start(&format!("--annotation smolder.from={name} {flags}"), "exit 1")
}

pub fn json(command: &str) -> Value {
    serde_json::from_str(&sh(command)).unwrap()
}

fn names() -> Vec<String> {
    json("smolder log --json")
        .as_array()
        .unwrap()
        .iter()
        .map(|entry| entry["name"].as_str().unwrap().into())
        .collect()
}

fn test(body: impl FnOnce()) {
    tidy(|| {
        let _checkpoints = with_checkpoints();
        body();
    });
}
