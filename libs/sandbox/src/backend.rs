//! The boundary between a sandbox's lifecycle and the work that needs a real VM.
//!
//! The owner and the transitions decide what happens and in which order. A [`Backend`] does it. Smolder has one
//! backend, in `microvm`. The lifecycle's property tests supply another, so that they need no VM.

use std::collections::BTreeSet;
use std::time::Duration;

use oci_spec::runtime::LinuxResources;
use smolder_config::Schedule;
use smolder_proto::request::Kind;
use tokio::net::{TcpStream, UnixStream};

use crate::agent::{AgentClient, AgentEvent, Positions};
use crate::containers::{Container, Containers};
use crate::env::Env;
use crate::error::{Error, Result, VmError};
use crate::id::ContainerId;
use crate::network::Traffic;
use crate::request::{
    ChangesQuery, CheckpointKind, CheckpointReport, CreateRequest, DialTarget, NewSizes, Response,
    RollbackReport, StorageRequest,
};
use crate::spool::ChangeSpool;
use crate::task::BoxFuture;
use crate::time::Timings;
use crate::vm::Limited;

const MAX_DEFERRED_REQUESTS: usize = 4096;

/// What a sandbox holds on the host from its creation until it stops, and the operations on that.
///
/// A method that returns a [`BoxFuture`] runs beside other work. An `async` method has the sandbox to itself.
pub(crate) trait Backend: Sized + 'static {
    /// A running VM.
    type Guest: 'static;
    /// A stored checkpoint that is open and can be loaded.
    type Checkpoint: 'static;
    /// A rollback that has passed every check.
    type Rollback: 'static;
    /// A new checkpoint that has the guest's state, but is not stored under a name yet.
    type Capture;

    /// Acquires the host's resources for a new sandbox, and decides where its guest comes from. A failure leaves
    /// nothing behind.
    async fn create(env: &Env, request: Box<CreateRequest>) -> Result<(Self, Containers, RestorePlan<Self>)>;

    /// Opens the sandbox's sockets, and lets clients see its container.
    async fn finish_create(&mut self, containers: &mut Containers) -> Result<()>;

    /// Gives the guest the network interfaces that were added after Create.
    async fn join_network(&mut self) -> Result<()>;

    /// Ends the guest, if there is one, and releases everything that the sandbox holds on the host.
    async fn release(self, guest: Option<Self::Guest>);

    fn schedule(&self) -> Schedule;

    /// Waits for something to happen on the host or in the guest. No event is lost if the future is dropped.
    async fn next_event(&mut self, guest: Option<&mut Self::Guest>, interest: Interest) -> HostEvent;

    /// Starts a VM as `plan` says. The new guest continues the streams at `positions`, and carries out `deferred`
    /// before it thaws. After a recoverable error, the snapshot and `deferred` are as they were.
    async fn restore(
        &mut self,
        containers: &mut Containers,
        plan: RestorePlan<Self>,
        positions: Positions,
        deferred: &mut Vec<smolder_proto::Request>,
    ) -> Result<Restored<Self::Guest>, VmError>;

    /// Writes a durable snapshot and ends the VM. If that fails, the guest is given back.
    async fn suspend(
        &mut self,
        containers: &mut Containers,
        guest: Self::Guest,
    ) -> Result<(), (Self::Guest, VmError)>;

    /// Ends a guest that is about to be replaced, together with its file server.
    async fn discard_guest(&mut self, guest: Option<Self::Guest>) -> Result<()>;

    /// Starts to limit the rates of these devices, and to lift the limits of the others.
    fn limit_rates(guest: &Self::Guest, limited: Limited);

    /// Stops the guest at once, without waiting for its VMM to be gone.
    fn kill_guest(guest: &Self::Guest);

    /// Waits for the VMM to exit by itself, and returns a message that says how it ended.
    async fn guest_exited(guest: &mut Self::Guest) -> String;

    /// Ends the placeholder process. Clients expect the task's PID to be gone once its exit is reported.
    async fn end_placeholder(&mut self);

    /// Before a running guest is ended, writes out the disks that outlive its task, and delivers what it has sent to the
    /// host's sockets. A failure is only logged.
    async fn prepare_to_end(&mut self, guest: &mut Self::Guest);

    /// Copies a container's upper to its containerd snapshot.
    async fn save_upper(
        &mut self,
        containers: &Containers,
        container: &ContainerId,
        guest: Option<&mut Self::Guest>,
        cause: SaveCause,
    ) -> Result<()>;

    /// Writes the sandbox container's saved files to its root filesystem, unless that is from Smolder's snapshotter.
    async fn write_back(&mut self, containers: &Containers, cause: SaveCause) -> Result<()>;

    /// Saves what the containers have changed, while they run on. The future says whether they had changed anything.
    fn save_changes(&self, containers: &Containers) -> BoxFuture<Result<bool>>;

    /// Gives a suspended guest's snapshot up, so that the container's next task does not continue it.
    fn invalidate_snapshot(&mut self) -> Result<()>;

    /// Reads the counters of the guest's network traffic.
    fn traffic(&self) -> BoxFuture<Result<Traffic>>;

    /// Returns how many bytes the guest has sent to the forwarded connections that are open.
    fn forwarded_bytes(&self) -> u64;

    /// Returns whether one of kubelet's probes is under way, which a suspend would cut off.
    fn is_being_probed(&self) -> bool;

    /// Returns whether part of the guest's memory is still only in the bucket, so that a suspend would have to wait.
    fn is_paging(&self) -> bool;

    /// Drops the packets that wait for a suspended guest, so that they cause no further attempt to wake it.
    fn drop_held_packets(&mut self);

    /// Connects `client` to the port in the guest that it dialled. The future completes when the guest has answered.
    fn forward_port(&mut self, client: TcpStream) -> BoxFuture<()>;

    /// Connects `client` to something in the running guest. The future has the guest's answer.
    fn dial(&mut self, client: UnixStream, target: DialTarget) -> BoxFuture<Result<()>>;

    /// Reads a pod container's bundle and opens its outputs.
    fn open_container(
        &self,
        containers: &Containers,
        request: Box<CreateRequest>,
    ) -> BoxFuture<Result<Container>>;

    /// Creates a pod container in the guest, and lets clients see it. After a failure the container may be in
    /// `containers` unpublished, and the caller must then release and remove it.
    async fn add_container(
        &mut self,
        containers: &mut Containers,
        guest: &mut Self::Guest,
        id: &ContainerId,
        container: Container,
    ) -> Result<()>;

    /// Releases what a pod container holds on the host. A held container keeps what it needs in order to go on.
    async fn release_container(
        &mut self,
        containers: &mut Containers,
        id: &ContainerId,
        guest: Option<&mut Self::Guest>,
    );

    /// Does what must come just before a pod container's processes run.
    async fn prepare_start(&mut self, containers: &mut Containers, id: &ContainerId) -> Result<()>;

    /// Notes that a pod container has ended with `status`, while its pod goes on.
    async fn note_exit(&mut self, containers: &Containers, id: &ContainerId, status: u32);

    /// Looks for containers that wait for a lock of a container which stays frozen until they have ended.
    fn find_deadlocks(&mut self) -> BoxFuture<Result<Vec<Deadlock>>>;

    /// If the pod must leave a new pod state when it stops, returns for how long a failed save is tried again.
    fn time_to_save_state(&self) -> Option<Duration>;

    /// Moves the directories of a pod that is stopping to where kubelet and containerd do not delete them. A failure is only logged.
    async fn move_directories(&mut self);

    /// Stores the suspended guest durably on this node, as the pod state for the next pod.
    async fn save_state(&mut self, containers: &Containers) -> Result<()>;

    /// Begins to store the guest in standby as a pod state, which the guest's next wake removes. A failure is only logged.
    async fn save_standby_state(&mut self, containers: &Containers);

    /// Makes sure that no pod continues what [`Self::save_standby_state`] has stored, unless the operator recovers that state.
    async fn revoke_standby_state(&mut self) -> Result<()>;

    /// Spends the pod's last state and deletes it, so that it cannot be recovered.
    async fn discard_state(&mut self) -> Result<()>;

    /// Pushes the pod state to the bucket, and lets another pod take its name. A failure is only logged.
    async fn release_state(&mut self);

    /// Returns the name of the checkpoint that a pod's only container starts from, if there is one.
    fn pod_checkpoint(&self) -> Option<&str>;

    /// Refuses a checkpoint that cannot be made, before any work is done for it.
    fn check_checkpoint(&self, containers: &Containers, kind: &CheckpointKind) -> Result<()>;

    /// Copies the state of the guest, which stays running or suspended. For a baked checkpoint it must be suspended.
    async fn capture(
        &mut self,
        containers: &mut Containers,
        guest: Option<&mut Self::Guest>,
        kind: CheckpointKind,
    ) -> Result<Self::Capture, VmError>;

    /// Stores a captured checkpoint durably.
    async fn commit(
        &mut self,
        containers: &mut Containers,
        guest: Option<&mut Self::Guest>,
        capture: Self::Capture,
    ) -> Result<CheckpointReport>;

    /// Opens a checkpoint for a rollback. This may wait for a lock, or for the source of a bind mount.
    fn open_checkpoint(&self, containers: &Containers, name: &str) -> BoxFuture<Result<Self::Checkpoint>>;

    /// Does everything for a rollback that can be done while the old guest is unharmed. `inherits_gates` is set for
    /// a new pod container that starts from the checkpoint, which also takes the checkpoint's gates.
    async fn plan_rollback(
        &mut self,
        containers: &Containers,
        guest: Option<&mut Self::Guest>,
        checkpoint: Self::Checkpoint,
        inherits_gates: bool,
    ) -> Result<(Self::Rollback, RollbackReport)>;

    /// Does everything for a reset that can be done while the old guest is unharmed.
    async fn plan_reset(&mut self, containers: &Containers, guest: Option<&mut Self::Guest>) -> Result<()>;

    /// Changes a container's resource limits, and the size of a guest that follows them.
    async fn update_limits(
        &mut self,
        containers: &mut Containers,
        id: &ContainerId,
        guest: GuestRef<'_, Self>,
        resources: &LinuxResources,
    ) -> Result<Resized>;

    /// Gives the memory and the upper their new sizes, and has the guest use the space of disks that have grown.
    async fn resize(
        &mut self,
        containers: &mut Containers,
        guest: &mut Self::Guest,
        sizes: &NewSizes,
    ) -> Result<Resized>;

    /// Reads changes from a checkpoint, or from the running guest without freezing it.
    fn read_changes(&self, containers: &Containers, query: ChangesQuery) -> BoxFuture<Result<ChangeSpool>>;

    /// Carries out a request about files, gates or drives. A request that is not read-only needs a running guest.
    async fn serve_storage(
        &mut self,
        containers: &mut Containers,
        guest: Option<&mut Self::Guest>,
        request: StorageRequest,
    ) -> Result<Response>;

    /// Changes the sandbox's own network rules. This needs no guest.
    async fn change_network(&mut self, change: crate::request::NetworkChange) -> Result<()>;

    /// Reads the kernel log of the suspended guest.
    async fn read_suspended_log(&mut self) -> Result<Vec<u8>>;
}

