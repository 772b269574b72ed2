//! Containers, as a user of `ctr` has them.

use std::fs;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU32, Ordering};

use containerd_shim_protos::ttrpc::context::{self, Context};
use containerd_shim_protos::{Client, TaskClient, api};
use rustix::process::Signal;

use crate::host::{processes, signal};
use crate::shell::{Outcome, PATIENCE, eventually, quote, sh, try_sh};

pub const BUSYBOX: &str = "localhost/busybox:lab";
pub const PYTHON: &str = "localhost/python:lab";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Runtime {
    /// On containerd's overlayfs: the reference.
    Runc,
    RuncOnSmolderSnapshots,
    Smolder,
}

/// Removed when dropped, whatever its state.
pub struct Container {
    pub id: String,
}

pub fn unique(prefix: &str) -> String {
    static COUNT: AtomicU32 = AtomicU32::new(0);
    format!("{prefix}-{}-{}", std::process::id(), COUNT.fetch_add(1, Ordering::Relaxed))
}

impl Runtime {
    /// The start of a `ctr run` command.
    pub fn ctr_run(self) -> &'static str {
        match self {
            Self::Runc => "ctr run",
            Self::RuncOnSmolderSnapshots => "ctr run --snapshotter smolder",
            Self::Smolder => "ctr run --snapshotter smolder --runtime io.containerd.smolder.v2",
        }
    }

    /// The command that runs `script` in a container of its own.
    pub fn command(self, flags: &str, image: &str, script: &str) -> String {
        format!("{} --rm {flags} {image} {} sh -c {}", self.ctr_run(), unique("once"), quote(script))
    }

    /// Runs `script` in busybox to its end.
    pub fn run(self, flags: &str, script: &str) -> Outcome {
        try_sh(&self.command(flags, BUSYBOX, script))
    }

    /// Starts `script` in busybox, with its output going to [`Container::log`].
    pub fn start(self, flags: &str, script: &str) -> Container {
        self.start_in(BUSYBOX, flags, script)
    }

    pub fn start_in(self, image: &str, flags: &str, script: &str) -> Container {
        let container = Container::named();
        let (id, log) = (&container.id, container.log_path());
        sh(&format!(
            "{} -d --log-uri file://{} {flags} {image} {id} sh -c {}",
            self.ctr_run(),
            log.display(),
            quote(script)
        ));
        container
    }

    pub fn idle(self, flags: &str) -> Container {
        self.start(flags, "exec sleep infinity")
    }
}

pub fn patient() -> Context {
    context::with_duration(PATIENCE)
}

impl Container {
    /// Only a name so far.
    pub fn named() -> Self {
        Self { id: unique("box") }
    }

