//! A container's changed files, its gates, and its volumes and drives.

mod changes;
mod drives;
mod following;
mod gates;
mod scratch;
mod stalls;
mod verify;
mod volumes;

use smolder_tests::host::{Undo, with_checkpoints};
use smolder_tests::shell::quote;
use smolder_tests::*;

use crate::checkpoints::{clone_of, eval, json, start_repl, start_repl_in};

/// A directory on the host that the tests stage or bind.
const REPO: &str = "/tmp/repo";
/// The flags that stage [`REPO`] at `/src`.
const STAGED: &str =
    "--mount type=bind,src=/tmp/repo,dst=/src,options=rbind:rw --annotation smolder.staged=/src";

/// Runs `body` under [`tidy`], with an empty [`REPO`], and a volume and a drive that are both named `data`.
fn test(body: impl FnOnce()) {
    tidy(|| {
        sh(&format!("mkdir {REPO}; smolder volume create data --size 32m; smolder drive create data"));
        let _storage = Undo(format!("rm -r {REPO}; smolder volume rm data; smolder drive rm data"));
        let _checkpoints = with_checkpoints();
        body();
    });
}

/// Runs `smolder VERB ID ARGUMENTS`.
fn on(container: &Container, verb: &str, arguments: &str) -> Outcome {
    try_sh(&format!("smolder {verb} {} {arguments}", container.id))
}
