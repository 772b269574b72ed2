//! What clients can ask of a sandbox, and what it answers.

use std::path::PathBuf;

use oci_spec::runtime::{LinuxResources, Process};
use smolder_config::Attachment;
use smolder_proto::{Gate, Refusal, Selection};
use tokio::net::UnixStream;

use crate::activity::WakeReason;
use crate::id::ProcessId;
use crate::rootfs::Mount;
use crate::spool::ChangeSpool;
use crate::status::ProcessStatus;
use crate::stdio::Stdio;

/// The sizes that a client asks for, as it has written them. An empty text leaves that size as it is.
#[derive(Default)]
pub struct NewSizes {
    /// The guest's memory.
    pub memory: String,
    /// The upper's size limit.
    pub upper: String,
}

/// A request about one of a sandbox's containers. Requests about the whole sandbox go to its sandbox container.
pub enum Request {
    /// Creates the container's task. For the sandbox container, this also creates the sandbox.
    Create(Box<CreateRequest>),
    /// Acts on one of the container's processes.
    Process(ProcessId, ProcessRequest),
    /// Changes the container's resource limits.
    Update(Box<LinuxResources>),
    /// Brings statistics in the status up to date. This never wakes the guest, and waits for other work only
    /// the first time that a container's metrics are asked for. If the
    /// guest cannot be asked now, the last statistics stay.
    Refresh(StatsScope),
    /// Suspends the guest until [`Request::Resume`].
    Pause,
    /// Wakes a paused guest.
    Resume,
    /// Suspends the guest until it is needed.
    Standby,
    /// Wakes a guest from standby. For a running guest, the idle time begins anew.
    Wake,
    /// Reads the guest kernel's log, without waking the guest. The response is [`Response::Log`], unless the
    /// sandbox has stopped.
    ReadLog,
    /// Makes a checkpoint. The response is [`Response::Checkpoint`].
    Checkpoint(CheckpointKind),
    /// Goes back to the checkpoint with this name. The response is [`Response::Rollback`].
    Rollback(String),
    /// Runs the task's command afresh, in a new guest with an empty upper.
    Reset,
    /// Gives the memory and the upper these sizes, and has the guest use the space of volumes that have grown.
    Resize(NewSizes),
    /// Reads or changes the container's files, gates or drives.
    Storage(StorageRequest),
    /// Changes the sandbox's own network rules, without waking the guest.
    ChangeNetwork(NetworkChange),
    /// Joins a client's connection to something in the guest.
    Dial(UnixStream, DialTarget),
    /// Ends the sandbox's owner, once every task has been deleted.
    Shutdown,
}

/// What a connection from the host leads to.
#[derive(Clone, Copy, PartialEq)]
pub enum DialTarget {
    /// A TCP port on the guest's loopback interface.
    Port(u16),
    /// The command server.
    Commands,
}

/// The arguments of containerd's Create call.
#[derive(Clone, Default)]
pub struct CreateRequest {
    /// The container's ID.
    pub id: String,
    /// The path of the OCI bundle.
    pub bundle: String,
    /// The mounts of the root filesystem.
    pub rootfs: Vec<Mount>,
    /// Where the init process's streams go.
    pub stdio: Stdio,
    /// The directory of a containerd checkpoint to start from.
    pub checkpoint: Option<PathBuf>,
}

/// A request about one process. If the process existed beforehand, the response is [`Response::Process`].
pub enum ProcessRequest {
    /// Adds an exec, which then waits for Start.
    Exec(Box<Process>, Stdio),
    /// Lets the process run its program.
    Start,
    /// Sends a signal.
    Kill {
        /// The signal's number.
        signal: i32,
        /// Whether the signal goes to every process of the container.
        all: bool,
    },
    /// Changes the size of the process's terminal.
    Resize {
        /// The terminal's width.
        columns: u16,
        /// The terminal's height.
        rows: u16,
    },
    /// Closes the process's stdin once the client has closed its end.
    CloseStdin,
    /// Forgets a process that is not running. Deleting the init process deletes the task.
    Delete,
}

/// Which statistics [`Request::Refresh`] brings up to date.
#[derive(Clone, Copy, PartialEq)]
pub enum StatsScope {
    /// The container's PIDs, and the use of its upper.
    Pids,
    /// The statistics of [`Self::Pids`], and the container's cgroup files.
    Metrics,
    /// The statistics of [`Self::Metrics`], for every container of the sandbox.
    AllMetrics,
}

