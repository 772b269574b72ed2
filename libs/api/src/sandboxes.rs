//! The API's sandboxes in one namespace, and the changes of their state.
//!
//! Each change holds the sandbox's lock. Its steps are ordered so that the next server can finish it after a crash.

use std::num::NonZeroU16;
use std::ops::Deref;
use std::sync::Arc;

use smolder_containerd::{Client, Container, TaskStatus};
use smolder_node::{Code, Connection, Key, Namespace, checkpoints, tasks};
use tokio::net::UnixStream;
use tokio::runtime::Handle;
use tokio::sync::{OwnedMutexGuard, OwnedSemaphorePermit, Semaphore};

use crate::error::{Error, Result};
use crate::record::{EXTENSION, PauseMode, Record, State};
use crate::server::{MAX_CONNECTIONS, Quota, Server};
use crate::time::{millis_after, now_millis};

/// The lifetime of a sandbox whose client names none, as in E2B.
pub const DEFAULT_TIMEOUT_SECONDS: u32 = 300;
const ID_DIGITS: usize = 32;

#[derive(Clone)]
pub struct Sandboxes {
    server: Arc<Server>,
    namespace: String,
    containerd: Client,
    quota: Arc<Quota>,
}

/// A sandbox whose state no other request changes while this value exists.
pub struct Locked<'a> {
    sandboxes: &'a Sandboxes,
    container: Container,
    record: Record,
    _lock: OwnedMutexGuard<()>,
}

/// A connection into a guest.
pub struct Tunnel {
    pub stream: UnixStream,
    /// The connection's place among those that its namespace may have.
    pub permit: OwnedSemaphorePermit,
}

