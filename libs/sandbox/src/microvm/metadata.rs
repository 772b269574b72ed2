//! What a snapshot records about its guest, so that another task can go on from it.

use serde::{Deserialize, Serialize};
use smolder_config::{Size, Upper, VmSize};
use smolder_vm_snapshot::{GuestMetadata, Manifest, SecurityContext};

use super::resources::HostResources;
use crate::containers::{Container, Containers};

#[derive(Serialize, Deserialize)]
enum Format {
    #[serde(rename = "smolder-sleep-1")]
    V1,
}

/// What a suspended sandbox leaves for the container's next task.
///
/// A task does not outlive its shim or its host, but its snapshot does. The next task's Create checks the snapshot,
/// and its Start restores the snapshot with the new task's streams and network.
#[derive(Serialize, Deserialize)]
pub struct SuspendRecord {
    format: Format,
    #[serde(rename = "first_guest_pid")]
    pub init_guest_pid: u32,
    pub last_process_id: u32,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    memory_mib: Option<u32>,
    upper_bytes: u64,
    upper_inodes: u64,
    pub upper_is_on_disk: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    upper_memory_bytes: Option<u64>,
    pub deadline_unix_millis: Option<u64>,
    #[serde(rename = "heritage")]
    pub metadata: GuestMetadata,
    pub checkpoint: String,
}

impl SuspendRecord {
    pub fn new(resources: &HostResources, containers: &Containers) -> Self {
        let upper = resources.vm_size.upper;
        Self {
            format: Format::V1,
            init_guest_pid: containers.sandbox().processes.init().guest_pid(),
            last_process_id: resources.agent.last_process_id(),
            memory_mib: resources.vm_size.memory_range.map(|_| resources.vm_size.memory_mib),
            upper_bytes: upper.size.0,
            upper_inodes: upper.inodes,
            upper_is_on_disk: upper.is_on_disk,
            upper_memory_bytes: upper.memory.map(|memory| memory.0),
            deadline_unix_millis: containers.sandbox().deadlines.ttl_unix_millis,
            metadata: collect(resources, containers, containers.workload_or_sandbox()),
            checkpoint: resources.history.checkpoint().into(),
        }
    }

    pub fn vm_size(&self, manifest: &Manifest) -> VmSize {
        let upper = Upper {
            size: Size(self.upper_bytes),
            inodes: self.upper_inodes,
            is_on_disk: self.upper_is_on_disk,
            memory: self.upper_memory_bytes.map(Size),
        };
        manifest.vm_size(self.memory_mib, upper)
    }
}

/// Returns what the specs allow `workload`. In a pod, that includes what the sandbox container's spec allows.
pub fn allowed_by_specs(containers: &Containers, workload: &Container) -> SecurityContext {
    let mut allowed = workload.privileges.of_spec().clone();
    if containers.is_pod() {
        let pod = containers.sandbox().privileges.of_spec();
        allowed.privileges.extend(pod.privileges.iter().map(|privilege| format!("{privilege} for the pod")));
        allowed
            .restrictions
            .extend(pod.restrictions.iter().map(|restriction| format!("{restriction} for the pod")));
    }
    allowed
}

/// Describes the present guest.
pub fn collect(resources: &HostResources, containers: &Containers, workload: &Container) -> GuestMetadata {
    let mut security = allowed_by_specs(containers, workload);
    security.privileges.extend(workload.privileges.beyond_spec());
    GuestMetadata {
        lineage: resources.history.lineage().clone(),
        security,
        bind_mounts: resources.bind_mounts.clone(),
        storage: resources.storage.applied(),
        network: resources.egress.heritable_rules(),
    }
}

/// Loads the metadata of a restored guest into the sandbox. `name` is the checkpoint that the guest is restored
/// from, or the last one that it made or came from before it was suspended. It is empty if there is no such
/// checkpoint.
pub fn load(resources: &mut HostResources, metadata: GuestMetadata, name: String) {
    resources.history.branch_from(metadata.lineage, name);
    resources.bind_mounts = metadata.bind_mounts;
    resources.storage.set_applied(metadata.storage);
}
