//! `checkpoint.json`: where a checkpoint came from, and what a sandbox must know in order to restore it.

use std::collections::BTreeSet;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use smolder_config::{Attachment, Size, Upper, VmSize};
use smolder_store::Gate;

use crate::lineage::Lineage;
use crate::manifest::Manifest;
use crate::pod_state::PodState;

/// The most privileges, or restrictions, that one message names.
const MAX_LISTED: usize = 6;

#[derive(Clone, Default, Serialize, Deserialize)]
enum Format {
    #[default]
    #[serde(rename = "smolder-checkpoint-1")]
    V1,
}

/// The description of a checkpoint.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Record {
    format: Format,
    /// When, and of which sandbox, the checkpoint was made.
    pub origin: Origin,
    /// The container's image.
    pub image: Image,
    /// The guest's processes and its upper.
    pub guest: Guest,
    /// What the guest takes along to the task that restores it.
    #[serde(rename = "heritage")]
    pub metadata: GuestMetadata,
}

/// When, how, and of which sandbox a checkpoint was made.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Origin {
    /// When the checkpoint was made.
    pub unix_millis: u64,
    /// The sandbox's ID.
    pub sandbox: String,
    /// The sandbox's name, which is empty if it had none.
    pub sandbox_name: String,
    /// Whether Smolder chose the checkpoint's name, because the user gave none.
    pub is_unnamed: bool,
    /// Whether `smolder bake` made the checkpoint.
    pub is_baked: bool,
}

/// The image that a container runs.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Image {
    /// The image's name, as the container gave it.
    pub reference: String,
    /// The name of containerd's snapshot of the image's layers.
    pub chain: String,
    /// The digest of the image's manifest, if it is known.
    pub target: Option<String>,
    /// The name of the image disk's directory, which is derived from the contents of the layers.
    pub disk: String,
    /// The snapshotter that has the image's layers, unless that is Smolder's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub snapshotter: Option<String>,
}

impl Image {
    /// Returns the name of the snapshotter that has the image's layers.
    pub fn snapshotter(&self) -> &str {
        self.snapshotter.as_deref().unwrap_or(smolder_config::names::SNAPSHOTTER)
    }
}

/// The processes and the upper that a guest had at a checkpoint.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Guest {
    /// A unique ID of the task under which the guest ran.
    pub task: String,
    /// The IDs of that task's processes which were running.
    pub running: Vec<u32>,
    /// The UIDs under which execs were started, and which still had a process.
    pub users: Vec<u32>,
    /// The PID, in the guest, of the sandbox container's init process.
    #[serde(rename = "first_guest_pid")]
    pub init_guest_pid: u32,
    /// The size of the guest's memory, if that can change.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub memory_mib: Option<u32>,
    /// The upper's limit on bytes.
    pub upper_bytes: u64,
    /// The upper's limit on inodes.
    pub upper_inodes: u64,
    /// Whether the upper is on a writable disk, and not in a tmpfs.
    pub upper_is_on_disk: bool,
    /// How much of the upper stays in memory, if the rest may spill.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub upper_memory_bytes: Option<u64>,
    /// The pod's one container, if the checkpoint is a pod's.
    #[serde(rename = "member")]
    pub pod_container: Option<PodContainer>,
    /// The pod's containers, if the checkpoint is a pod state.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pod_state: Option<PodState>,
}

impl Guest {
    /// Returns whether the guest is a pod's.
    pub fn is_pod(&self) -> bool {
        self.pod_container.is_some() || self.pod_state.is_some()
    }

    /// Returns the number of the disk that holds the record's image.
    pub fn image_slot(&self) -> u32 {
        self.pod_container.as_ref().map_or(0, |container| container.number)
    }
}

