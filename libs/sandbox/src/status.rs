//! What clients can see of a sandbox without sending it a request.
//!
//! The sandbox writes its status and never decides anything from it. Reading the status therefore works while the
//! sandbox is busy or its guest is suspended.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use smolder_config::{Attachment, VmSize};
use smolder_firecracker::Console;
use smolder_proto::Gate;
use smolder_vm_snapshot::SnapshotDir;
use tokio::sync::watch;

use crate::activity::{AwakeReason, WakeReason};
use crate::host::Cgroup;
use crate::id::{ContainerId, ProcessId};
use crate::network::Egress;
use crate::stdio::Stdio;
use crate::vm::{Progress, SpillFile};

/// The exit status of a process that SIGKILL has ended, or that has ended with its VM.
pub const KILLED: u32 = 128 + 9;

/// The files of a container's cgroup in the guest that [`ContainerStatus::cgroup_files`] holds.
pub(crate) const METRIC_FILES: [&str; 9] = [
    "cpu.stat",
    "io.stat",
    "memory.current",
    "memory.events",
    "memory.max",
    "memory.peak",
    "memory.stat",
    "pids.current",
    "pids.max",
];

/// Returns the PID that clients are shown for a process of the guest.
///
/// Clients take a task's PIDs for the host's, and may signal them. A guest's PIDs are therefore moved above the
/// highest PID that Linux gives out, where they cannot name a process of the host.
pub fn client_pid(guest_pid: u32) -> u32 {
    10_000_000 + guest_pid % 10_000_000
}

/// The state of a sandbox as clients see it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    /// The sandbox's task has not been created, or has been deleted.
    #[default]
    Absent,
    /// The guest runs, and the init process waits for Start.
    Created,
    /// The task has been created from an existing snapshot, which Start will restore.
    Pending,
    /// The init process runs.
    Running,
    /// The guest is suspended until it is needed. To containerd the task is running.
    Standby,
    /// The guest is being suspended for a pause.
    Pausing,
    /// The guest is suspended until the task is resumed.
    Paused,
    /// The init process has exited, and the VM is gone.
    Stopped,
}

/// The status of a sandbox.
#[derive(Default)]
pub struct SandboxStatus {
    /// The sandbox's state.
    pub phase: Phase,
    /// The containers that have been created and not deleted.
    pub containers: BTreeMap<ContainerId, ContainerStatus>,
    /// nerdctl's name for the container, or a pod's `NAMESPACE/NAME`. It is empty if there is no such name.
    pub name: String,
    /// Whether the sandbox is a Kubernetes pod.
    pub is_pod: bool,
    /// Whether the sandbox is a pod with `smolder.resume`.
    pub(crate) is_resumable: bool,
    /// Whether such a pod has done all that it can on this node, and only waits for the bucket.
    pub(crate) is_releasing_state: bool,
    /// The size of the guest and its upper.
    pub vm_size: Option<VmSize>,
    /// The size of the guest's compressed swap.
    pub swap_bytes: u64,
    /// For how long the sandbox must be idle before it goes into standby.
    pub standby_after: Option<Duration>,
    /// When `smolder.ttl` ends the task.
    pub deadline_unix_millis: Option<u64>,
    /// The most time by which the host's copy of the upper lags, if that copy follows the guest.
    pub upper_sync: Option<Duration>,
    /// If the container's last task ended without a save, the time that this task's files were restored from.
    pub files_as_of_unix_millis: Option<u64>,
    /// How often the guest has been suspended under this task.
    pub suspends: u64,
    /// How often the guest has been woken under this task.
    pub wakes: u64,
    /// The latest wake.
    pub last_wake: Option<WakeInfo>,
    /// Why the last suspend, wake or background save failed, or why Smolder ended the task. It is empty otherwise.
    pub failure: String,
    /// The checkpoint that the sandbox last made, was rolled back to, or started from.
    pub checkpoint: String,
    /// The most memory that the guest has been seen to use for tmpfs mounts.
    pub peak_scratch_bytes: u64,
    /// The most memory that the guest has been seen to use for processes.
    pub peak_process_bytes: u64,
    /// The sandbox's gates.
    pub gates: Vec<Gate>,
    /// The sandbox's volumes.
    pub volumes: Vec<Attachment>,
    /// The sandbox's drives.
    pub drives: Vec<Attachment>,
    /// The paths of the staged directories in the container.
    pub staged: Vec<PathBuf>,
    /// The egress filter, which has the network rules and what they have denied.
    pub egress: Option<Egress>,
    pub(crate) awake_reason: AwakeReason,
    pub(crate) dir: PathBuf,
    pub(crate) cgroup: Option<Cgroup>,
    pub(crate) snapshot: Option<watch::Receiver<Progress>>,
    pub(crate) console: Option<Console>,
}

