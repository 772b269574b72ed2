//! What the shim knows by a process ID: an init process, an exec, a connection or the rootfs proxy.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use anyhow::{Context, Result, bail};
use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::{
    Gid, Pid, Signal, Uid, WaitId, WaitIdOptions, kill_process, kill_process_group, waitid,
};
use smolder_proto::{Credit, Data, Position, Resize, Stream};

use crate::child::{self, Channel, Report, Role};
use crate::connection::Outbox;
use crate::saves::SyncCalls;
use crate::streams::{Input, Output};
use crate::sys::Child;

/// A process with its streams, from its fork until the shim forgets it.
pub struct Process {
    id: u32,
    kind: Kind,
    /// The number of the process's container. `None` once the process's exit is not to be reported.
    container: Option<u32>,
    /// `None` once the process has been reaped. A forwarded connection never has a child.
    child: Option<Child>,
    state: State,
    /// The master side of the process's terminal.
    terminal: Option<OwnedFd>,
    input: Option<Input>,
    outputs: Vec<Output>,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Init,
    Exec,
    /// The command server, which the shim does not know.
    CommandServer,
    /// A forwarded connection, a connection to a socket of the host's, or the rootfs proxy.
    Socket,
}

enum State {
    /// The child is setting itself up, and the Create or Exec request waits for its report.
    Creating {
        channel: Channel,
        request_id: u64,
    },
    /// The init process is ready, and waits for Start.
    Created {
        channel: Channel,
    },
    /// The command server is ready for connections.
    Serving {
        channel: Channel,
    },
    Running,
}

/// What a ready file descriptor of a process means.
#[derive(Clone, Copy)]
pub enum ProcessEvent {
    /// The child has reported how its set-up went.
    SetupReport,
    /// The process's input has room for more.
    Input,
    /// The output with this index can be read.
    Output(usize),
    Exit,
}

impl Process {
    /// Forks a container's process into `cgroup`. [`ProcessEvent::SetupReport`] follows.
    pub fn spawn(
        request_id: u64,
        container: u32,
        spec: &smolder_proto::Process,
        role: Role,
        cgroup: BorrowedFd,
    ) -> Result<Self> {
        let kind = match role {
            Role::Init(_) => Kind::Init,
            Role::Exec { is_command_server: true, .. } => Kind::CommandServer,
            Role::Exec { .. } => Kind::Exec,
        };
        let mut process = Self::new(spec.id, kind, container);
        process.container.take_if(|_| kind == Kind::CommandServer);
        let stdio = [
            process.open_stream(spec, Stream::Stdin)?,
            process.open_stream(spec, Stream::Stdout)?,
            process.open_stream(spec, Stream::Stderr)?,
        ];
        let (child, channel) = child::fork(spec, role, stdio, cgroup)?;
        process.child = Some(child);
        process.state = State::Creating { channel, request_id };
        Ok(process)
    }

    /// Presents the other end of `socket` as a process's STDIN and STDOUT. `child` is the agent's helper
    /// process at that end, if there is one.
    pub fn from_socket(id: u32, child: Option<Child>, socket: OwnedFd) -> Result<Self> {
        let mut process = Self::new(id, Kind::Socket, 0);
        process.child = child;
        process.input = Some(Input::new(id, socket.try_clone()?)?);
        process.outputs.push(Output::new(id, Stream::Stdout, socket)?);
        Ok(process)
    }

    /// Presents any child as an exec or init process, which is still in its set-up if it has a `request_id`.
    #[cfg(test)]
    pub fn from_child(id: u32, child: Child, is_exec: bool, request_id: Option<u64>) -> Self {
        let mut process = Self::new(id, if is_exec { Kind::Exec } else { Kind::Init }, 0);
        process.child = Some(child);
        if let Some(request_id) = request_id {
            process.state = State::Creating { channel: Channel::pair().unwrap().0, request_id };
        }
        process
    }

    fn new(id: u32, kind: Kind, container: u32) -> Self {
        Self {
            id,
            kind,
            container: Some(container),
            child: None,
            state: State::Running,
            terminal: None,
            input: None,
            outputs: Vec::new(),
        }
    }

