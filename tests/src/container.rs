//! Starts and controls containers with `ctr`, as a user would.

use std::fs;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU32, Ordering};

use containerd_shim_protos::ttrpc::context::{self, Context};
use containerd_shim_protos::{Client, TaskClient, api};
use rustix::process::Signal;

use crate::host::{ROOT, processes, signal};
use crate::shell::{Outcome, TIMEOUT, eventually, quote, sh, try_sh};

/// The lab's busybox image.
pub const BUSYBOX: &str = "localhost/busybox:lab";
/// The lab's Debian image with Python.
pub const PYTHON: &str = "localhost/python:lab";

/// A runtime, with the snapshotter that it runs on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Runtime {
    /// runc on containerd's overlayfs snapshotter. Its behaviour is the reference for Smolder's.
    Runc,
    /// runc on Smolder's snapshotter.
    RuncOnSmolderSnapshots,
    /// Smolder's shim on Smolder's snapshotter.
    Smolder,
    /// Smolder's shim on the snapshotter with this name.
    SmolderOn(&'static str),
}

/// A container in the namespace `default`. Dropping this removes the container, whatever its state.
pub struct Container {
    /// containerd's ID for the container.
    pub id: String,
}

/// Returns a name that begins with `prefix` and that no other call in this process returns.
pub fn unique(prefix: &str) -> String {
    static COUNT: AtomicU32 = AtomicU32::new(0);
    format!("{prefix}-{}-{}", std::process::id(), COUNT.fetch_add(1, Ordering::Relaxed))
}

impl Runtime {
    /// Returns the start of a `ctr run` command for this runtime.
    pub fn ctr_run(self) -> String {
        match self {
            Self::Runc => "ctr run".into(),
            Self::RuncOnSmolderSnapshots => "ctr run --snapshotter smolder".into(),
            Self::Smolder => Self::SmolderOn("smolder").ctr_run(),
            Self::SmolderOn(snapshotter) => {
                format!("ctr run --snapshotter {snapshotter} --runtime io.containerd.smolder.v2")
            }
        }
    }

    /// Returns a command that runs `script` in a new container and then removes the container.
    pub fn command(self, flags: &str, image: &str, script: &str) -> String {
        format!("{} --rm {flags} {image} {} sh -c {}", self.ctr_run(), unique("once"), quote(script))
    }

    /// Runs `script` in busybox, and waits for it to end.
    pub fn run(self, flags: &str, script: &str) -> Outcome {
        try_sh(&self.command(flags, BUSYBOX, script))
    }

    /// Starts `script` in busybox, with its output going to [`Container::log`].
    pub fn start(self, flags: &str, script: &str) -> Container {
        self.start_in(BUSYBOX, flags, script)
    }

    /// Starts `script` in `image`, with its output going to [`Container::log`].
    pub fn start_in(self, image: &str, flags: &str, script: &str) -> Container {
        let container = Container::named();
        let id = &container.id;
        let log = container.log_path();
        sh(&format!(
            "{} -d --log-uri file://{} {flags} {image} {id} sh -c {}",
            self.ctr_run(),
            log.display(),
            quote(script)
        ));
        container
    }

    /// Starts a busybox container whose init process only sleeps.
    pub fn idle(self, flags: &str) -> Container {
        self.start(flags, "exec sleep infinity")
    }
}

/// Returns a context for a call to a shim, with a timeout that only a hang reaches.
pub fn call_context() -> Context {
    context::with_duration(TIMEOUT)
}

impl Container {
    /// Chooses an ID, and creates nothing. The caller creates the container, and this value removes it.
    pub fn named() -> Self {
        Self { id: unique("box") }
    }

    /// Returns the file that the container's output goes to.
    pub fn log_path(&self) -> PathBuf {
        format!("/tmp/{}.log", self.id).into()
    }

    /// Returns the container's output so far.
    pub fn log(&self) -> String {
        fs::read_to_string(self.log_path()).unwrap_or_default()
    }

    /// Waits until the container's output has `text` in it.
    pub fn await_log(&self, text: &str) {
        eventually(&format!("the log has {text:?}"), || self.log().contains(text));
    }

    /// Runs `ctr task VERB ID`.
    pub fn task(&self, verb: &str) -> Outcome {
        try_sh(&format!("ctr task {verb} {}", self.id))
    }

    /// Returns a `ctr task exec` command that runs `script` in the container.
    pub fn exec_command(&self, flags: &str, script: &str) -> String {
        format!("ctr task exec --exec-id {} {flags} {} sh -c {}", unique("exec"), self.id, quote(script))
    }

    /// Runs `script` in the container as an exec, and waits for it to end.
    pub fn exec(&self, script: &str) -> Outcome {
        try_sh(&self.exec_command("", script))
    }

    /// Returns the task's status as `ctr task ls` shows it, or `ABSENT` if there is no task.
    pub fn status(&self) -> String {
        let tasks = sh("ctr task ls");
        let row =
            tasks.lines().map(|row| row.split_whitespace().collect::<Vec<_>>()).find(|row| row[0] == self.id);
        row.map_or("ABSENT", |row| row[2]).into()
    }

    /// Connects to the shim's Task service, for the calls that `ctr` has no command for.
    pub fn shim(&self) -> TaskClient {
        let bootstrap =
            format!("/run/containerd/io.containerd.runtime.v2.task/default/{}/bootstrap.json", self.id);
        let bootstrap: serde_json::Value = serde_json::from_slice(&fs::read(bootstrap).unwrap()).unwrap();
        let address = bootstrap["address"].as_str().or(bootstrap["Address"].as_str()).unwrap();
        TaskClient::new(Client::connect(address).unwrap())
    }

