//! A stored VM snapshot: a folder that never changes once it has its name.
//!
//! It holds the guest's whole memory as one sparse file, and the very Firecracker that wrote it,
//! so it depends on no other snapshot and an upgrade cannot strand it. What snapshots have in
//! common is shared by hard link and reflink.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use smolder_config::firecracker::Version;

use crate::error::{Doing, Result};
use crate::host::{make_folder, remove_tree};

pub const STATE: &str = "vmstate";
pub const MEMORY: &str = "memory";
pub const FIRECRACKER: &str = "firecracker";
pub const JAILER: &str = "jailer";
const MANIFEST: &str = "manifest.json";

#[derive(Clone, Serialize, Deserialize)]
#[serde(tag = "format")]
enum Stored {
    #[serde(rename = "smolder-vm-1")]
    V1(Manifest),
}

/// What a snapshot is, and what it needs in order to load.
#[derive(Clone, Serialize, Deserialize)]
pub struct Manifest {
    pub firecracker: Version,
    pub agent_protocol: u32,
    pub host_kernel: String,
    pub host_cpu: String,
    pub cpus: u8,
    pub memory_mib: u32,
    /// How many snapshots lie between the template and this one.
    pub generation: u64,
}

#[derive(Clone)]
pub struct Snapshot {
    pub folder: PathBuf,
    pub manifest: Manifest,
}

/// A snapshot that Firecracker is yet to write. Dropping it removes it.
pub struct Draft {
    folder: PathBuf,
    target: Snapshot,
}

impl Snapshot {
    pub fn file(&self, name: &str) -> PathBuf {
        self.folder.join(name)
    }

    /// Makes `folder` a second name for the snapshot in `source`, which may then be removed.
    pub fn link(source: &Path, folder: PathBuf) -> io::Result<Self> {
        let Stored::V1(manifest) = serde_json::from_slice(&fs::read(source.join(MANIFEST))?)?;
        fs::create_dir(&folder)?;
        for name in [STATE, MEMORY, FIRECRACKER, JAILER, MANIFEST] {
            fs::hard_link(source.join(name), folder.join(name))?;
        }
        Ok(Self { folder, manifest })
    }

    /// Begins the snapshot that follows this one, from a copy of its memory if it is to be `incremental`.
    pub fn next(&self, incremental: bool, uid: u32) -> Result<Draft> {
        let manifest = Manifest { generation: self.manifest.generation + 1, ..self.manifest.clone() };
        let folder = self.folder.with_file_name(format!("snapshot-{}", manifest.generation));
        let draft = Draft::begin(self.folder.with_file_name("draft"), Self { folder, manifest }, uid)?;
        let fill = || {
            for program in [FIRECRACKER, JAILER] {
                fs::hard_link(self.file(program), draft.file(program))?;
            }
            let memory = File::options().write(true).open(draft.file(MEMORY))?;
            if incremental { smolder_sparse::copy(&File::open(self.file(MEMORY))?, &memory) } else { Ok(()) }
        };
        fill().doing("begin the snapshot")?;
        Ok(draft)
    }

    /// Gives the host back the memory that caches it.
    pub fn evict(&self) -> Result<()> {
        let evict = |memory| Ok(rustix::fs::fadvise(memory, 0, None, rustix::fs::Advice::DontNeed)?);
        File::open(self.file(MEMORY)).and_then(evict).doing("drop the snapshot from the page cache")
    }

    pub fn remove(&self) -> Result<()> {
        remove_tree(&self.folder)
    }
}

impl Draft {
    /// Makes `folder`, with a state file and a memory file that are empty and that `uid` may write.
    pub fn begin(folder: PathBuf, target: Snapshot, uid: u32) -> Result<Self> {
        remove_tree(&folder)?;
        make_folder(&folder)?;
        let draft = Self { folder, target };
        for name in [STATE, MEMORY] {
            let file = File::create_new(draft.file(name));
            file.and_then(|file| fchown(file, Some(uid), Some(uid))).doing("begin the snapshot")?;
        }
        Ok(draft)
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.folder.join(name)
    }

    /// Makes it durable, and then gives it its name.
    pub fn publish(self) -> Result<Snapshot> {
        let sync = |path: &Path| File::open(path)?.sync_all();
        let publish = || {
            // Firecracker has synced these. Every later one reads them, each under its own UID.
            for name in [STATE, MEMORY] {
                let file = File::open(self.file(name))?;
                fchown(&file, Some(0), Some(0))?;
                file.set_permissions(Permissions::from_mode(0o444))?;
            }
            fs::write(self.file(MANIFEST), serde_json::to_vec(&Stored::V1(self.target.manifest.clone()))?)?;
            sync(&self.file(MANIFEST))?;
            sync(&self.folder)?;
            fs::rename(&self.folder, &self.target.folder)?;
            sync(self.target.folder.parent().unwrap_or(&self.target.folder))
        };
        remove_tree(&self.target.folder)?;
        publish().doing("store the snapshot")?;
        Ok(self.target.clone())
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        let _ = remove_tree(&self.folder);
    }
}
