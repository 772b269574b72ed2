//! A process that the shim asked for, from its fork until it is forgotten.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use anyhow::{Context, Result};
use rustix::event::PollFlags;
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::{Gid, Pid, Uid, WaitId, WaitIdOptions, waitid};
use rustix::termios::{Winsize, tcsetwinsize};
use smolder_proto::{Position, Resize, Stream};

use crate::child::{self, Channel, Role};
use crate::link::Link;
use crate::streams::{Input, Output};

pub struct Process {
    id: u32,
    /// `None` once nothing more is to be told of it.
    pub container: Option<u32>,
    /// With its pidfd. `None` once it has been reaped.
    child: Option<(Pid, OwnedFd)>,
    phase: Phase,
    terminal: Option<OwnedFd>,
    pub input: Option<Input>,
    pub outputs: Vec<Output>,
}

enum Phase {
    /// Setting itself up, while this request waits for the outcome.
    Preparing(Channel, u64),
    /// Ready, and waiting for Start.
    Held(Channel),
    Running,
}

/// What a process can need attention for.
#[derive(Clone, Copy)]
pub enum Source {
    Report,
    Input,
    Output(usize),
    Exit,
}

impl Process {
    pub fn spawn(
        request: u64,
        container: u32,
        spec: &smolder_proto::Process,
        role: Role,
        cgroup: BorrowedFd,
    ) -> Result<Self> {
        let (mut input, mut outputs) = (None, Vec::new());
        let mut end_for = |stream: Stream| -> Result<OwnedFd> {
            if spec.terminal.is_some() || !spec.streams().any(|connected| connected == stream) {
                return Ok(File::options().read(true).write(true).open("/dev/null")?.into());
            }
            let (reader, writer) = pipe_with(PipeFlags::CLOEXEC)?;
            // So that the process can open /dev/stdout and the like.
            rustix::fs::fchown(&reader, Some(Uid::from_raw(spec.uid)), Some(Gid::from_raw(spec.gid)))?;
            if stream == Stream::Stdin {
                input = Some(Input::new(spec.id, writer)?);
                return Ok(reader);
            }
            outputs.push(Output::new(spec.id, stream, reader)?);
            Ok(writer)
        };
        let stdio = [end_for(Stream::Stdin)?, end_for(Stream::Stdout)?, end_for(Stream::Stderr)?];
        let (pid, pidfd, channel) = child::fork(spec, role, stdio, cgroup)?;
        let phase = Phase::Preparing(channel, request);
        let (container, child) = (Some(container), Some((pid, pidfd)));
        Ok(Self { id: spec.id, container, child, phase, terminal: None, input, outputs })
    }

    /// Whatever is at the other end of `socket`, which may be a `child` of the agent's own.
    pub fn behind(id: u32, child: Option<(Pid, OwnedFd)>, socket: OwnedFd) -> Result<Self> {
        let input = Some(Input::new(id, socket.try_clone()?)?);
        let outputs = vec![Output::new(id, Stream::Stdout, socket)?];
        Ok(Self { id, container: Some(0), child, phase: Phase::Running, terminal: None, input, outputs })
    }

    pub fn pidfd(&self) -> Option<BorrowedFd<'_>> {
        self.child.as_ref().map(|(_, pidfd)| pidfd.as_fd())
    }

    pub fn pid(&self) -> Option<Pid> {
        self.child.as_ref().map(|&(pid, _)| pid)
    }

    /// It stays only to be reaped.
    pub fn disown(&mut self) {
        (self.container, self.terminal, self.input, self.outputs) = Default::default();
    }

    /// Gives it another ID, and connects only these of its streams. Its input stays open unless they end it.
    pub fn go_on(&mut self, id: u32, streams: &[Position]) {
        let at = |stream| streams.iter().find(|at| at.stream() == stream);
        self.id = id;
        self.input
            .iter_mut()
            .for_each(|input| input.go_on(id, at(Stream::Stdin).unwrap_or(&Position::default())));
        self.outputs.iter_mut().for_each(|output| output.go_on(id, at(output.stream)));
    }

    /// In the order in which they are to be served.
    pub fn awaited(&self) -> Vec<(Source, BorrowedFd<'_>, PollFlags)> {
        if let Phase::Preparing(channel, _) = &self.phase {
            return vec![(Source::Report, channel.as_fd(), PollFlags::IN)];
        }
        let input =
            self.input.iter().filter_map(|input| Some((Source::Input, input.awaited()?, PollFlags::OUT)));
        let outputs = self.outputs.iter().enumerate();
        let outputs =
            outputs.filter_map(|(n, output)| Some((Source::Output(n), output.awaited()?, PollFlags::IN)));
        input.chain(outputs).chain(self.pidfd().map(|pidfd| (Source::Exit, pidfd, PollFlags::IN))).collect()
    }

    /// Takes the child's word on its set-up. Returns the request that was waiting for it.
    pub fn hear_report(&mut self, held: bool) -> Option<(u64, Result<()>)> {
        let Phase::Preparing(channel, request) = std::mem::replace(&mut self.phase, Phase::Running) else {
            return None;
        };
        let outcome =
            channel.receive_report().and_then(|terminal| terminal.map_or(Ok(()), |t| self.attach(t)));
        if held && outcome.is_ok() {
            self.phase = Phase::Held(channel);
        }
        Some((request, outcome))
    }

    fn attach(&mut self, terminal: OwnedFd) -> Result<()> {
        self.input = Some(Input::new(self.id, terminal.try_clone()?)?);
        self.outputs.push(Output::new(self.id, Stream::Stdout, terminal.try_clone()?)?);
        self.terminal = Some(terminal);
        Ok(())
    }

    pub fn release(&mut self) -> Result<()> {
        let Phase::Held(channel) = std::mem::replace(&mut self.phase, Phase::Running) else {
            anyhow::bail!("the container has already started");
        };
        channel.release().context("the container's process died before it started")
    }

    pub fn resize(&self, size: &Resize) -> Result<()> {
        self.terminal.as_ref().map_or(Ok(()), |terminal| set_size(terminal.as_fd(), size))
    }

    pub fn pump_outputs(&mut self, link: &mut Link, reserve: u64) -> Result<()> {
        self.outputs.iter_mut().try_for_each(|output| output.pump(link, reserve))
    }

    /// Waits for it, and returns its exit code or 128 plus its signal.
    pub fn reap(&mut self) -> Result<u32> {
        let (_, pidfd) = self.child.take().context("reaped twice")?;
        let status = waitid(WaitId::PidFd(pidfd.as_fd()), WaitIdOptions::EXITED)?.context("no status")?;
        let code = status.exit_status().or(status.terminating_signal().map(|signal| 128 + signal));
        Ok(code.context("neither exited nor killed")?.cast_unsigned())
    }
}

pub fn set_size(terminal: BorrowedFd, size: &Resize) -> Result<()> {
    let (ws_row, ws_col) = (size.rows.try_into()?, size.columns.try_into()?);
    Ok(tcsetwinsize(terminal, Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 })?)
}
