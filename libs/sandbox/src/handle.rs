//! How the rest of the program talks to a sandbox.

use tokio::sync::{mpsc, oneshot, watch};

use crate::admission::{Target, admit, no_such_process};
use crate::change_writer::ChangeWriter;
use crate::error::{Error, Result};
use crate::id::{ContainerId, ProcessId};
use crate::request::{Request, Response, StorageRequest};
use crate::spool::ChangeSpool;
use crate::status::{ContainerStatus, ProcessStatus, SandboxStatus, StatusPublisher};

/// A request on its way to the sandbox's owner.
pub(crate) struct Call {
    pub container: ContainerId,
    pub request: Request,
    pub reply: Reply,
}

/// Where the response to a call goes. Dropping it tells the caller that the sandbox is gone.
pub(crate) struct Reply {
    sender: oneshot::Sender<Result<Response>>,
    process: Option<watch::Receiver<ProcessStatus>>,
}

impl Reply {
    /// Makes a successful response carry the status that `process` has when the response is sent.
    pub fn report_process(&mut self, process: Option<watch::Receiver<ProcessStatus>>) {
        self.process = process;
    }

    pub fn send(self, result: Result<Response>) {
        let response = match (result, self.process) {
            (Ok(_), Some(process)) => Ok(Response::Process(process.borrow().clone())),
            (result, _) => result,
        };
        let _ = self.sender.send(response);
    }
}

/// The owner's end of a [`Handle`]. It is given to [`run`](crate::run).
pub struct Inbox {
    pub(crate) calls: mpsc::UnboundedReceiver<Call>,
    pub(crate) status: StatusPublisher,
}

/// Sends requests about one of a sandbox's containers, and reads the sandbox's status.
#[derive(Clone)]
pub struct Handle {
    container: ContainerId,
    calls: mpsc::UnboundedSender<Call>,
    status: watch::Receiver<SandboxStatus>,
}

impl Handle {
    /// Returns a handle for the sandbox container of a new sandbox, and the inbox for the sandbox's owner.
    pub fn new() -> (Self, Inbox) {
        let (sender, calls) = mpsc::unbounded_channel();
        let status = StatusPublisher::default();
        let handle = Self { container: ContainerId::Sandbox, calls: sender, status: status.subscribe() };
        (handle, Inbox { calls, status })
    }

    /// Returns a handle for another container of the same sandbox.
    pub fn for_container(&self, container: ContainerId) -> Self {
        Self { container, ..self.clone() }
    }

    /// Sends a request, and returns a future for its response. The request is carried out even if the future is
    /// dropped.
    pub fn call(&self, request: Request) -> impl Future<Output = Result<Response>> + use<> {
        let (sender, response) = oneshot::channel();
        let reply = Reply { sender, process: None };
        let _ = self.calls.send(Call { container: self.container.clone(), request, reply });
        async move { response.await.unwrap_or_else(|_| Err(Error::NotFound("the shim is shutting down".into()))) }
    }

    /// Returns the error with which `request` would be refused in the state that the status shows.
    pub fn check(&self, request: &Request) -> Result<()> {
        let state = |process| self.process(process).ok().map(|status| status.borrow().state);
        let init = state(&ProcessId::Init);
        let process = state(request.process());
        let sandbox = self.status().phase;
        admit(&self.container, request, Target { sandbox, init, process }).map(drop)
    }

    /// Begins to collect changes for the container's uppers. This fails if they could not be applied in the state that
    /// the status shows.
    pub fn change_writer(&self) -> Result<ChangeWriter> {
        let dir = self.status().dir.clone();
        self.check(&Request::Storage(StorageRequest::WriteChanges(ChangeSpool::new(&dir))))?;
        Ok(ChangeWriter::new(&dir, &self.status().vm_size.ok_or_else(Error::finished)?.upper))
    }

    /// Returns a receiver of each change to the sandbox's status.
    pub(crate) fn subscribe(&self) -> watch::Receiver<SandboxStatus> {
        self.status.clone()
    }

    /// Returns the sandbox's status. The sandbox cannot update its status while the result is held, so the caller
    /// must drop the result soon.
    pub fn status(&self) -> watch::Ref<'_, SandboxStatus> {
        self.status.borrow()
    }

    /// Reads the container's status. This fails if the container does not exist.
    pub fn container_status<T>(&self, read: impl FnOnce(&ContainerStatus) -> T) -> Result<T> {
        self.status()
            .containers
            .get(&self.container)
            .map(read)
            .ok_or_else(|| no_such_process(&ProcessId::Init))
    }

    /// Returns a receiver that follows the status of one of the container's processes.
    pub fn process(&self, process: &ProcessId) -> Result<watch::Receiver<ProcessStatus>> {
        let status = self.container_status(|container| container.processes.get(process).cloned())?;
        status.ok_or_else(|| no_such_process(process))
    }
}
