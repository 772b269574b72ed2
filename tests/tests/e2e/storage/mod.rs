//! What a container has changed, its gates, and the storage that it is given.

mod changes;
mod drives;
mod gates;
mod scratch;
mod stalls;
mod verify;
mod volumes;

use smolder_tests::host::{Undo, with_checkpoints};
use smolder_tests::shell::quote;
use smolder_tests::*;

use crate::checkpoints::{clone_of, json, servant, servant_in, told};

const REPO: &str = "/tmp/repo";
const STAGED: &str =
    "--mount type=bind,src=/tmp/repo,dst=/src,options=rbind:rw --annotation smolder.staged=/src";

/// With an empty [`REPO`], and a volume and a drive that are both called `data`.
fn test(body: impl FnOnce()) {
    tidy(|| {
        sh(&format!("mkdir {REPO}; smolder volume create data --size 32m; smolder drive create data"));
        let _all = (
            with_checkpoints(),
            Undo(format!("rm -r {REPO}; smolder volume rm data; smolder drive rm data")),
        );
        body();
    });
}

/// `smolder VERB ID REST`
fn on(container: &Container, verb: &str, rest: &str) -> Outcome {
    try_sh(&format!("smolder {verb} {} {rest}", container.id))
}

/// Ends its task, and leaves the container.
fn stop(container: &Container) {
    container.task("rm -f").ok();
}

fn start_again(container: &Container) {
    container.task("start -d --null-io").ok();
}