/// The container in a pod's checkpoint.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct PodContainer {
    /// The number by which the guest agent knows the container.
    pub number: u32,
    /// The ID by which the guest agent knows the container's init process.
    #[serde(rename = "first_process_id")]
    pub init_process_id: u32,
    /// The PID, in the guest, of the container's init process.
    #[serde(rename = "first_guest_pid")]
    pub init_guest_pid: u32,
    /// The destination of each bind mount, and the number of the share that is mounted there.
    pub shares: Vec<(PathBuf, usize)>,
}

/// The facts about a guest that stay with it from one task to the next.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct GuestMetadata {
    /// The guest's position in the tree of checkpoints.
    pub lineage: Lineage,
    /// What the container's processes were started with.
    #[serde(rename = "grants")]
    pub security: SecurityContext,
    /// The destinations of the sandbox's own bind mounts, in the order in which the guest numbers them.
    #[serde(rename = "binds")]
    pub bind_mounts: Vec<PathBuf>,
    /// The storage settings that have been applied to the guest.
    #[serde(rename = "fittings")]
    pub storage: StorageState,
    /// The sandbox's sets of network rules, apart from the configuration's. A clone inherits them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub network: Vec<smolder_config::NetworkRules>,
}

/// The storage settings that can change while a guest runs, as they have been applied to the guest.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct StorageState {
    /// The path rules that the guest enforces.
    pub gates: Vec<Gate>,
    /// The attached drives, each after the number of its share.
    pub drives: Vec<(usize, Attachment)>,
    /// The paths of the staged directories, in the order in which the guest numbers them from 1.
    pub staged: Vec<PathBuf>,
}

/// The privileges and restrictions with which a container's processes were started, each as a phrase.
///
/// A running process cannot be given another user, seccomp filter or mount table. So a container may
/// restore a checkpoint only if its spec allows what the checkpoint's processes have.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SecurityContext {
    /// What the processes may do. The spec of a container that restores them may grant more.
    #[serde(rename = "powers")]
    pub privileges: BTreeSet<String>,
    /// What confines the processes. The spec of a container that restores them may require less.
    #[serde(rename = "terms")]
    pub restrictions: BTreeSet<String>,
}

impl SecurityContext {
    /// Adds a property that a restoring container's spec can neither lack nor add.
    pub fn add_invariant(&mut self, invariant: String) {
        self.privileges.insert(invariant.clone());
        self.restrictions.insert(invariant);
    }

    /// Describes each way in which this context does not fit a container whose spec asks for `wanted`.
    pub fn incompatibilities(&self, wanted: &Self) -> Vec<String> {
        let mut found = Vec::new();
        if let Some(excess) = list_difference(&self.privileges, &wanted.privileges) {
            found.push(format!("it has {excess}, which the container does not"));
        }
        if let Some(missing) = list_difference(&wanted.restrictions, &self.restrictions) {
            found.push(format!("the container has {missing}, which it does not"));
        }
        found
    }
}

/// Lists, for a message, the first few members of `set` that `other` lacks. Returns `None` if there are none.
fn list_difference(set: &BTreeSet<String>, other: &BTreeSet<String>) -> Option<String> {
    let difference: Vec<_> = set.difference(other).map(String::as_str).collect();
    match difference.len() {
        0 => None,
        1..=MAX_LISTED => Some(difference.join(", ")),
        count => Some(format!("{} and {} more", difference[..MAX_LISTED].join(", "), count - MAX_LISTED)),
    }
}

impl Record {
    /// Makes a record in the current format.
    pub fn new(origin: Origin, image: Image, guest: Guest, metadata: GuestMetadata) -> Self {
        Self { format: Format::V1, origin, image, guest, metadata }
    }

    /// Returns the size of the checkpoint's guest. `manifest` must be the checkpoint's own.
    pub fn vm_size(&self, manifest: &Manifest) -> VmSize {
        let upper = Upper {
            size: Size(self.guest.upper_bytes),
            inodes: self.guest.upper_inodes,
            is_on_disk: self.guest.upper_is_on_disk,
            memory: self.guest.upper_memory_bytes.map(Size),
        };
        manifest.vm_size(self.guest.memory_mib, upper)
    }
}
