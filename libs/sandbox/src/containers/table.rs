//! The processes of one container. The table publishes their status, and tells clients of their starts and exits.

use std::collections::BTreeMap;
use std::ops::{Index, IndexMut};

use tokio::time::Instant;

use super::process::{DRAIN_TIMEOUT, Process};
use crate::agent::GuestStats;
use crate::env::Env;
use crate::error::{Error, Result};
use crate::frontend::TaskEvent;
use crate::id::{ContainerId, ProcessId};
use crate::request::CreateRequest;
use crate::status::{ContainerStatus, KILLED, ProcessState};
use crate::stdio::Stdin;

const MAX_EXECS: usize = 1024;
const MAX_LISTED_PIDS: usize = 1 << 16;

pub struct ProcessTable {
    env: Env,
    container: ContainerId,
    /// This always has the init process.
    processes: BTreeMap<ProcessId, Process>,
    /// The PIDs that the guest last reported for the container.
    guest_pids: Vec<u32>,
}

/// The part of a sandbox's activity that comes from clients attached to its processes.
#[derive(Default)]
pub struct ClientActivity {
    /// The bytes that processes with an attached client have written.
    pub output_bytes: u64,
    /// A client reads the output of some process.
    pub is_attached: bool,
    /// A client waits for an exec that has no terminal. If that exec waited for a timer in standby, its client would
    /// wait for ever.
    pub awaits_an_exec: bool,
}

impl ProcessTable {
    /// Makes a table that clients cannot see before [`Self::publish`].
    pub(super) fn new(env: Env, container: ContainerId, init: Process) -> Self {
        Self { env, container, processes: [(ProcessId::Init, init)].into(), guest_pids: Vec::new() }
    }

    pub(super) fn publish(&self, request: Box<CreateRequest>, pid: u32) {
        self.init().set_pid(pid);
        let container = ContainerStatus {
            bundle: request.bundle.clone(),
            processes: [(ProcessId::Init, self.init().subscribe())].into(),
            ..ContainerStatus::default()
        };
        self.env.status.update(|status| drop(status.containers.insert(self.container.clone(), container)));
        self.env.publish(&self.container, TaskEvent::Created { request, pid });
    }

    /// Removes a stopped container from the status, and tells clients that its task is deleted.
    pub(super) fn unpublish(&self) {
        self.env.status.update(|status| drop(status.containers.remove(&self.container)));
        if let ProcessState::Stopped(exit) = self.init().state() {
            self.env.publish(&self.container, TaskEvent::Deleted { pid: self.init().pid(), exit });
        }
    }

    pub fn init(&self) -> &Process {
        &self[&ProcessId::Init]
    }

    pub fn get(&self, id: &ProcessId) -> Option<&Process> {
        self.processes.get(id)
    }

    pub fn find_by_guest_id(&self, guest_id: u32) -> Option<&ProcessId> {
        self.processes.iter().find(|(_, process)| process.guest_id() == guest_id).map(|(id, _)| id)
    }

    pub fn running(&self) -> impl Iterator<Item = &Process> {
        self.processes.values().filter(|process| process.is_running())
    }

    /// Refuses another exec if the container has as many as it may have.
    pub fn check_capacity(&self) -> Result<()> {
        if self.processes.len() > MAX_EXECS {
            return Err(Error::Limit("a container can have 1024 execs at a time; delete some"));
        }
        Ok(())
    }

    pub fn add_exec(&mut self, exec_id: String, process: Process) -> Result<()> {
        self.check_capacity()?;
        let id = ProcessId::Exec(exec_id.clone());
        let status = process.subscribe();
        self.env.status.update_container(&self.container, |container| {
            container.processes.insert(id.clone(), status);
        });
        self.processes.insert(id, process);
        self.env.publish(&self.container, TaskEvent::ExecAdded(exec_id));
        Ok(())
    }

    pub fn remove_exec(&mut self, id: &ProcessId) {
        self.processes.remove(id);
        self.env.status.update_container(&self.container, |container| drop(container.processes.remove(id)));
    }

    pub fn mark_started(&mut self, id: &ProcessId, stdin: Option<Stdin>) {
        self[id].mark_started(stdin);
        self.env.publish(&self.container, TaskEvent::Started { process: id.clone(), pid: self[id].pid() });
    }

    /// Returns a future that marks a process as stopped and tells clients, once its last output is delivered.
    /// `status` is used only if the guest has reported none.
    pub fn stop(&mut self, id: &ProcessId, status: u32) -> impl Future<Output = ()> + use<> {
        self.stop_by(id, status, Instant::now() + DRAIN_TIMEOUT)
    }