    pub fn log_path(&self) -> PathBuf {
        format!("/tmp/{}.log", self.id).into()
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.log_path()).unwrap_or_default()
    }

    pub fn await_log(&self, text: &str) {
        eventually(&format!("the log has {text:?}"), || self.log().contains(text));
    }

    /// `ctr task VERB ID`
    pub fn task(&self, verb: &str) -> Outcome {
        try_sh(&format!("ctr task {verb} {}", self.id))
    }

    pub fn exec_command(&self, flags: &str, script: &str) -> String {
        format!("ctr task exec --exec-id {} {flags} {} sh -c {}", unique("exec"), self.id, quote(script))
    }

    pub fn exec(&self, script: &str) -> Outcome {
        try_sh(&self.exec_command("", script))
    }

    /// As `ctr task ls` shows it.
    pub fn status(&self) -> String {
        let tasks = sh("ctr task ls");
        let row =
            tasks.lines().map(|row| row.split_whitespace().collect::<Vec<_>>()).find(|row| row[0] == self.id);
        row.map_or("ABSENT", |row| row[2]).into()
    }

    /// For the calls that `ctr` has no command for.
    pub fn shim(&self) -> TaskClient {
        let bootstrap =
            format!("/run/containerd/io.containerd.runtime.v2.task/default/{}/bootstrap.json", self.id);
        let bootstrap: serde_json::Value = serde_json::from_slice(&fs::read(bootstrap).unwrap()).unwrap();
        let address = bootstrap["address"].as_str().or(bootstrap["Address"].as_str()).unwrap();
        TaskClient::new(Client::connect(address).unwrap())
    }

    pub fn pids(&self) -> api::ConnectResponse {
        self.shim()
            .connect(patient(), &api::ConnectRequest { id: self.id.clone(), ..Default::default() })
            .unwrap()
    }

    /// Pauses and resumes it. Quicker than `ctr`, whose start is most of a cycle's time in the lab.
    pub fn cycle(&self) {
        self.pause();
        self.resume();
    }

    pub fn pause(&self) {
        self.shim()
            .pause(patient(), &api::PauseRequest { id: self.id.clone(), ..Default::default() })
            .unwrap();
    }

    pub fn resume(&self) {
        self.shim()
            .resume(patient(), &api::ResumeRequest { id: self.id.clone(), ..Default::default() })
            .unwrap();
    }

    /// `smolder VERB ID`
    pub fn smolder(&self, verb: &str) -> Outcome {
        try_sh(&format!("smolder {verb} {}", self.id))
    }

    pub fn checkpoint(&self, name: &str) {
        assert_eq!(sh(&format!("smolder checkpoint {} {name}", self.id)), name);
    }

    pub fn roll_back(&self, name: &str) -> Outcome {
        try_sh(&format!("smolder rollback {} {name}", self.id))
    }

    /// One field of `smolder inspect`.
    pub fn field(&self, name: &str) -> serde_json::Value {
        serde_json::from_str::<serde_json::Value>(&self.smolder("inspect --json").ok()).unwrap()[name].take()
    }

    pub fn await_state(&self, state: &str) {
        eventually(&format!("its state is {state}"), || self.field("state") == state);
    }

    /// Puts it in standby, and returns its snapshot's size once that is finished.
    pub fn snapshot_bytes(&self) -> u64 {
        self.smolder("standby").ok();
        eventually("its snapshot is finished", || self.field("snapshot_bytes").is_u64());
        self.field("snapshot_bytes").as_u64().unwrap()
    }

    /// Where its snapshot is.
    pub fn folder(&self) -> String {
        sh(&format!("ls -d {}/snapshots/*/sandboxes/default+{}", crate::host::ROOT, self.id))
    }

    /// Waits for its first process, and returns the exit status.
    pub fn wait(&self) -> u32 {
        self.shim()
            .wait(patient(), &api::WaitRequest { id: self.id.clone(), ..Default::default() })
            .unwrap()
            .exit_status
    }

    /// Deletes its stopped task, and expects containerd to give this exit status, which is not zero.
    #[track_caller]
    pub fn assert_removed_with(&self, status: u32) {
        let removed = self.task("rm");
        assert!(
            removed.status == 0 && removed.stderr.contains(&format!("exit code {status}")),
            "{removed:?}"
        );
    }

    /// Kills the shim, and waits until containerd has cleaned up after it.
    pub fn kill_shim(&self) {
        sh(&format!("kill -KILL {}", self.pids().shim_pid));
        eventually("containerd gives the task up", || self.status() == "ABSENT");
    }

    /// Stops the container's VMM with SIGSTOP, so that the guest does not answer while `action` runs.
    pub fn with_vmm_stopped<T>(&self, action: impl FnOnce() -> T) -> T {
        let is_in_cgroup = |process: &PathBuf| {
            let cgroup = fs::read_to_string(process.join("cgroup")).unwrap_or_default();
            cgroup.trim_end().split('/').any(|component| component == self.id)
        };
        let vmm = processes("firecracker").into_iter().find(is_in_cgroup).expect("the container has a VMM");
        signal(&vmm, Signal::STOP);
        let result = action();
        signal(&vmm, Signal::CONT);
        result
    }

    pub fn cgroup(&self) -> PathBuf {
        format!("/sys/fs/cgroup/default/{}", self.id).into()
    }
}

impl Drop for Container {
    fn drop(&mut self) {
        try_sh(&format!("ctr task rm -f {0} || true; ctr container rm {0}", self.id));
        let _ = fs::remove_file(self.log_path());
    }
}