impl SandboxStatus {
    /// Returns the name of what last kept the sandbox out of standby, if the sandbox is running.
    pub fn awake_reason(&self) -> Option<&'static str> {
        let reason = if self.standby_after.is_some() { self.awake_reason.name() } else { "no-standby" };
        (self.phase == Phase::Running).then_some(reason)
    }

    /// Returns the memory that the sandbox's cgroup is charged on the host.
    pub fn host_memory_bytes(&self) -> u64 {
        self.cgroup.as_ref().map_or(0, Cgroup::memory_bytes)
    }

    /// Returns the disk space that only the sandbox's VM snapshot takes. It is `None` while the sandbox has no
    /// snapshot of its own, and until a new snapshot has been compacted.
    pub fn snapshot_bytes(&self) -> Option<u64> {
        match *self.snapshot.as_ref()?.borrow() {
            Progress::Compacted { bytes } if !matches!(self.phase, Phase::Stopped | Phase::Absent) => {
                Some(bytes)
            }
            _ => None,
        }
    }

    /// Returns the disk space that the guest's spill file takes.
    pub fn spill_bytes(&self) -> u64 {
        SpillFile::of(&SnapshotDir(self.dir.clone())).allocated_bytes()
    }

    /// Returns the latest output of Firecracker and the guest's serial console. It is not safe to show on a terminal.
    pub fn console(&self) -> Vec<u8> {
        self.console.as_ref().map(Console::contents).unwrap_or_default()
    }
}

/// Why and how fast a guest was woken.
#[derive(Clone)]
pub struct WakeInfo {
    /// What woke the guest.
    pub reason: WakeReason,
    /// When the wake began.
    pub unix_millis: u64,
    /// The wake's steps in order, with the time that each took.
    pub steps: Vec<(&'static str, Duration)>,
}

/// The status of a container. The statistics are the last that the guest reported.
#[derive(Clone, Default)]
pub struct ContainerStatus {
    /// The path of the container's OCI bundle.
    pub bundle: String,
    /// The processes that clients have added. A receiver keeps a process's last status after the process is deleted.
    pub processes: BTreeMap<ProcessId, watch::Receiver<ProcessStatus>>,
    /// The PIDs in the guest of all the container's processes.
    pub guest_pids: Vec<u32>,
    /// The contents of the container's cgroup v2 files in the guest, by name.
    pub cgroup_files: BTreeMap<String, String>,
    /// The space that the container's upper uses.
    pub upper_bytes: u64,
    /// The number of inodes that the container's upper uses.
    pub upper_inodes: u64,
}

/// The status of a process.
#[derive(Clone, Debug)]
pub struct ProcessStatus {
    /// The process's state.
    pub state: ProcessState,
    /// The PID that clients are shown.
    pub pid: u32,
    /// The process's PID in the guest.
    pub guest_pid: u32,
    /// Where the process's streams go.
    pub stdio: Stdio,
}

/// The state of a process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProcessState {
    /// The process has been added, and waits for Start.
    Created,
    /// The process has been started, and clients have not been told of an exit.
    Running,
    /// The process has exited.
    Stopped(Exit),
}

/// How and when a process exited.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Exit {
    /// The exit code, or 128 plus the number of the signal that ended the process.
    pub status: u32,
    /// When the sandbox learned of the exit.
    pub at: SystemTime,
}

/// The writing end of a sandbox's status.
#[derive(Clone, Default)]
pub(crate) struct StatusPublisher(watch::Sender<SandboxStatus>);

impl StatusPublisher {
    pub fn subscribe(&self) -> watch::Receiver<SandboxStatus> {
        self.0.subscribe()
    }

    pub fn update(&self, change: impl FnOnce(&mut SandboxStatus)) {
        self.0.send_modify(change);
    }

    /// Changes a container's status, if clients can see the container.
    pub fn update_container(&self, id: &ContainerId, change: impl FnOnce(&mut ContainerStatus)) {
        self.update(|status| status.containers.get_mut(id).map_or((), change));
    }
}