/// Returns whether the API could have chosen this ID.
pub fn is_id(text: &str) -> bool {
    text.len() == ID_DIGITS && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

pub fn not_found(id: &str) -> Error {
    Error::new(Code::NotFound, format_args!("the sandbox {id:?} was not found"))
}

impl Sandboxes {
    pub fn new(server: &Arc<Server>, namespace: &str) -> Result<Self> {
        let containerd = server.containerd.in_namespace(namespace)?;
        Ok(Self {
            server: server.clone(),
            namespace: namespace.into(),
            containerd,
            quota: server.quota(namespace),
        })
    }

    pub fn server(&self) -> &Server {
        &self.server
    }

    pub fn containerd(&self) -> &Client {
        &self.containerd
    }

    pub fn quota(&self) -> &Quota {
        &self.quota
    }

    pub fn namespace(&self) -> Result<Namespace<'_>> {
        Ok(Namespace::new(&self.quota.node, &self.namespace)?)
    }

    /// Runs `work` on a thread of its own, since the node's operations may block. The work goes on if the client leaves.
    pub async fn detach<T: Send + 'static>(
        &self,
        work: impl AsyncFnOnce(Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.detach_within(&self.quota.operations, work).await
    }

    /// Does [`Self::detach`] once `limit` has a free permit.
    pub async fn detach_within<T: Send + 'static>(
        &self,
        limit: &Arc<Semaphore>,
        work: impl AsyncFnOnce(Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let permit = limit.clone().acquire_owned().await;
        let sandboxes = self.clone();
        let outcome = tokio::task::spawn_blocking(move || {
            let _permit = permit;
            Handle::current().block_on(work(sandboxes))
        });
        outcome.await.map_err(|error| Error::new(Code::Internal, error))?
    }

    /// Returns the records of the namespace, whatever their states.
    pub async fn records(&self) -> Result<Vec<Record>> {
        Ok(self.containerd.containers().await?.iter().filter_map(Record::of).collect())
    }

    /// Returns the record of a sandbox that clients can see.
    pub async fn find(&self, id: &str) -> Result<Option<Record>> {
        Ok(self.read(id).await?.map(|(_, record)| record).filter(Record::is_live))
    }

    /// Locks a sandbox that clients can see.
    pub async fn lock(&self, id: &str) -> Result<Locked<'_>> {
        self.lock_any(id).await?.filter(|sandbox| sandbox.is_live()).ok_or_else(|| not_found(id))
    }

    /// Locks a sandbox in any state. One that has been removed by other means is dropped from the index.
    pub async fn lock_any(&self, id: &str) -> Result<Option<Locked<'_>>> {
        let lock = self.server.index.lock_sandbox(&self.namespace, id).await;
        let Some((container, record)) = self.read(id).await? else {
            if self.server.index.namespace_of(id).as_ref() == Some(&self.namespace) {
                self.server.index.remove(id);
            }
            return Ok(None);
        };
        Ok(Some(self.adopt(container, record, lock)))
    }

    /// Locks the ID of a sandbox that is about to be created. Whatever an interrupted creation or removal has left under that
    /// ID is removed. If a sandbox has the ID, its record is returned too.
    pub async fn lock_new(&self, id: &str) -> Result<(OwnedMutexGuard<()>, Option<Record>)> {
        loop {
            let lock = self.server.index.lock_sandbox(&self.namespace, id).await;
            match self.read(id).await? {
                Some((container, record)) if !record.is_live() => {
                    self.adopt(container, record, lock).kill("interruption").await?
                }
                found => return Ok((lock, found.map(|(_, record)| record))),
            }
        }
    }

    /// Wraps a container whose lock the caller has taken.
    pub fn adopt(&self, container: Container, record: Record, lock: OwnedMutexGuard<()>) -> Locked<'_> {
        Locked { sandboxes: self, container, record, _lock: lock }
    }

    /// Connects to a port of a sandbox, or with no port to its command server. This wakes the sandbox, continues it after
    /// a reboot, and resumes it if it may be resumed automatically.
    pub async fn dial(&self, record: &Record, port: Option<NonZeroU16>) -> Result<Tunnel> {
        let permit = self.quota.connections.clone().try_acquire_owned().map_err(|_| {
            let limit =
                format!("a namespace can have {MAX_CONNECTIONS} connections to its sandboxes at a time");
            Error::new(Code::ResourceExhausted, limit)
        })?;
        let dial = async || Ok::<_, Error>(self.shim(&record.id).await?.dial(port).await?);
        if !record.is_paused() {
            match dial().await {
                Err(error) if error.code() == Code::FailedPrecondition => {}
                dialled => return Ok(Tunnel { stream: dialled?, permit }),
            }
        }
        self.activate(&record.id).await?;
        Ok(Tunnel { stream: dial().await?, permit })
    }

    /// Does [`Locked::activate`] for a request about a sandbox's commands, files or ports.
    pub async fn activate(&self, id: &str) -> Result<()> {
        let id = id.to_owned();
        let activated = self.detach(async move |sandboxes| sandboxes.lock(&id).await?.activate().await).await;
        activated.map_err(|error| match error.code() {
            Code::NotFound => Error::sandbox_is_gone(),
            _ => Error::unreachable(error),
        })
    }

    /// Connects to a sandbox's shim.
    pub async fn shim(&self, id: &str) -> Result<Connection<'_>> {
        let key = Key::new(&self.namespace, id).ok_or_else(|| not_found(id))?;
        self.quota
            .node
            .connect(&key)
            .await?
            .ok_or_else(|| Error::new(Code::FailedPrecondition, "the sandbox is not running"))
    }

    async fn read(&self, id: &str) -> Result<Option<(Container, Record)>> {
        if !is_id(id) {
            return Ok(None);
        }
        let Some(container) = self.containerd.container(id).await? else { return Ok(None) };
        Ok(Record::of(&container).map(|record| (container, record)))
    }
}

impl Deref for Locked<'_> {
    type Target = Record;

    fn deref(&self) -> &Record {
        &self.record
    }
}