/// What becomes of a checkpoint. If a name is empty, Smolder chooses one.
pub enum CheckpointKind {
    /// The checkpoint is stored under this name.
    Plain(String),
    /// The checkpoint is cleaned for others to start from, and is stored under this name.
    Baked(String),
    /// The checkpoint is written as an archive to this directory, for containerd to keep.
    Archive(PathBuf),
}

/// A request about the container's files, gates or drives.
pub enum StorageRequest {
    /// Reads the container's uppers, without waking the guest. The response is [`Response::Changes`].
    ReadChanges(ChangesQuery),
    /// Applies changes to the container's uppers, while its processes are frozen.
    WriteChanges(ChangeSpool),
    /// Has the staged directories follow the host again where they have been applied. A suspended guest is not woken,
    /// and does this when it wakes.
    ReleaseApplied,
    /// Sets a gate. The response is [`Response::Gate`].
    SetGate(Gate),
    /// Lists what the gates have denied, without waking the guest. The response is [`Response::Denials`].
    ListDenials,
    /// Mounts a drive in the container.
    AttachDrive(Attachment),
    /// Takes the drive with this name away from the container.
    DetachDrive(String),
}

/// A change to a sandbox's own network rules. Each list is text, as in the annotations.
#[derive(Default)]
pub struct NetworkChange {
    /// Empties both lists first.
    pub clears: bool,
    /// Replaces the list of what is allowed.
    pub allow: Option<String>,
    /// Replaces the list of what is denied.
    pub deny: Option<String>,
}

/// Which changes [`StorageRequest::ReadChanges`] reads.
#[derive(Default)]
pub struct ChangesQuery {
    /// Reads the uppers as they were at this checkpoint, and not as they are now.
    pub checkpoint: Option<String>,
    /// The absolute paths to read, and the size above which a file's data is left out.
    pub selection: Selection,
    /// Leaves out the container's root.
    pub only_staged: bool,
    /// Freezes the container's processes meanwhile, so that no file is read while it is half written.
    pub freeze: bool,
}

/// The answer to a [`Request`].
pub enum Response {
    /// The request was carried out, and there is nothing to return.
    Done,
    /// The status that the process had when the request was complete.
    Process(ProcessStatus),
    /// The guest kernel's log, which is not safe to show on a terminal.
    Log(Vec<u8>),
    /// The checkpoint that was made.
    Checkpoint(CheckpointReport),
    /// What a rollback did and did not take back.
    Rollback(RollbackReport),
    /// The changes that were read.
    Changes(ChangeSpool),
    /// The gate that was set, with the symbolic links in its path resolved.
    Gate(Gate),
    /// The latest denials, oldest first.
    Denials(Vec<Refusal>),
}

/// Describes a new checkpoint.
#[derive(Default)]
pub struct CheckpointReport {
    /// The checkpoint's name.
    pub name: String,
    /// For how long the sandbox's processes were stopped. This is zero if they were suspended already.
    pub stopped_for: std::time::Duration,
    /// The paths that baking removed. A long list is cut short.
    pub removed: Vec<String>,
    /// How many paths baking removed in all.
    pub removed_count: u64,
    /// What the user should know about the checkpoint.
    pub warnings: Vec<String>,
}

/// Describes a completed rollback.
#[derive(Default)]
pub struct RollbackReport {
    /// The paths of the bind mounts and drives. Their files belong to the host, and were not rolled back.
    pub bind_mounts: Vec<String>,
    /// The names of the volumes that were rolled back.
    pub volumes: Vec<String>,
}

impl Request {
    /// Returns the process that the request is about. A request about a whole container is about its init process.
    pub(crate) fn process(&self) -> &ProcessId {
        match self {
            Self::Process(process, _) => process,
            _ => &ProcessId::Init,
        }
    }

    /// Returns whether this is SIGKILL to the container's init process, which ends the container in any state.
    pub(crate) fn kills_container(&self) -> bool {
        matches!(self, Self::Process(ProcessId::Init, ProcessRequest::Kill { signal: libc::SIGKILL, .. }))
    }
}

impl DialTarget {
    pub(crate) fn wake_reason(self) -> WakeReason {
        match self {
            Self::Port(_) => WakeReason::Packet,
            Self::Commands => WakeReason::Request,
        }
    }
}

impl StorageRequest {
    /// Returns whether the request can be answered while the guest stays suspended.
    pub(crate) fn needs_no_guest(&self) -> bool {
        matches!(self, Self::ReadChanges(_) | Self::ReleaseApplied | Self::ListDenials)
    }
}
