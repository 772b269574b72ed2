//! `checkpoint.json`: what a checkpoint is, and what a sandbox must know in order to go on from it.

use std::collections::BTreeSet;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use smolder_config::{Attachment, Shape, Size, Upper};
use smolder_storage::Gate;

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
    pub heritage: Heritage,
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
    pub first_guest_pid: u32,
    pub upper_bytes: u64,
    pub upper_inodes: u64,
    #[serde(default)]
    pub upper_is_on_disk: bool,
    /// A pod's one container.
    pub member: Option<Member>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Member {
    pub number: u32,
    pub first_process_id: u32,
    pub first_guest_pid: u32,
    /// The number of the share that it has on each destination.
    pub shares: Vec<(PathBuf, usize)>,
}

/// What stays with a guest from task to task.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Heritage {
    pub lineage: Lineage,
    pub grants: Grants,
    /// The destinations of the sandbox's own bind mounts, in the order in which the guest numbers them.
    pub binds: Vec<PathBuf>,
    #[serde(default)]
    pub fittings: Fittings,
}

/// What a guest has of the storage that can change while it runs.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Fittings {
    pub gates: Vec<Gate>,
    /// With the numbers of their shares.
    pub drives: Vec<(usize, Attachment)>,
    /// The places of its trees, from 1.
    pub staged: Vec<PathBuf>,
}

/// What a container's processes were started with, each in words. A running process cannot be given
/// another user, filter or mount table, so a spec must allow what the checkpoint has.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Grants {
    /// A spec may have more of these,
    pub powers: BTreeSet<String>,
    /// and fewer of these.
    pub terms: BTreeSet<String>,
}

impl Grants {
    /// For something that can be neither taken away nor added.
    pub fn fix(&mut self, fixture: String) {
        self.powers.insert(fixture.clone());
        self.terms.insert(fixture);
    }

    /// Each way in which these do not fit a container whose spec has `wanted`.
    pub fn misfits(&self, wanted: &Self) -> Vec<String> {
        let list = |things: Vec<&String>, words: &str| {
            let more = things.len().checked_sub(6).filter(|&more| more > 0);
            let shown: Vec<_> = things.iter().take(6).map(|thing| thing.as_str()).collect();
            let more = more.map(|more| format!(" and {more} more")).unwrap_or_default();
            (!shown.is_empty()).then(|| words.replace("{}", &(shown.join(", ") + &more)))
        };
        let excess =
            list(self.powers.difference(&wanted.powers).collect(), "it has {}, which the container does not");
        let lack =
            list(wanted.terms.difference(&self.terms).collect(), "the container has {}, which it does not");
        excess.into_iter().chain(lack).collect()
    }
}

impl Record {
    pub fn new(origin: Origin, image: Image, guest: Guest, heritage: Heritage) -> Self {
        Self { format: Format::V1, origin, image, guest, heritage }
    }

    pub fn shape(&self, manifest: &Manifest) -> Shape {
        let Guest { upper_bytes, upper_inodes: inodes, upper_is_on_disk: is_on_disk, .. } = self.guest;
        let upper = Upper { size: Size(upper_bytes), inodes, is_on_disk };
        Shape { cpus: manifest.cpus, memory_mib: manifest.memory_mib, upper }
    }
}