/// Where a guest comes from, and how it relates to the task. Every VM of a sandbox is started by one of these
/// plans.
pub(crate) enum RestorePlan<B: Backend> {
    /// A template becomes the first guest of a new task.
    Boot,
    /// A template replaces the guest of a running task.
    Reset,
    /// The task's own suspended guest goes on.
    Wake,
    /// The guest that was suspended under the container's previous task goes on under a new task.
    Recover,
    /// A checkpoint becomes the first guest of a new task.
    Clone,
    /// A checkpoint replaces the guest of a running task.
    Rollback(Box<B::Rollback>),
}

/// A guest that runs.
pub(crate) struct Restored<Guest> {
    pub guest: Guest,
    pub timings: Timings,
    /// The guest was told to thaw, but has not answered in time. It counts as running, since it cannot go back to
    /// its snapshot.
    pub late: Option<Error>,
}

/// What a sandbox remembers about a guest that is only a snapshot.
#[derive(Default)]
pub(crate) struct SuspendedVm {
    /// The requests that the guest is to carry out before it thaws.
    pub deferred: Vec<smolder_proto::Request>,
    /// The containers whose uppers have been saved from this snapshot.
    pub saved: BTreeSet<ContainerId>,
}

/// The guest of a sandbox, whether it is running or not.
pub(crate) enum GuestRef<'a, B: Backend> {
    Running(&'a mut B::Guest),
    Suspended(&'a mut SuspendedVm),
}

impl<B: Backend> GuestRef<'_, B> {
    pub fn running(&mut self) -> Option<&mut B::Guest> {
        match self {
            Self::Running(guest) => Some(guest),
            Self::Suspended(_) => None,
        }
    }

    /// Has the guest carry out a request now, or first thing when it wakes. The future has the guest's answer, if
    /// the guest is running.
    pub fn execute(&mut self, agent: &AgentClient, kind: Kind) -> BoxFuture<Result<()>> {
        let deferred = match self {
            Self::Running(_) => return Box::pin(agent.execute(kind)),
            Self::Suspended(vm) if vm.deferred.len() >= MAX_DEFERRED_REQUESTS => {
                Err(Error::Limit("4096 requests already wait for this container; resume it"))
            }
            Self::Suspended(_) => {
                self.send(agent, kind);
                Ok(())
            }
        };
        Box::pin(std::future::ready(deferred))
    }

    /// Sends a request whose result does not matter. The guest gets it now, or first thing when it wakes.
    pub fn send(&mut self, agent: &AgentClient, kind: Kind) {
        match self {
            Self::Running(_) => agent.send(kind),
            Self::Suspended(vm) => vm.deferred.push(agent.address(kind)),
        }
    }
}

