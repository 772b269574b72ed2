//! A process that does a container's errands, since the agent must never wait for a bind mount. It starts
//! with the first, is outside the container's namespaces and cgroup, and keeps its gates.

mod errands;

use std::fs;
use std::io::Write;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use anyhow::{Result, anyhow, ensure};
use rustix::buffer::spare_capacity;
use smolder_proto::{Failure, Frames, FsRequest, Reply, Response, encode, fs_request, reply};

use self::errands::Desk;
use crate::helper;

/// It ends when this is dropped.
pub struct Clerk {
    socket: UnixStream,
    frames: Frames,
    pub pidfd: OwnedFd,
    /// The request that it is working on. 0 is one that nobody waits for any more.
    pub request: Option<u64>,
    pub keeps_gates: bool,
}

/// False at the stream's end.
fn fill(socket: &UnixStream, frames: &mut Frames) -> bool {
    matches!(rustix::io::read(socket, spare_capacity(frames.space())), Ok(1..))
}

impl Clerk {
    pub fn start(container: u32) -> Result<Self> {
        let (_, pidfd, socket) = helper::start(|theirs| serve(container, &theirs))?;
        Ok(Self { socket, frames: Frames::default(), pidfd, request: None, keeps_gates: false })
    }

    /// It is waiting to read, so this blocks only briefly.
    pub fn send(&mut self, request: u64, errand: &FsRequest) -> Result<()> {
        ensure!(self.request.is_none(), "the guest is still at earlier work on these files");
        let mut bytes = Vec::new();
        encode(errand, &mut bytes)?;
        self.socket.write_all(&bytes)?;
        self.request = Some(request);
        self.keeps_gates |= matches!(errand.kind, Some(fs_request::Kind::Gates(_)));
        Ok(())
    }

    pub fn socket(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }

    /// The outcome of its request, once all of that has come. Fails if it has ended.
    pub fn hear(&mut self) -> Result<Option<Result<Response>>> {
        ensure!(
            fill(&self.socket, &mut self.frames),
            "the process that works on the container's files has ended"
        );
        Ok(self.frames.take::<Reply>()?.and_then(|reply| reply.result).map(|result| match result {
            reply::Result::Response(answer) => Ok(*answer),
            reply::Result::Failure(failure) => Err(anyhow!(failure.message)),
        }))
    }
}

fn serve(container: u32, mut socket: &UnixStream) -> Result<()> {
    fs::write("/proc/self/oom_score_adj", "-1000")?;
    rustix::process::umask(rustix::fs::Mode::empty());
    let (mut desk, mut frames) = (Desk::new(container)?, Frames::default());
    while fill(socket, &mut frames) {
        let Some(errand) = frames.take()? else { continue };
        let (mut bytes, reply) = (Vec::new(), |result| Reply { id: 0, result: Some(result) });
        let done = desk
            .perform(errand)
            .and_then(|answer| Ok(encode(&reply(reply::Result::Response(Box::new(answer))), &mut bytes)?));
        if let Err(error) = done {
            encode(
                &reply(reply::Result::Failure(Failure { message: format!("{error:#}"), gone: false })),
                &mut bytes,
            )?;
        }
        socket.write_all(&bytes)?;
        // Files have passed through it.
        frames = Frames::default();
    }
    Ok(())
}
