//! The containers of a sandbox, from their Create to their Delete.
//!
//! A plain sandbox has only its sandbox container. In a pod, the pod containers may outlast the sandbox container,
//! but only as stopped tasks that wait to be deleted.

mod budget;
mod bundle;
mod container;
mod journal;
mod limits;
mod privileges;
mod process;
mod table;
mod upper;
mod usage;
mod whole;

use std::collections::BTreeMap;
use std::ops::{Index, IndexMut};
use std::task::Poll;
use std::time::Duration;

use tokio::net::UnixStream;

pub(crate) use self::budget::PieceBudget;
pub(crate) use self::bundle::Bundle;
pub(crate) use self::container::Container;
pub(crate) use self::journal::{JournalState, JournalWriter, SaveIf, room_bytes, sync_millis};
pub(crate) use self::process::Process;
pub(crate) use self::table::ClientActivity;
pub use self::upper::Upper;
pub(crate) use self::usage::UsageReport;
use crate::agent::{AgentClient, GuestStats};
use crate::error::{Error, Result};
use crate::id::{ContainerId, ProcessId};
use crate::status::StatusPublisher;

#[derive(Default)]
pub(crate) struct Containers {
    all: BTreeMap<ContainerId, Container>,
    is_pod: bool,
    is_resumable: bool,
    /// The value of `smolder.upper.sync`, if the uppers of the pod containers are saved in the background.
    pod_sync_interval: Option<Duration>,
}

impl Containers {
    pub fn new(sandbox: Container, is_pod: bool) -> Self {
        Self { all: [(ContainerId::Sandbox, sandbox)].into(), is_pod, ..Self::default() }
    }

    /// Returns whether this is a pod with `smolder.resume`, whose containers are held where others would be stopped.
    pub fn is_resumable(&self) -> bool {
        self.is_resumable
    }

    pub fn mark_resumable(&mut self, pod_sync_interval: Option<Duration>) {
        self.is_resumable = true;
        self.pod_sync_interval = pod_sync_interval;
    }

    pub fn pod_sync_interval(&self) -> Option<Duration> {
        self.pod_sync_interval
    }

    /// Returns the value of `smolder.upper.sync`, if any upper is saved in the background.
    pub fn sync_interval(&self) -> Option<Duration> {
        self.pod_sync_interval.or(self.sandbox().upper.sync_interval())
    }

    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    pub fn is_pod(&self) -> bool {
        self.is_pod
    }

    pub fn sandbox(&self) -> &Container {
        &self[&ContainerId::Sandbox]
    }

    pub fn sandbox_mut(&mut self) -> &mut Container {
        &mut self[&ContainerId::Sandbox]
    }

    /// Returns the client for requests about the whole guest.
    pub fn agent(&self) -> &AgentClient {
        &self.sandbox().agent
    }

    pub fn get(&self, id: &ContainerId) -> Option<&Container> {
        self.all.get(id)
    }

    pub fn process(&self, container: &ContainerId, process: &ProcessId) -> Option<&Process> {
        self.get(container)?.processes.get(process)
    }

    pub fn insert(&mut self, id: ContainerId, container: Container) {
        self.all.insert(id, container);
    }

    /// Runs a container's poststop hooks, and then forgets the container. Its processes must have been stopped,
    /// unless it was never published.
    pub async fn remove(&mut self, id: &ContainerId) {
        self[id].hooks.run_poststop().await;
        if let Some(container) = self.all.remove(id).filter(Container::is_published) {
            container.processes.unpublish();
        }
    }

    /// Returns the containers that have not stopped.
    pub fn living(&self) -> impl Iterator<Item = (&ContainerId, &Container)> {
        self.all.iter().filter(|(_, container)| !container.has_stopped())
    }

    pub fn living_mut(&mut self) -> impl Iterator<Item = &mut Container> {
        self.all.values_mut().filter(|container| !container.has_stopped())
    }

    pub fn living_pod_containers(&self) -> impl Iterator<Item = (&ContainerId, &Container)> {
        self.living().filter(|(id, _)| **id != ContainerId::Sandbox)
    }

    /// Returns the container that checkpoints and file changes are about. That is the sandbox container of a plain
    /// sandbox, and the only living pod container of a pod.
    pub fn workload(&self) -> Result<(&ContainerId, &Container)> {
        if !self.is_pod {
            return Ok((&ContainerId::Sandbox, self.sandbox()));
        }
        match self.living_pod_containers().collect::<Vec<_>>()[..] {
            [only] => Ok(only),
            _ => Err(Error::WrongState("this is for pods in which exactly one container runs")),
        }
    }

    /// Returns the [`Self::workload`], or the sandbox container of a pod that has none.
    pub fn workload_or_sandbox(&self) -> &Container {
        self.workload().map_or(self.sandbox(), |(_, workload)| workload)
    }

    /// Finds a process by the ID that the guest has for it.
    pub fn find_by_guest_id(&self, guest_id: u32) -> Option<(ContainerId, ProcessId)> {
        self.all.iter().find_map(|(id, container)| {
            Some((id.clone(), container.processes.find_by_guest_id(guest_id)?.clone()))
        })
    }

    /// Publishes the statistics that the guest has reported for container `id`, and those that came with them.
    pub fn record_stats(&mut self, status: &StatusPublisher, id: &ContainerId, mut stats: GuestStats) {
        for container in self.living_mut().filter(|container| container.agent.container() != 0) {
            if let Some(stats) = stats.pod_containers.remove(&container.agent.container()) {
                container.record_stats(stats);
            }
        }
        status.update(|status| {
            status.peak_scratch_bytes = stats.peak_scratch_bytes;
            status.peak_process_bytes = stats.peak_process_bytes;
        });
        self[id].record_stats(stats);
    }

    /// Returns whether a process was exiting when the guest last reported its PIDs.
    pub fn has_unreported_exit(&self) -> bool {
        self.all.values().any(|container| container.processes.has_unreported_exit())
    }

    pub fn client_activity(&mut self) -> ClientActivity {
        let mut activity = ClientActivity::default();
        for container in self.all.values_mut() {
            container.processes.add_client_activity(&mut activity);
        }
        activity
    }

    /// Forgets the exec users that have no process left. The guest must be running.
    pub async fn forget_departed_users(&mut self) {
        for container in self.living_mut() {
            container.privileges.forget_departed_users(&container.agent).await;
        }
    }

    /// Waits for the snapshotter to ask for a container's upper.
    pub async fn next_save_request(&self) -> (ContainerId, UnixStream) {
        std::future::poll_fn(|context| {
            for (id, container) in &self.all {
                if let Some(listener) = &container.save_requests
                    && let Poll::Ready(Ok((snapshotter, _))) = listener.poll_accept(context)
                {
                    return Poll::Ready((id.clone(), snapshotter));
                }
            }
            Poll::Pending
        })
        .await
    }
}

impl Index<&ContainerId> for Containers {
    type Output = Container;

    fn index(&self, id: &ContainerId) -> &Container {
        self.all.get(id).expect("admission has checked that the container exists")
    }
}

impl IndexMut<&ContainerId> for Containers {
    fn index_mut(&mut self, id: &ContainerId) -> &mut Container {
        self.all.get_mut(id).expect("admission has checked that the container exists")
    }
}