impl Locked<'_> {
    /// Changes the record, and stores it.
    pub async fn update(&mut self, change: impl FnOnce(&mut Record)) -> Result<()> {
        change(&mut self.record);
        let Sandboxes { server, namespace, containerd, .. } = self.sandboxes;
        containerd.update_extension(&self.id, EXTENSION, self.record.to_extension()).await?;
        server.index.set(namespace, &self.record);
        Ok(())
    }

    /// Returns whether the sandbox has been paused, through the API or by other means.
    pub async fn is_task_paused(&self) -> Result<bool> {
        Ok(self.is_paused() || self.containerd().task_status(&self.id).await? == Some(TaskStatus::Paused))
    }

    /// Makes the task run, and leaves the record as it is.
    pub async fn run_task(&self) -> Result<()> {
        Ok(tasks::run(self.containerd(), &self.container).await?)
    }

    /// Makes the sandbox run for at least `timeout_seconds` more.
    pub async fn resume(&mut self, timeout_seconds: u32) -> Result<()> {
        self.run_task().await?;
        let end = millis_after(now_millis(), timeout_seconds);
        if self.is_paused() {
            tracing::info!(namespace = self.sandboxes.namespace, id = self.id, "resumed");
        } else if self.state == State::Running && end <= self.end_unix_millis {
            return Ok(());
        }
        self.update(|record| (record.state, record.end_unix_millis) = (State::Running, end)).await
    }

    /// Makes the sandbox run for a request that needs its guest. A paused one is refused, unless it resumes automatically.
    pub async fn activate(&mut self) -> Result<()> {
        if !self.is_task_paused().await? {
            return self.run_task().await;
        }
        if !self.auto_resume {
            return Err(Error::new(
                Code::FailedPrecondition,
                "the sandbox is paused; connect to it in order to resume it",
            ));
        }
        self.resume(self.timeout_seconds.max(DEFAULT_TIMEOUT_SECONDS)).await
    }

    /// Gives the sandbox a shim, which it lacks after a reboot. A paused sandbox stays paused.
    pub async fn ensure_shim(&self) -> Result<()> {
        let status = self.containerd().task_status(&self.id).await?;
        if !matches!(status, Some(TaskStatus::Running | TaskStatus::Paused)) {
            self.run_task().await?;
            if self.is_paused() {
                tasks::pause(self.containerd(), &self.id).await?;
            }
        }
        Ok(())
    }

    /// Ends the sandbox's processes, and keeps its files.
    pub async fn stop_task(&self) -> Result<()> {
        // A sandbox that is stored on disk has no task to stop, and its next start would continue its processes.
        self.run_task().await?;
        Ok(tasks::stop(self.containerd(), &self.id).await?)
    }

    pub async fn pause(&mut self, mode: PauseMode) -> Result<()> {
        match mode {
            PauseMode::FilesAndMemory => tasks::pause(self.containerd(), &self.id).await?,
            PauseMode::Files => self.stop_task().await?,
        }
        tracing::info!(namespace = self.sandboxes.namespace, id = self.id, ?mode, "paused");
        self.update(|record| record.state = State::Paused { since_unix_millis: now_millis() }).await
    }

    /// Removes the sandbox, and those of its unnamed checkpoints that no clone needs. `cause` is for the log.
    pub async fn kill(mut self, cause: &str) -> Result<()> {
        if self.state != State::Killed {
            self.update(|record| record.state = State::Killed).await?;
        }
        tasks::remove(self.containerd(), &self.container).await?;
        self.sandboxes.server.index.remove(&self.id);
        tracing::info!(namespace = self.sandboxes.namespace, id = self.id, cause, "removed");
        if let Err(error) = checkpoints::prune_after(&self.sandboxes.namespace()?, &self.container).await {
            tracing::warn!(id = self.id, %error, "cannot remove the sandbox's checkpoints; run `smolder prune`");
        }
        Ok(())
    }

    fn containerd(&self) -> &Client {
        &self.sandboxes.containerd
    }
}
