//! Everything that a sandbox holds on the host, whether or not its VM is running.

use std::path::PathBuf;
use std::rc::Rc;

use smolder_config::{Config, Schedule, Settings, StorageName, VmSize};
use smolder_proto::request::Kind;
use smolder_vm_snapshot::{CheckpointStore, Name};

use super::connections::Connections;
use super::freshness::Freshness;
use super::history::History;
use super::memory::PendingCeiling;
use super::port_forward::PortForwards;
use super::resume::Resume;
use crate::agent::{AgentClient, AgentEvents};
use crate::bucket::Bucket;
use crate::containers::Containers;
use crate::env::Env;
use crate::error::{Error, Result};
use crate::host::Host;
use crate::network::{Egress, FirewallWatch, Network};
use crate::shares::{FileServer, RootfsProxy};
use crate::storage::Storage;
use crate::vm::{DeviceMap, Rates, Snapshot, SpillFile, Successor, spill_bytes};

/// What is fixed about a sandbox when it is created.
pub struct SandboxSpec {
    pub config: Config,
    pub namespace: String,
    pub bucket: Option<Bucket>,
    pub is_pod: bool,
    /// Whether containerd has passed the mounts of a snapshot. Otherwise the root filesystem is the spec's `root.path`.
    pub has_containerd_snapshot: bool,
    /// How many network interfaces the client is known to add by the time of Start.
    pub expected_nics: usize,
    pub schedule: Schedule,
    pub rates: Rates,
    /// nerdctl's name for the container, or a pod's `NAMESPACE/NAME`. It is empty if there is no such name.
    pub name: String,
    /// The hostname that a guest is given when it comes from another sandbox's checkpoint.
    pub clone_hostname: String,
    pub kubernetes_namespace: Option<String>,
    /// For a pod, the checkpoint that its only container starts from.
    pub pod_checkpoint: Option<String>,
    /// What the annotations ask for.
    pub settings: Settings,
    /// What the sandbox container's tmpfs mounts may hold together.
    pub scratch_bytes: u64,
    /// The UID of the pod's Kubernetes object.
    pub pod_uid: Option<String>,
    /// The directory of a pod's logs.
    pub log_dir: Option<PathBuf>,
    /// The memory limit that the parent of the sandbox's cgroup had at the start.
    pub first_memory_ceiling: Option<u64>,
}

/// The parts of a sandbox on the host. Each part keeps its own invariants, and the functions of this module's
/// siblings each combine some of the parts into one operation.
pub(crate) struct HostResources {
    pub(super) env: Env,
    pub(super) spec: Rc<SandboxSpec>,
    /// The size of the present guest. A guest that has run before keeps its size, whatever the spec says.
    pub(super) vm_size: VmSize,
    pub(super) pending_ceiling: PendingCeiling,
    pub(super) host: Rc<Host>,
    pub(super) network: Network,
    pub(super) egress: Egress,
    pub(super) agent: AgentClient,
    pub(super) agent_events: AgentEvents,
    pub(super) snapshot: Snapshot,
    pub(super) successor: Successor,
    pub(super) history: History,
    pub(super) storage: Storage,
    /// The destinations of the sandbox container's bind mounts, in the order in which the guest numbers their shares.
    pub(super) bind_mounts: Vec<PathBuf>,
    /// A sandbox with no shares has no file server, unless it is a pod.
    pub(super) file_server: Option<FileServer>,
    pub(super) rootfs_proxy: RootfsProxy,
    /// What keeps programs on the host from reading stale files in a converted root filesystem.
    pub(super) freshness: Freshness,
    pub(super) connections: Connections,
    /// The listener for `kubectl port-forward`. Only a pod has it.
    pub(super) port_forwards: Option<PortForwards>,
    /// What notices firewall rules in the network namespace. Only a pod has it.
    pub(super) firewall: Option<FirewallWatch>,
    /// Only a pod with `smolder.resume` has this.
    pub(super) resume: Option<Resume>,
    /// A warning about how a pod has started. Nobody reads the output of a pod's sandbox container, so each pod container's log gets it.
    pub(super) pod_warning: Option<String>,
}

impl SandboxSpec {
    /// Returns the sandbox's name, without the Kubernetes namespace that a pod's name begins with.
    pub fn short_name(&self) -> &str {
        self.name.rsplit('/').next().unwrap_or_default()
    }

    pub fn checkpoint_store(&self) -> CheckpointStore {
        CheckpointStore::new(&self.config, &self.namespace)
    }

    /// Parses a checkpoint's name. A pod can name only the checkpoints of its own Kubernetes namespace.
    pub fn checkpoint_name(&self, text: &str) -> Result<Name> {
        Name::within(self.kubernetes_namespace.as_deref(), text).map_err(Error::Store)
    }

    /// Returns the full name of a volume or a drive. A pod can name only those of its own Kubernetes namespace.
    pub fn storage_name(&self, name: &StorageName) -> Result<StorageName> {
        name.within(self.kubernetes_namespace.as_deref()).map_err(Error::Invalid)
    }
}

impl HostResources {
    pub(super) fn devices(&self) -> DeviceMap {
        DeviceMap::new(self.network.nic_count(), self.spec.is_pod, self.storage.disks.count(), &self.vm_size)
    }

    pub(super) fn spill_file(&self) -> SpillFile {
        SpillFile::of(self.snapshot.dir())
    }

    pub(super) fn spill_bytes(&self) -> Option<u64> {
        spill_bytes(&self.vm_size, self.spec.is_pod)
    }

    /// Returns a client for requests whose work grows with the container's files.
    pub(super) fn with_file_timeout(&self, agent: &AgentClient) -> AgentClient {
        agent.with_timeout(self.spec.config.timeouts.snapshot.0)
    }

    pub(super) fn set_vm_size(&mut self, containers: &mut Containers, size: VmSize) {
        self.vm_size = size;
        containers.living_mut().for_each(|container| container.upper.set_size(&size));
        self.env.status.update(|status| status.vm_size = Some(size));
    }

    /// Waits for the rest of a clone's memory, without which no snapshot can be written. A kill gives the wait up.
    pub(super) async fn finish_paging(&mut self) -> Result<()> {
        match self.snapshot.pager() {
            Some(_) => self.env.cancellation.run(self.snapshot.finish_paging()).await,
            None => Ok(()),
        }
    }

    /// Brings a sleeper's memory back from the bucket, if it is there. A kill gives the wait up.
    pub(super) async fn fetch_offloaded(&self) -> Result<()> {
        let offloader = self.snapshot.offloader();
        offloader.stop().await;
        match offloader.id()? {
            Some(_) => self.env.cancellation.run(offloader.fetch()).await,
            None => Ok(()),
        }
    }

    /// Sends the guest its network configuration, if there is one to send.
    pub(super) async fn configure_guest_network(
        &self,
        network: Option<smolder_proto::Network>,
    ) -> Result<()> {
        let Some(network) = network else { return Ok(()) };
        self.agent.execute(Kind::Network(network)).await.map_err(|error| match error {
            Error::Guest(cause) => Error::Guest(format!("cannot set up the guest's network: {cause}")),
            error => error,
        })
    }
}
