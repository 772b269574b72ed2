//! The part of a record that describes a *pod state*: the checkpoint that a pod with `smolder.resume` leaves when it is deleted.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::record::{Image, SecurityContext};

/// The containers and the directories of a pod state.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct PodState {
    /// The containers that were running.
    pub containers: Vec<HeldContainer>,
    /// The containers that have lost their processes in a crash, and have not started since.
    #[serde(default)]
    pub crashed_containers: Vec<CrashedContainer>,
    /// The init containers that have finished, and need not run again.
    #[serde(default)]
    pub init_containers: Vec<InitContainer>,
    /// The name of each emptyDir on the node's disk, and the number of the archive of its files.
    pub empty_dirs: Vec<(String, u32)>,
    /// In a files-only state of a pod with `smolder.upper=disk`, the number of the archive that is the disk of the uppers.
    pub upper_disk: Option<u32>,
    /// How many archives the state has. Each holds a directory, a journal or a disk.
    pub archives: u32,
    /// A number above that of every share which the guest has had.
    pub next_share: usize,
}

impl PodState {
    /// The most archives in one state.
    pub const MAX_ARCHIVES: u32 = 113;

    /// Drops an init container if none of the containers that started after it is in this state. Such an init container can safely run
    /// again, because the containers that are in this state start before it.
    pub fn drop_unneeded_init_containers(&mut self) {
        let goes_on = |name: &String| self.containers.iter().any(|container| container.name == *name);
        self.init_containers.retain(|init| init.followers.iter().any(goes_on));
    }
}

/// A container that exited with 0 before another container of its pod started.
#[derive(Clone, Serialize, Deserialize)]
pub struct InitContainer {
    /// The container's name in the pod's manifest.
    pub name: String,
    /// The container's image.
    pub image: Image,
    /// The container's command and its arguments.
    pub args: Vec<String>,
    /// The names of the containers that first started after this one had finished.
    pub followers: Vec<String>,
}

/// A container of which only the files are left.
#[derive(Clone, Serialize, Deserialize)]
pub struct CrashedContainer {
    /// The container's name in the pod's manifest.
    pub name: String,
    /// The container's image.
    pub image: Image,
    /// The digest of the image disk, if the disk has another name on each node.
    pub disk_sha256: Option<String>,
    /// The number of the archive that is the journal of the container's upper, unless the upper is on disk or was never saved.
    pub journal: Option<u32>,
    /// The path of each `VOLUME` of the image, and the number of the archive of its files.
    pub image_volumes: Vec<(PathBuf, u32)>,
}

/// A container that is frozen in its guest, and has no task.
#[derive(Clone, Serialize, Deserialize)]
pub struct HeldContainer {
    /// The container's name in the pod's manifest.
    pub name: String,
    /// The number by which the guest agent knows the container. It is also the number of its image disk.
    pub number: u32,
    /// The ID by which the guest agent knows the container's init process.
    pub init_process_id: u32,
    /// The PID, in the guest, of the container's init process.
    pub init_guest_pid: u32,
    /// The container's image.
    pub image: Image,
    /// If the snapshot has an empty file in place of the container's image disk, the digest of the real disk.
    pub absent_disk_sha256: Option<String>,
    /// What the container's processes were started with.
    pub security: SecurityContext,
    /// The command and the environment that the init process was started with.
    pub command: Option<CommandDigests>,
    /// The destination of each bind mount, and the number of the share that is mounted there.
    pub shares: Vec<(PathBuf, usize)>,
    /// The name of each emptyDir that is mounted whole, and the number of its share.
    pub empty_dir_shares: Vec<(String, usize)>,
    /// The path of each `VOLUME` of the image, and the number of the archive of its files.
    pub image_volumes: Vec<(PathBuf, u32)>,
}

/// Short digests by which a change to a process's command or environment is noticed.
#[derive(Clone, Serialize, Deserialize)]
pub struct CommandDigests {
    /// The digest of the command and its arguments.
    pub args: u32,
    /// The digest of each variable with its value.
    pub env: Vec<u32>,
}
