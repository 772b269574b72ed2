//! The work that waits in the owner's queue, and the results that jobs bring back.

use tokio::net::{TcpStream, UnixStream};

use crate::backend::Backend;
use crate::containers::{Container, Containers, Process};
use crate::error::Result;
use crate::handle::Call;
use crate::id::{ContainerId, ProcessId};
use crate::job::{Job, Lock};
use crate::lifecycle::Transition;
use crate::log::Operation;
use crate::request::{Request, Response, StorageRequest};
use crate::standby::Counters;

pub(super) enum Work<B: Backend> {
    /// A client's request. If a job must first prepare something for the request, the request is queued again with
    /// that job's result.
    Call(Call, Option<Prepared<B>>),
    ExecExited {
        container: ContainerId,
        process: ProcessId,
        guest_id: u32,
        status: u32,
    },
    PodContainerExited(ContainerId, u32),
    /// The snapshotter has asked for a container's upper.
    Save(ContainerId, UnixStream),
    /// A client has connected to a forwarded port.
    Connection(TcpStream),
}

/// The part of a request that can wait for another program for any length of time. It is done by a detached job, so
/// that it holds nothing up, and the request is then admitted again.
pub(super) enum Prepared<B: Backend> {
    Exec(Box<Process>),
    Container(Box<Container>),
    Checkpoint(B::Checkpoint),
}

/// The last step of a job, which needs the containers.
pub(super) type Completion = Box<dyn FnOnce(&mut Containers) -> Result<Response>>;

/// What a job brings back.
pub(super) enum Finished<B: Backend> {
    Reply(Result<Response>),
    /// Only a job that never overlaps a transition may return this, since a transition has the containers.
    Complete(Completion),
    Prepared(ContainerId, Request, Prepared<B>),
    IdleCounters(Result<Counters>),
    /// A background save has ended. The result says whether there was anything to save.
    Saved(Operation, Result<bool>),
}

/// What the owner does for an admitted request.
pub(super) enum Step<B: Backend> {
    /// The request has been carried out.
    Done,
    Job(Job<Finished<B>>),
    Transition(Transition<B>),
    /// Kills the sandbox container, and so the sandbox.
    KillSandbox,
    /// Stops this pod container without its guest, which is suspended.
    StopPodContainer,
    Shutdown,
}

impl<B: Backend> Work<B> {
    /// Returns whether this is SIGKILL to the sandbox container.
    pub fn kills_sandbox(&self) -> bool {
        matches!(self, Self::Call(call, _) if call.container == ContainerId::Sandbox && call.request.kills_container())
    }

    /// Returns whether this goes ahead of a transition that is waiting for other jobs, and goes on during a kill.
    pub fn is_urgent(&self) -> bool {
        self.kills_sandbox() || matches!(self, Self::ExecExited { .. })
    }

    /// Returns the lock that must be free before this can begin.
    pub fn lock(&self) -> Option<Lock> {
        match self {
            Self::Call(Call { container, request, .. }, _) => match request {
                Request::Create(_) | Request::Process(..) => {
                    Some(Lock::Process(container.clone(), request.process().clone()))
                }
                Request::Storage(StorageRequest::ReadChanges(query)) => {
                    Some(if query.checkpoint.is_some() { Lock::CheckpointJail } else { Lock::GuestFiles })
                }
                _ => None,
            },
            Self::ExecExited { container, process, .. } => {
                Some(Lock::Process(container.clone(), process.clone()))
            }
            Self::PodContainerExited(..) | Self::Save(..) | Self::Connection(_) => None,
        }
    }
}
