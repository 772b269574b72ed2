//! A sandbox: a VM and its own container, which in a pod is joined by members.
//!
//! One task, the owner, holds all of it. Calls reach the owner as verbs on one queue, next to the
//! guest's events, and [`lifecycle::admit`] decides which may go ahead. Everyone else only reads
//! what the owner publishes, so State, Wait and Connect answer while it is busy or the guest is asleep.

mod boot;
mod checkpoints;
mod container;
mod create;
mod end;
mod idle;
mod kill;
mod lifecycle;
mod limits;
mod members;
mod order;
mod owner;
mod processes;
mod record;
mod shares;
mod sleep;
mod standby;
mod storage;
mod tunnels;
mod upper;
mod verbs;

use std::collections::BTreeMap;
use std::time::SystemTime;

use containerd_shim::api::CreateTaskRequest;
use oci_spec::runtime::{LinuxResources, Process};
use smolder_proto::control::{CheckpointResponse, Description, RollbackResponse};
use tokio::sync::{mpsc, oneshot, watch};

pub use self::checkpoints::Wish;
use self::kill::Kill;
pub use self::lifecycle::Phase;
pub use self::storage::Chore;
use crate::containerd::events::Events;
use crate::error::{Error, Result};
use crate::stdio::Stdio;
use crate::stdio::logger::TaskId;
use crate::vm::Progress;

/// The name of the container's first process. The others have their exec IDs.
pub const FIRST: &str = "";
/// The name of the sandbox's own container. Members have their IDs.
pub const OWN: &str = "";
pub const KILLED: u32 = 128 + 9;

/// Clients take a task's PIDs for the host's, and may signal them. Those of a guest are therefore
/// shown above the highest that Linux gives out, where they can name no host process.
pub fn host_pid(guest_pid: u32) -> u32 {
    10_000_000 + guest_pid % 10_000_000
}

fn unix_millis(time: SystemTime) -> u64 {
    time.duration_since(SystemTime::UNIX_EPOCH)
        .map_or(0, |since| since.as_millis().try_into().unwrap_or(u64::MAX))
}

pub enum Verb {
    Create(Box<CreateTaskRequest>),
    Exec(String, Box<Process>, Stdio),
    Start(String),
    Kill {
        process: String,
        signal: i32,
        all: bool,
    },
    Resize {
        process: String,
        columns: u16,
        rows: u16,
    },
    CloseStdin(String),
    Delete(String),
    Update(Box<LinuxResources>),
    /// Refreshes [`Shown::pids`].
    CountProcesses,
    /// Refreshes [`Shown::cgroup_files`].
    Measure,
    /// That of every container.
    MeasureAll,
    Pause,
    Resume,
    Standby,
    Wake,
    /// Sends the guest kernel's log, unless there is no guest.
    ReadLog(oneshot::Sender<Vec<u8>>),
    Checkpoint(Wish, oneshot::Sender<CheckpointResponse>),
    Rollback(String, oneshot::Sender<RollbackResponse>),
    Storage(Chore),
    Shutdown,
}

#[derive(Default)]
pub struct Published {
    pub phase: Phase,
    pub containers: BTreeMap<String, Shown>,
    /// What the control API shows, but for the fields that it takes from the rest.
    pub description: Description,
    pub snapshot: Option<watch::Receiver<Progress>>,
    pub serial: Option<watch::Receiver<Vec<u8>>>,
}

/// A container as clients see it.
#[derive(Clone, Default)]
pub struct Shown {
    pub bundle: String,
    pub processes: BTreeMap<String, watch::Receiver<View>>,
    /// In the guest's numbering.
    pub pids: Vec<u32>,
    pub cgroup_files: BTreeMap<String, String>,
    pub upper_bytes: u64,
    pub upper_inodes: u64,
}

/// A process as clients see it. A receiver still shows its end after it is deleted.
#[derive(Clone)]
pub struct View {
    pub life: Life,
    pub pid: u32,
    pub guest_pid: u32,
    pub stdio: Stdio,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Life {
    Created,
    Running,
    Stopped(Exit),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Exit {
    pub status: u32,
    pub at: SystemTime,
}

/// With the name of the container that it is for.
type Call = (String, Verb, oneshot::Sender<Result<Option<View>>>);

type Queue = mpsc::UnboundedReceiver<Call>;

/// For one of the sandbox's containers.
#[derive(Clone)]
pub struct Handle {
    container: String,
    calls: mpsc::UnboundedSender<Call>,
    kill: Kill,
    published: watch::Receiver<Published>,
}

impl Handle {
    /// Also returns the owner, which runs until the shim is to exit.
    pub fn new(name: TaskId, events: Events) -> (Self, impl Future<Output = ()>) {
        let ((calls, queue), (publisher, published)) =
            (mpsc::unbounded_channel(), watch::channel(Published::default()));
        let handle = Self { container: OWN.into(), calls, kill: Kill::default(), published };
        (handle.clone(), owner::run(name, queue, handle, publisher, events))
    }

    pub fn of(&self, container: &str) -> Self {
        Self { container: container.into(), ..self.clone() }
    }

    /// A verb is carried out to its end even if the caller stops waiting. Returns the process
    /// that it was about as it then is, if that was there before.
    pub async fn ask(&self, verb: Verb) -> Result<Option<View>> {
        if self.container == OWN && verb.kills_the_task() && self.process(FIRST).is_ok() {
            self.kill.send();
        }
        let (sender, outcome) = oneshot::channel();
        let _ = self.calls.send((self.container.clone(), verb, sender));
        outcome.await.unwrap_or_else(|_| Err(Error::NotFound("the shim is shutting down".into())))
    }

    /// The same, for a verb that sends its outcome.
    pub async fn fetch<T>(&self, verb: impl FnOnce(oneshot::Sender<T>) -> Verb) -> Result<T> {
        let (sender, outcome) = oneshot::channel();
        self.ask(verb(sender)).await?;
        outcome.await.map_err(|_| Error::finished())
    }

    /// Does not wait for the outcome, and refuses only what would be refused now.
    pub fn tell(&self, verb: Verb) -> Result<()> {
        let life = self.process(verb.subject())?.borrow().life;
        lifecycle::admit(&verb, self.published().phase, Some(life))?;
        self.calls.send((self.container.clone(), verb, oneshot::channel().0)).map_err(|_| Error::finished())
    }

    pub fn published(&self) -> watch::Ref<'_, Published> {
        self.published.borrow()
    }

    pub fn process(&self, name: &str) -> Result<watch::Receiver<View>> {
        self.shown(|shown| shown.processes.get(name).cloned())?
            .ok_or_else(|| lifecycle::no_such_process(name))
    }

    pub fn shown<T>(&self, read: impl FnOnce(&Shown) -> T) -> Result<T> {
        self.published()
            .containers
            .get(&self.container)
            .map(read)
            .ok_or_else(|| lifecycle::no_such_process(FIRST))
    }
}
