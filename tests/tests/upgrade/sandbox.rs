//! A sandbox that lives through both halves of the test, and whose memory can be recognized.
//!
//! Its init process is a shell that evaluates the commands which it is sent. That shell holds a random secret
//! in a variable and nowhere else, so only the same memory can tell the secret again.

use std::ops::Deref;

use serde_json::Value;
use smolder_tests::repl::{REPL_SCRIPT, eval};
use smolder_tests::shell::quote;
use smolder_tests::{BUSYBOX, Container, Outcome, Runtime, sh, try_sh};

use crate::notes;
use crate::programs::{Version, shim_version};

/// A container with a fixed ID. Dropping it removes the container, unless it was [kept](Self::keep).
pub struct Sandbox(Container);

impl Sandbox {
    /// Starts a sandbox with the given `ctr run` flags, and notes its secret.
    ///
    /// The sandbox has an empty directory `/work` in its upper, and [`shared_dir`] at `/shared`. Its shell
    /// holds `/shared/log` open as descriptor 3.
    pub fn create(id: &str, flags: &str) -> Self {
        let sandbox = Self::run(id, flags);
        let secret = sandbox.eval(
            "mkdir /work; exec 3>> /shared/log; read secret < /proc/sys/kernel/random/uuid; echo $secret",
        );
        assert_eq!(secret.len(), 36, "{secret:?} is not a UUID");
        notes::write(id, &secret);
        sandbox
    }

    /// Starts a sandbox from `checkpoint`, which was made of the sandbox `source`.
    pub fn clone_from(checkpoint: &str, source: &str) -> Self {
        let id = format!("clone-of-{checkpoint}");
        notes::write(&id, &notes::read(source));
        Self::run(&id, &format!("--annotation smolder.from={checkpoint}"))
    }

    /// Refers to a sandbox that exists already.
    pub fn open(id: &str) -> Self {
        Self(Container { id: id.into() })
    }

    fn run(id: &str, flags: &str) -> Self {
        let sandbox = Self::open(id);
        let shared = shared_dir(id);
        sh(&format!(
            "mkdir -p {shared}; {} -d --log-uri file://{} {flags} \
            --mount type=bind,src={shared},dst=/shared,options=rbind:rw {BUSYBOX} {id} sh -c {}",
            Runtime::Smolder.ctr_run(),
            sandbox.log_path().display(),
            // The shell's FIFOs of an earlier task may be among the container's saved files.
            quote(&format!("exec 4>&1; {}", REPL_SCRIPT.replacen("mkfifo", "[ -p /out ] || mkfifo", 1))),
        ));
        sandbox
    }

    /// Leaves the container in place for the `after` test.
    pub fn keep(self) {
        std::mem::forget(self);
    }

    /// Has the init process evaluate `script`, and returns its output. Descriptor 4 is the task's stdout.
    #[track_caller]
    pub fn eval(&self, script: &str) -> String {
        eval(self, script)
    }

    /// Runs `smolder VERB ID ARGUMENTS`.
    pub fn cli(&self, verb: &str, arguments: &str) -> Outcome {
        try_sh(&format!("smolder {verb} {} {arguments}", self.id))
    }

    /// Returns one `CHANGE PATH` line for each row of `smolder diff`.
    #[track_caller]
    pub fn diff(&self, arguments: &str) -> Vec<String> {
        let rows: Vec<Value> = serde_json::from_str(&self.cli("diff --json", arguments).ok()).unwrap();
        let line =
            |row: &Value| format!("{} {}", row["change"].as_str().unwrap(), row["path"].as_str().unwrap());
        rows.iter().map(line).collect()
    }

    /// Checks that the init process is the one that drew the secret before the upgrade.
    #[track_caller]
    pub fn assert_knows_secret(&self) {
        assert_eq!(self.eval("echo $secret"), notes::read(&self.id));
    }

    #[track_caller]
    pub fn assert_shim(&self, version: Version) {
        assert_eq!(shim_version(self.pids().shim_pid), version);
    }

    /// Kills the shim of a suspended sandbox, which leaves the sandbox stored.
    pub fn make_stored(&self) {
        self.kill_shim();
        assert_eq!(self.field("state"), "stored");
    }

    /// Ends the task and keeps the container with its saved files.
    pub fn stop(&self) {
        self.task("rm -f").ok();
    }

    /// Starts a task after the upgrade. It continues a stored sandbox, and starts a stopped one afresh.
    pub fn start(&self) {
        self.task(&format!("start -d --log-uri file://{}", self.log_path().display())).ok();
        self.assert_shim(Version::WorkingTree);
    }

    /// Hands the guest, with its old agent, from the release's shim to the working tree's.
    ///
    /// The new shim's `delete` command cleans up after the old shim on the way.
    pub fn move_to_new_shim(&self) {
        self.assert_shim(Version::Release);
        self.smolder("standby").ok();
        self.make_stored();
        self.start();
        self.assert_knows_secret();
    }
}

impl Deref for Sandbox {
    type Target = Container;

    fn deref(&self) -> &Container {
        &self.0
    }
}

/// Returns the host directory that the sandbox `id` has at `/shared`.
pub fn shared_dir(id: &str) -> String {
    format!("{}/{id}.shared", notes::DIR)
}

/// Runs `command` and parses its output as JSON.
#[track_caller]
pub fn json(command: &str) -> Value {
    serde_json::from_str(&sh(command)).unwrap()
}

/// Returns the row with the given name from the JSON array that `command` prints.
#[track_caller]
pub fn row_named(command: &str, name: &str) -> Value {
    let rows = json(command);
    let row = rows.as_array().unwrap().iter().find(|row| row["name"] == name);
    row.unwrap_or_else(|| panic!("`{command}` does not list {name}: {rows:#}")).clone()
}
