//! The filesystem worker: a [`helper`] process that carries out a container's [`FsRequest`]s.
//!
//! The container's first such request starts the worker. The worker also holds the eBPF programs that
//! enforce the container's path rules. This file has the agent's side, and [`handler`] the worker's.

mod handler;
mod requests;

use std::io::Write;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;

use anyhow::{Result, anyhow, ensure};
use rustix::buffer::spare_capacity;
use rustix::process::{WaitId, WaitIdOptions, waitid};
use smolder_proto::{Frames, FsRequest, Reply, Response, encode, fs_request, reply};

pub use self::requests::Requests;
use crate::helper;

/// The ID of the shim's request, and the outcome of the request.
pub type FsReply = (u64, Result<Response>);

/// The agent's handle on a worker. The worker exits when its socket is closed.
pub struct FsWorker {
    socket: UnixStream,
    incoming: Frames,
    pidfd: OwnedFd,
    state: State,
    enforces_gates: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Idle,
    /// The worker is busy with the request that has this ID.
    Busy(u64),
    /// The worker is busy with a request of an earlier task, so its reply is discarded.
    Abandoned,
}

impl AsFd for FsWorker {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl FsWorker {
    /// Forks a worker for the container with this number.
    pub fn start(container: u32) -> Result<Self> {
        Self::spawn(&[], |socket| handler::serve(container, &socket))
    }

    /// Forks a worker that runs `serve`, and that keeps the descriptors in `kept`.
    pub fn spawn(kept: &[RawFd], serve: impl FnOnce(UnixStream) -> Result<()>) -> Result<Self> {
        let (child, socket) = helper::spawn(kept, serve)?;
        Ok(Self {
            socket,
            incoming: Frames::default(),
            pidfd: child.pidfd,
            state: State::Idle,
            enforces_gates: false,
        })
    }

    /// Forks a worker that answers one request with the result of `work`, and then exits.
    pub fn spawn_for_request(request_id: u64, work: impl FnOnce() -> Response) -> Result<Self> {
        let worker =
            Self::spawn(&[], |mut socket| Ok(socket.write_all(&requests::encode_reply(Ok(work()))?)?))?;
        Ok(Self { state: State::Busy(request_id), ..worker })
    }

    pub fn is_idle(&self) -> bool {
        self.state == State::Idle
    }

    /// Sends a request to an idle worker. An idle worker is reading, so this blocks only briefly.
    pub fn send(&mut self, request_id: u64, request: &FsRequest) -> Result<()> {
        ensure!(self.is_idle(), "the guest is still busy with earlier work on these files");
        let mut bytes = Vec::new();
        encode(request, &mut bytes)?;
        self.socket.write_all(&bytes)?;
        self.state = State::Busy(request_id);
        self.enforces_gates |= matches!(request.kind, Some(fs_request::Kind::Gates(_)));
        Ok(())
    }

    /// Reads from the worker once. Returns the reply when all of it has arrived, unless the request was
    /// abandoned. Fails if the worker has exited.
    pub fn receive(&mut self) -> Result<Option<FsReply>> {
        let read = rustix::io::read(&self.socket, spare_capacity(self.incoming.receive_buffer()));
        ensure!(matches!(read, Ok(1..)), "the process that works on the container's files has ended");
        let outcome = match self.incoming.take::<Reply>()?.and_then(|reply| reply.result) {
            None => return Ok(None),
            Some(reply::Result::Response(response)) => Ok(*response),
            Some(reply::Result::Failure(failure)) => Err(anyhow!(failure.message)),
        };
        let request_id = self.awaited_request();
        self.state = State::Idle;
        Ok(request_id.map(|request_id| (request_id, outcome)))
    }

    /// Returns the ID of the request whose reply the shim is waiting for.
    pub fn awaited_request(&self) -> Option<u64> {
        match self.state {
            State::Busy(request_id) => Some(request_id),
            State::Idle | State::Abandoned => None,
        }
    }

    /// Discards the reply to the current request, because a new task may use the same request ID.
    pub fn abandon_request(&mut self) {
        if self.state != State::Idle {
            self.state = State::Abandoned;
        }
    }

    /// Returns whether the worker has ever been given path rules.
    pub fn enforces_gates(&self) -> bool {
        self.enforces_gates
    }
}

/// Reaps stopped workers without waiting for them, since a worker may be blocked on a share.
#[derive(Default)]
pub struct Reaper {
    pidfds: Vec<OwnedFd>,
}

impl Reaper {
    /// Stops `worker` by closing its socket, and reaps each worker that has exited by now. A later call
    /// reaps the others.
    pub fn retire(&mut self, worker: Option<FsWorker>) {
        self.pidfds.extend(worker.map(|worker| worker.pidfd));
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG;
        self.pidfds.retain(|pidfd| matches!(waitid(WaitId::PidFd(pidfd.as_fd()), options), Ok(None)));
    }

    /// Takes the workers that `other` has yet to reap.
    pub fn take_over(&mut self, other: Self) {
        self.pidfds.extend(other.pidfds);
    }

    /// Waits until every stopped worker has exited. None of them may be waiting for a share.
    pub fn wait_for_all(&mut self) {
        for pidfd in self.pidfds.drain(..) {
            let _ = waitid(WaitId::PidFd(pidfd.as_fd()), WaitIdOptions::EXITED);
        }
    }
}
