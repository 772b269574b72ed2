//! `checkpoint.json`: what a checkpoint is, and what a sandbox must know in order to go on from it.

use std::collections::BTreeSet;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use smolder_config::{Attachment, Size, Upper, VmSize};
use smolder_store::Gate;

use crate::{Lineage, Manifest};

#[derive(Clone, Default, Serialize, Deserialize)]
enum Format {
    #[default]
    #[serde(rename = "smolder-checkpoint-1")]
    V1,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Record {
    format: Format,
    pub origin: Origin,
    pub image: Image,
    pub guest: Guest,
    #[serde(rename = "heritage")]
    pub metadata: GuestMetadata,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Origin {
    pub unix_millis: u64,
    /// Its ID, and its name if it had one.
    pub sandbox: String,
    pub sandbox_name: String,
    /// Smolder chose the checkpoint's name.
    pub is_unnamed: bool,
    pub is_baked: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Image {
    /// As the container named it.
    pub reference: String,
    /// containerd's snapshot of its layers, and the digest of its manifest if that is known.
    pub chain: String,
    pub target: Option<String>,
    /// The name of its disk's folder, which follows from the content of its layers.
    pub disk: String,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Guest {
    /// Tells the task that it ran under from every other.
    pub task: String,
    /// The IDs of that task's processes which were running.
    pub running: Vec<u32>,
    /// Those of its execs' users that still had a process.
    pub users: Vec<u32>,
    #[serde(rename = "first_guest_pid")]
    pub init_guest_pid: u32,
    pub upper_bytes: u64,
    pub upper_inodes: u64,
    #[serde(default)]
    pub upper_is_on_disk: bool,
    /// A pod's one container.
    #[serde(rename = "member")]
    pub pod_container: Option<PodContainer>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct PodContainer {
    pub number: u32,
    #[serde(rename = "first_process_id")]
    pub init_process_id: u32,
    #[serde(rename = "first_guest_pid")]
    pub init_guest_pid: u32,
    /// The number of the share that it has on each destination.
    pub shares: Vec<(PathBuf, usize)>,
}

/// What stays with a guest from task to task.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct GuestMetadata {
    pub lineage: Lineage,
    #[serde(rename = "grants")]
    pub security: SecurityContext,
    /// The destinations of the sandbox's own bind mounts, in the order in which the guest numbers them.
    #[serde(rename = "binds")]
    pub bind_mounts: Vec<PathBuf>,
    #[serde(default, rename = "fittings")]
    pub storage: StorageState,
}

/// What a guest has of the storage that can change while it runs.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct StorageState {
    pub gates: Vec<Gate>,
    /// With the numbers of their shares.
    pub drives: Vec<(usize, Attachment)>,
    /// The places of its trees, from 1.
    pub staged: Vec<PathBuf>,
}

/// What a container's processes were started with, each in words. A running process cannot be given
/// another user, filter or mount table, so a spec must allow what the checkpoint has.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SecurityContext {
    /// A spec may have more of these,
    #[serde(rename = "powers")]
    pub privileges: BTreeSet<String>,
    /// and fewer of these.
    #[serde(rename = "terms")]
    pub restrictions: BTreeSet<String>,
}

impl SecurityContext {
    /// For something that can be neither taken away nor added.
    pub fn add_invariant(&mut self, fixture: String) {
        self.privileges.insert(fixture.clone());
        self.restrictions.insert(fixture);
    }

    /// Each way in which these do not fit a container whose spec has `wanted`.
    pub fn incompatibilities(&self, wanted: &Self) -> Vec<String> {
        let list = |things: Vec<&String>, words: &str| {
            let more = things.len().checked_sub(6).filter(|&more| more > 0);
            let shown: Vec<_> = things.iter().take(6).map(|thing| thing.as_str()).collect();
            let more = more.map(|more| format!(" and {more} more")).unwrap_or_default();
            (!shown.is_empty()).then(|| words.replace("{}", &(shown.join(", ") + &more)))
        };
        let excess = list(
            self.privileges.difference(&wanted.privileges).collect(),
            "it has {}, which the container does not",
        );
        let lack = list(
            wanted.restrictions.difference(&self.restrictions).collect(),
            "the container has {}, which it does not",
        );
        excess.into_iter().chain(lack).collect()
    }
}

impl Record {
    pub fn new(origin: Origin, image: Image, guest: Guest, heritage: GuestMetadata) -> Self {
        Self { format: Format::V1, origin, image, guest, metadata: heritage }
    }

    pub fn vm_size(&self, manifest: &Manifest) -> VmSize {
        let Guest { upper_bytes, upper_inodes: inodes, upper_is_on_disk: is_on_disk, .. } = self.guest;
        let upper = Upper { size: Size(upper_bytes), inodes, is_on_disk };
        VmSize { cpus: manifest.cpus, memory_mib: manifest.memory_mib, upper }
    }
}