/// Which of the optional events [`Backend::next_event`] reports.
#[derive(Clone, Copy)]
pub(crate) struct Interest {
    /// Whether [`HostEvent::HostFailed`] is reported.
    pub helpers: bool,
    /// Whether to report the events that start new work, such as packets and forwarded connections.
    pub new_work: bool,
}

pub(crate) enum HostEvent {
    /// The snapshot of a pod in standby is ready for [`Backend::save_standby_state`].
    StandbyStateDue,
    Agent(AgentEvent),
    /// The VMM has exited, as the message says.
    VmmExited(String),
    /// The sandbox cannot go on, as the message says, although its guest is unharmed. The placeholder process or the file server
    /// has exited, or the pod has been given firewall rules that it would bypass.
    HostFailed(String),
    /// A packet waits for the suspended guest.
    Packet,
    /// A client has connected to a forwarded port.
    Connection(TcpStream),
    /// The forwarded connection with this process ID in the guest has closed.
    ConnectionClosed(u32),
    /// It is time to compare the running guest's clock with the host's.
    ClockCheckDue,
    /// It is time for [`Backend::find_deadlocks`].
    DeadlockCheckDue,
}

/// A pod container that waits for a lock which will never be released.
pub(crate) struct Deadlock {
    /// The container's number in the guest.
    pub container: u32,
    /// A message for the container's log.
    pub explanation: String,
}

/// Why an upper is saved.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum SaveCause {
    /// A program on the host is about to read the container's files, and the container goes on running.
    Snapshotter,
    /// The task has been paused, and its root filesystem is not from Smolder's snapshotter.
    Pause,
    /// The task is ending.
    Exit,
}

/// The outcome of [`Backend::resize`] and [`Backend::update_limits`].
#[derive(PartialEq)]
pub(crate) enum Resized {
    Done,
    /// The guest must be suspended and woken, and a resize with no new sizes must follow. A new Firecracker process is needed to see that
    /// a mounted disk has grown, and to release the memory that the guest has taken offline.
    NeedsRestore,
}