    /// Returns the PIDs of the shim and of the task, on the host.
    pub fn pids(&self) -> api::ConnectResponse {
        self.shim()
            .connect(call_context(), &api::ConnectRequest { id: self.id.clone(), ..Default::default() })
            .unwrap()
    }

    /// Pauses and resumes the task.
    pub fn cycle(&self) {
        self.pause();
        self.resume();
    }

    /// Pauses the task by a call to its shim. Starting `ctr` would take most of the time in the lab.
    pub fn pause(&self) {
        self.shim()
            .pause(call_context(), &api::PauseRequest { id: self.id.clone(), ..Default::default() })
            .unwrap();
    }

    /// Resumes the task by a call to its shim.
    pub fn resume(&self) {
        self.shim()
            .resume(call_context(), &api::ResumeRequest { id: self.id.clone(), ..Default::default() })
            .unwrap();
    }

    /// Runs `smolder VERB ID`.
    pub fn smolder(&self, verb: &str) -> Outcome {
        try_sh(&format!("smolder {verb} {}", self.id))
    }

    /// Makes the checkpoint `name`.
    pub fn checkpoint(&self, name: &str) {
        assert_eq!(sh(&format!("smolder checkpoint {} {name}", self.id)), name);
    }

    /// Runs `smolder rollback` to the checkpoint `name`.
    pub fn roll_back(&self, name: &str) -> Outcome {
        try_sh(&format!("smolder rollback {} {name}", self.id))
    }

    /// Returns one field of `smolder inspect --json`.
    pub fn field(&self, name: &str) -> serde_json::Value {
        serde_json::from_str::<serde_json::Value>(&self.smolder("inspect --json").ok()).unwrap()[name].take()
    }

    /// Waits until `smolder inspect` shows `state`.
    pub fn await_state(&self, state: &str) {
        eventually(&format!("the sandbox's state is {state}"), || self.field("state") == state);
    }

    /// Puts the sandbox in standby, and returns the size of its finished snapshot.
    pub fn snapshot_bytes(&self) -> u64 {
        self.smolder("standby").ok();
        self.await_snapshot();
        self.field("snapshot_bytes").as_u64().unwrap()
    }

    /// Waits until a suspended sandbox's snapshot is merged, which happens in the background.
    pub fn await_snapshot(&self) {
        eventually("the snapshot is finished", || self.field("snapshot_bytes").is_u64());
    }

    /// Returns the sandbox's directory, which holds its jail and its VM snapshot.
    pub fn sandbox_dir(&self) -> String {
        sh(&format!(
            "shopt -s nullglob; echo {ROOT}/{{snapshots,converted/containers}}/*/sandboxes/default+{}",
            self.id
        ))
    }

    /// Waits for the init process to end, and returns its exit status.
    pub fn wait(&self) -> u32 {
        self.shim()
            .wait(call_context(), &api::WaitRequest { id: self.id.clone(), ..Default::default() })
            .unwrap()
            .exit_status
    }

    /// Deletes the stopped task, and asserts that containerd reports the exit `status`, which must not be 0.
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
        // `ctr task ls` omits the task as soon as its shim is gone, while containerd is still cleaning up.
        let bundle = format!("/run/containerd/io.containerd.runtime.v2.task/default/{}", self.id);
        eventually("containerd has removed the task's bundle", || !PathBuf::from(&bundle).exists());
    }

    /// Returns the directory in `/proc` of the container's VMM.
    pub fn vmm(&self) -> PathBuf {
        let is_in_cgroup = |process: &PathBuf| {
            let cgroup = fs::read_to_string(process.join("cgroup")).unwrap_or_default();
            cgroup.trim_end().split('/').any(|component| component == self.id)
        };
        // A VMM that waits for a rollback has no snapshot yet.
        let mut vmms = processes("firecracker").into_iter().filter(|vmm| vmm.join("root/vmstate").exists());
        vmms.find(is_in_cgroup).expect("the container has a VMM")
    }

    /// Waits for the VMM that is started for the next rollback, and returns its directory in `/proc`.
    pub fn await_successor(&self) -> PathBuf {
        let socket = PathBuf::from(self.sandbox_dir()).join("next-jail/firecracker/vm/root/api");
        eventually("a VMM waits for a rollback", || socket.exists());
        processes("firecracker").into_iter().find(|vmm| !vmm.join("root/vmstate").exists()).unwrap()
    }

    /// Kills the container's VMM, and removes the task that this ends.
    pub fn crash(&self) {
        signal(&self.vmm(), Signal::KILL);
        self.wait();
        self.assert_removed_with(137);
    }

    /// Kills the task unless it has ended, and removes it. That saves the container's files.
    pub fn stop(&self) {
        let killed = self.task("kill -s KILL");
        assert!(killed.status == 0 || killed.stderr.contains("already finished"), "{killed:?}");
        self.wait();
        self.task("rm").ok();
    }

    /// Starts a new task for the container, with its output going to the end of [`Self::log`].
    pub fn start_again(&self) {
        self.task(&format!("start -d --log-uri file://{}", self.log_path().display())).ok();
    }

    /// Returns the file in which the host keeps the container's files. The container must have a task.
    pub fn journal(&self) -> PathBuf {
        PathBuf::from(self.sandbox_dir()).ancestors().nth(2).unwrap().join("upper.journal")
    }

    /// Stops the container's VMM with SIGSTOP, so that the guest does not answer while `action` runs.
    pub fn with_vmm_stopped<T>(&self, action: impl FnOnce() -> T) -> T {
        let vmm = self.vmm();
        signal(&vmm, Signal::STOP);
        let result = action();
        signal(&vmm, Signal::CONT);
        result
    }

    /// Returns the container's cgroup on the host.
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