    /// Opens a pipe for a standard stream, keeps the agent's end, and returns the child's end.
    ///
    /// A stream that the shim does not connect, or that a terminal will replace, is `/dev/null`.
    fn open_stream(&mut self, spec: &smolder_proto::Process, stream: Stream) -> Result<OwnedFd> {
        if spec.terminal.is_some() || !spec.streams().any(|connected| connected == stream) {
            return Ok(File::options().read(true).write(true).open("/dev/null")?.into());
        }
        let (reader, writer) = pipe_with(PipeFlags::CLOEXEC)?;
        // The process can reopen the pipe, as /dev/stdout for example, only if its user owns the pipe.
        rustix::fs::fchown(&reader, Some(Uid::from_raw(spec.uid)), Some(Gid::from_raw(spec.gid)))?;
        if stream == Stream::Stdin {
            self.input = Some(Input::new(self.id, writer)?);
            Ok(reader)
        } else {
            self.outputs.push(Output::new(self.id, stream, reader)?);
            Ok(writer)
        }
    }

    pub fn id(&self) -> u32 {
        self.id
    }

    pub fn is_exec(&self) -> bool {
        self.kind == Kind::Exec
    }

    /// Returns the channel for new connections, if this is the command server.
    pub fn command_channel(&self) -> Option<&Channel> {
        match &self.state {
            State::Creating { channel, .. } | State::Serving { channel }
                if self.kind == Kind::CommandServer =>
            {
                Some(channel)
            }
            _ => None,
        }
    }

    pub fn is_socket(&self) -> bool {
        self.kind == Kind::Socket
    }

    /// Returns the number of the process's container, or `None` if the process's exit is not to be reported.
    pub fn container(&self) -> Option<u32> {
        self.container
    }

    /// Returns whether there is a child that has not been reaped.
    pub fn is_living(&self) -> bool {
        self.child.is_some()
    }

    pub fn pid(&self) -> Option<Pid> {
        self.child.as_ref().map(|child| child.pid)
    }