    /// Stops every process, because the container is gone. The init process is stopped last, with `status`.
    pub async fn stop_all(&mut self, status: u32) {
        let deadline = Instant::now() + DRAIN_TIMEOUT;
        self.env.status.update_container(&self.container, |container| container.guest_pids.clear());
        self.processes.values().for_each(Process::end_streams);
        for id in self.exec_ids(|_| true) {
            let status = self.status_without_exit(&id);
            self.stop_by(&id, status, deadline).await;
        }
        self.stop_by(&ProcessId::Init, status, deadline).await;
    }

    /// Stops the started execs that do not exist in a guest which has replaced the last one. `kept` has the guest
    /// IDs of the processes that the new guest has.
    pub async fn stop_execs_except(&mut self, kept: &[u32]) {
        let deadline = Instant::now() + DRAIN_TIMEOUT;
        let goes_on = |exec: &Process| exec.is_running() && kept.contains(&exec.guest_id());
        for id in self.exec_ids(|exec| exec.state() == ProcessState::Running && !goes_on(exec)) {
            self[&id].end_streams();
            self.stop_by(&id, KILLED, deadline).await;
        }
    }

    /// Returns the status of an exec for which the guest will report no exit. As under runc, an exec that was never
    /// started has the status 0.
    pub fn status_without_exit(&self, id: &ProcessId) -> u32 {
        if self[id].state() == ProcessState::Created { 0 } else { KILLED }
    }

    pub(super) fn record_stats(&mut self, stats: GuestStats) {
        self.guest_pids = stats.pids;
        self.guest_pids.truncate(MAX_LISTED_PIDS);
        self.env.status.update_container(&self.container, |container| {
            container.guest_pids.clone_from(&self.guest_pids);
            container.upper_bytes = stats.upper_bytes;
            container.upper_inodes = stats.upper_inodes;
            if !stats.cgroup_files.is_empty() {
                container.cgroup_files = stats.cgroup_files;
            }
        });
    }

    /// Returns whether a running process was missing from the guest's last list of PIDs. That process has exited,
    /// and the guest has yet to report it.
    pub(super) fn has_unreported_exit(&self) -> bool {
        self.running().any(|process| !self.guest_pids.contains(&process.guest_pid()))
    }

    pub(super) fn add_client_activity(&mut self, activity: &mut ClientActivity) {
        for (id, process) in &mut self.processes {
            // containerd always reads the output of a pod container's init process, for the container's log.
            if *id == ProcessId::Init && self.container != ContainerId::Sandbox {
                continue;
            }
            if let Some(bytes) = process.attached_output_bytes() {
                activity.output_bytes += bytes;
                activity.is_attached = true;
                activity.awaits_an_exec |= *id != ProcessId::Init && process.spec().terminal.is_none();
            }
        }
    }

    fn exec_ids(&self, is_wanted: impl Fn(&Process) -> bool) -> Vec<ProcessId> {
        let execs = self.processes.iter().filter(|(id, _)| **id != ProcessId::Init);
        execs.filter(|(_, exec)| is_wanted(exec)).map(|(id, _)| id.clone()).collect()
    }

    fn stop_by(
        &mut self,
        id: &ProcessId,
        status: u32,
        deadline: Instant,
    ) -> impl Future<Output = ()> + use<> {
        let state = self[id].state();
        let stopping = (!matches!(state, ProcessState::Stopped(_))).then(|| self[id].stop(status, deadline));
        // Clients are told of no exit for an exec that never ran.
        let is_reported = state == ProcessState::Running || *id == ProcessId::Init;
        let env = self.env.clone();
        let container = self.container.clone();
        let process = id.clone();
        let pid = self[id].pid();
        async move {
            let Some(stopping) = stopping else { return };
            let exit = stopping.await;
            if is_reported {
                env.publish(&container, TaskEvent::Exited { process, pid, exit });
            }
        }
    }
}

impl Index<&ProcessId> for ProcessTable {
    type Output = Process;

    fn index(&self, id: &ProcessId) -> &Process {
        self.processes.get(id).expect("admission has checked that the process exists")
    }
}

impl IndexMut<&ProcessId> for ProcessTable {
    fn index_mut(&mut self, id: &ProcessId) -> &mut Process {
        self.processes.get_mut(id).expect("admission has checked that the process exists")
    }
}
