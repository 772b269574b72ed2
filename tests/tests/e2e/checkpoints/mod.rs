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
use smolder_tests::shell::quote;
use smolder_tests::*;

/// A shell that carries out what it is [`told`], and so keeps variables and open files from step to step.
const SERVANT: &str = r#"mkfifo /in /out; while :; do read -r order < /in; eval "$order" > /out 2>&1; done"#;

pub fn servant(flags: &str) -> Container {
    servant_in(BUSYBOX, flags)
}

pub fn servant_in(image: &str, flags: &str) -> Container {
    let container = Runtime::Smolder.start_in(image, flags, SERVANT);
    container.exec("until [ -p /out ]; do sleep .1; done").ok();
    container
}

#[track_caller]
pub fn told(container: &Container, order: &str) -> String {
    container.exec(&format!("printf '%s\\n' {} > /in; cat /out", quote(order))).ok()
}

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