    pub fn pidfd(&self) -> Option<BorrowedFd<'_>> {
        self.child.as_ref().map(|child| child.pidfd.as_fd())
    }

    /// Lists the descriptors to poll, in the order in which their events must be handled.
    pub fn interests(&self) -> Vec<(ProcessEvent, BorrowedFd<'_>, PollFlags)> {
        if let State::Creating { channel, .. } = &self.state {
            return vec![(ProcessEvent::SetupReport, channel.as_fd(), PollFlags::IN)];
        }
        let mut interests = Vec::new();
        if let Some(fd) = self.input.as_ref().and_then(Input::poll_fd) {
            interests.push((ProcessEvent::Input, fd, PollFlags::OUT));
        }
        for (index, output) in self.outputs.iter().enumerate() {
            if let Some(fd) = output.poll_fd() {
                interests.push((ProcessEvent::Output(index), fd, PollFlags::IN));
            }
        }
        if let Some(pidfd) = self.pidfd() {
            interests.push((ProcessEvent::Exit, pidfd, PollFlags::IN));
        }
        interests
    }

    /// Reads the child's report on its set-up. Returns the ID of the waiting request, and its outcome, or
    /// `None` if the child has only sent its listener for `sync_calls` so far.
    pub fn receive_setup_report(
        &mut self,
        sync_calls: Option<&mut SyncCalls>,
    ) -> Result<Option<(u64, Result<()>)>> {
        let State::Creating { channel, request_id } = std::mem::replace(&mut self.state, State::Running)
        else {
            bail!("a process reported on its set-up twice");
        };
        let outcome = match channel.receive_report() {
            Ok(Report::SyncListener(listener)) => {
                if let Some(sync_calls) = sync_calls {
                    sync_calls.add_listener(listener);
                }
                self.state = State::Creating { channel, request_id };
                return Ok(None);
            }
            Ok(Report::Ready(terminal)) => terminal.map_or(Ok(()), |terminal| self.attach_terminal(terminal)),
            Err(error) => Err(error),
        };
        match self.kind {
            Kind::Init if outcome.is_ok() => self.state = State::Created { channel },
            Kind::CommandServer if outcome.is_ok() => self.state = State::Serving { channel },
            _ => {}
        }
        Ok(Some((request_id, outcome)))
    }

    fn attach_terminal(&mut self, terminal: OwnedFd) -> Result<()> {
        self.input = Some(Input::new(self.id, terminal.try_clone()?)?);
        self.outputs.push(Output::new(self.id, Stream::Stdout, terminal.try_clone()?)?);
        self.terminal = Some(terminal);
        Ok(())
    }

    /// Lets a created init process run its program.
    pub fn start(&mut self) -> Result<()> {
        let State::Created { channel } = std::mem::replace(&mut self.state, State::Running) else {
            bail!("the container has already started");
        };
        channel.send_start().context("the container's process died before it started")
    }

    /// Sets the size of the process's terminal, if it has one.
    pub fn resize_terminal(&self, size: &Resize) -> Result<()> {
        match &self.terminal {
            Some(terminal) => child::terminal::set_size(terminal.as_fd(), size),
            None => Ok(()),
        }
    }

    /// Waits for the child to exit, and returns its exit code or 128 plus the number of its signal.
    pub fn reap(&mut self) -> Result<u32> {
        let child = self.child.take().context("a process was reaped twice")?;
        let status = waitid(WaitId::PidFd(child.pidfd.as_fd()), WaitIdOptions::EXITED)?
            .context("a reaped process has no status")?;
        let code = status.exit_status().or(status.terminating_signal().map(|signal| 128 + signal));
        Ok(code.context("a reaped process neither exited nor was killed")?.cast_unsigned())
    }

    /// Keeps the process's exit from being reported.
    pub fn suppress_exit(&mut self) {
        self.container = None;
    }

    /// Closes the process's streams and suppresses its exit. All that is left is to reap the process.
    pub fn disown(&mut self) {
        self.suppress_exit();
        self.terminal = None;
        self.input = None;
        self.outputs = Vec::new();
    }

    /// Kills the child and its process group, and disowns the process. Returns the ID of the request that
    /// was waiting for the child's set-up, if there was one.
    ///
    /// This does not wait: the child may be blocked on a share, whose messages only the agent relays.
    pub fn abort(&mut self) -> Result<Option<u64>> {
        if let Some(pid) = self.pid() {
            // The child is killed first, so that it cannot make its group after the group was signalled.
            // Until the child is reaped, no other process or group can have its number.
            kill_process(pid, Signal::KILL).context("cannot kill the process")?;
            match kill_process_group(pid, Signal::KILL) {
                // A child that has not reached `setsid` leads no group, and has forked nothing.
                Ok(()) | Err(Errno::SRCH) => {}
                Err(error) => return Err(error).context("cannot kill the process group"),
            }
        }
        self.disown();
        Ok(match std::mem::replace(&mut self.state, State::Running) {
            State::Creating { request_id, .. } => Some(request_id),
            State::Created { .. } | State::Serving { .. } | State::Running => None,
        })
    }

    /// Gives the process the ID `id`, and resumes its streams at `positions`.
    ///
    /// An output that has no position is discarded. The input stays open unless its position ends it.
    pub fn rebind(&mut self, id: u32, positions: &[Position]) {
        let position_of = |stream| positions.iter().find(|position| position.stream() == stream);
        self.id = id;
        if let Some(input) = &mut self.input {
            input.rebind(id, position_of(Stream::Stdin).unwrap_or(&Position::default()));
        }
        for output in &mut self.outputs {
            output.rebind(id, position_of(output.stream()));
        }
    }

    /// Takes input from the shim. A process that has no input ignores it.
    pub fn receive_input(&mut self, data: Data, outbox: &mut Outbox) -> Result<()> {
        self.input.as_mut().map_or(Ok(()), |input| input.receive(data, outbox))
    }

    /// Writes as much buffered input as the process takes.
    pub fn pump_input(&mut self, outbox: &mut Outbox) -> Result<()> {
        self.input.as_mut().map_or(Ok(()), |input| input.pump(outbox))
    }

    pub fn close_input(&mut self, outbox: &mut Outbox) -> Result<()> {
        self.input.iter_mut().for_each(Input::close);
        self.pump_input(outbox)
    }

    /// Returns whether no stream can carry any more bytes.
    pub fn have_streams_ended(&self) -> bool {
        self.input.iter().all(Input::is_closed) && self.outputs.iter().all(Output::has_ended)
    }

    /// Frees the memory that still holds input which has been delivered.
    pub fn scrub(&mut self) {
        if let Some(input) = &mut self.input {
            input.scrub();
        }
    }

    /// Takes the shim's credit for one of the outputs.
    pub fn credit(&mut self, credit: &Credit) {
        for output in &mut self.outputs {
            output.credit(credit);
        }
    }

    /// Sends what the output with this index holds, as far as its credit goes.
    pub fn pump_output(&mut self, index: usize, outbox: &mut Outbox) -> Result<()> {
        self.outputs[index].pump(outbox, 0)
    }

    /// Sends what each output holds, up to `reserve` bytes beyond its credit.
    pub fn pump_outputs(&mut self, outbox: &mut Outbox, reserve: u64) -> Result<()> {
        self.outputs.iter_mut().try_for_each(|output| output.pump(outbox, reserve))
    }
}
