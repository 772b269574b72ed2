//! One command, from its start until nothing more can come from it.
//!
//! The fastest attached client sets the pace of the command's output. While no client is attached, the command runs
//! freely, and the latest of its output is kept for the next client.

use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::os::unix::process::ExitStatusExt;
use std::process::Child;
use std::time::{Duration, Instant};

use rustix::buffer::spare_capacity;
use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open};
use smolder_proto::MAX_DATA_BYTES;
use smolder_proto::commands::event::Kind;
use smolder_proto::commands::{self as proto, Exit, Start, TerminalSize};

use crate::client::{Client, Closing};
use crate::failure::{Context, Result, failure};
use crate::poller::{Poller, Ready};
use crate::spawn::{self, Streams};

/// How much output is kept while no client is attached.
const MAX_BACKLOG_BYTES: usize = 256 << 10;
/// How far a client may fall behind the fastest one before it is disconnected.
const MAX_LAG_BYTES: usize = 4 << 20;
/// The most that an unprivileged process can leave in a pipe.
const MAX_PIPE_BYTES: usize = 1 << 20;

pub struct Command {
    spec: proto::Command,
    state: State,
    has_terminal: bool,
    streams: Streams,
    inputs: VecDeque<PendingInput>,
    clients: Vec<Client>,
    backlog: VecDeque<Kind>,
    backlog_bytes: usize,
}

enum State {
    Running {
        child: Child,
        pidfd: OwnedFd,
        deadline: Option<Instant>,
        has_timed_out: bool,
    },
    /// No client was attached when the command ended, so its exit waits for one.
    Unreported(Exit),
    Reported,
}

/// Input that the command has not taken yet, and the client that waits for that.
struct PendingInput {
    client: Client,
    bytes: Vec<u8>,
    closes: bool,
}

impl Command {
    pub fn new(start: &Start, spec: proto::Command, mut child: Child, streams: Streams) -> Result<Self> {
        let pidfd = pidfd_open(Pid::from_child(&child), PidfdFlags::empty())
            .inspect_err(|_| drop(child.kill().and_then(|()| child.wait())))
            .context("watch the command")?;
        let timeout = (start.timeout_millis > 0).then(|| Duration::from_millis(start.timeout_millis));
        let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        Ok(Self {
            spec: proto::Command { pid: child.id(), ..spec },
            state: State::Running { child, pidfd, deadline, has_timed_out: false },
            has_terminal: start.terminal.is_some(),
            streams,
            inputs: VecDeque::new(),
            clients: Vec::new(),
            backlog: VecDeque::new(),
            backlog_bytes: 0,
        })
    }

    pub fn spec(&self) -> &proto::Command {
        &self.spec
    }

    pub fn is_running(&self) -> bool {
        matches!(self.state, State::Running { .. })
    }

    pub fn has_unreported_exit(&self) -> bool {
        matches!(self.state, State::Unreported(_))
    }

    /// Returns whether the command can be forgotten. Processes that it has left behind would get SIGPIPE if their
    /// pipes were closed, so their output is read and dropped until they have ended.
    pub fn is_over(&self) -> bool {
        matches!(self.state, State::Reported) && self.streams.outputs.is_empty()
    }

    pub fn deadline(&self) -> Option<Instant> {
        let State::Running { deadline, .. } = self.state else { return None };
        deadline
    }

    /// Gives a client the output that no client has had, and all that follows.
    pub fn attach(&mut self, mut client: Client, closing: &mut Closing) {
        client.send(Kind::Started(self.spec.pid));
        self.backlog.drain(..).for_each(|event| client.send(event));
        self.backlog_bytes = 0;
        client.flush();
        self.clients.push(client);
        self.report_exit(closing);
    }

    pub fn discard_unreported_exit(&mut self) {
        self.state = State::Reported;
        self.backlog = VecDeque::new();
    }

    pub fn queue_input(&mut self, client: Client, bytes: Vec<u8>, closes: bool, closing: &mut Closing) {
        if closes && self.has_terminal {
            let refusal = failure(Errno::INVAL, "a terminal's input cannot be closed; send Ctrl-D instead");
            return closing.finish(client, Err(refusal));
        }
        self.inputs.push_back(PendingInput { client, bytes, closes });
        self.write_input(closing);
    }

    pub fn signal(&self, signal: Signal) {
        if let State::Running { child, .. } = &self.state {
            spawn::signal_session(Pid::from_child(child), signal);
        }
    }

    pub fn resize(&self, size: &TerminalSize) -> Result<()> {
        let terminal = self.streams.input.as_ref().filter(|_| self.has_terminal);
        let terminal = terminal.ok_or_else(|| failure(Errno::INVAL, "the command has no terminal"))?;
        spawn::resize_terminal(terminal, size).context("resize the terminal")
    }

    pub fn register<'a>(&'a self, poller: &mut Poller<'a>) {
        if let State::Running { pidfd, .. } = &self.state {
            poller.add(pidfd, PollFlags::IN);
        }
        if let Some(input) = self.streams.input.as_ref().filter(|_| !self.inputs.is_empty()) {
            poller.add(input, PollFlags::OUT);
        }
        if self.clients.iter().map(Client::unsent_bytes).min().unwrap_or(0) < MAX_DATA_BYTES {
            self.streams.outputs.iter().for_each(|output| poller.add(&output.source, PollFlags::IN));
        }
        let clients = self.clients.iter().chain(self.inputs.iter().map(|input| &input.client));
        clients.for_each(|client| client.register(poller));
    }

    pub fn advance(&mut self, ready: &Ready, closing: &mut Closing) {
        self.clients.iter_mut().for_each(|client| client.advance(ready));
        self.clients.retain(|client| !client.is_gone());
        self.inputs.iter_mut().for_each(|input| input.client.advance(ready));
        self.inputs.retain(|input| !input.client.is_gone());
        self.write_input(closing);
        self.read_output(|source| ready.has(source), MAX_DATA_BYTES);
        self.kill_if_due();
        self.reap(ready, closing);
        for client in self.clients.extract_if(.., |client| client.unsent_bytes() > MAX_LAG_BYTES) {
            let cause = "this connection has fallen too far behind another that reads the same command";
            closing.finish(client, Err(failure(Errno::NOBUFS, cause)));
        }
    }

    fn write_input(&mut self, closing: &mut Closing) {
        while let Some(input) = self.inputs.front_mut() {
            let written = match &self.streams.input {
                Some(_) if input.bytes.is_empty() => Ok(0),
                Some(sink) => rustix::io::write(sink, &input.bytes),
                None => Err(Errno::PIPE),
            };
            match written {
                Err(Errno::AGAIN) => return,
                Ok(written) if written < input.bytes.len() => drop(input.bytes.drain(..written)),
                _ => {
                    let input = self.inputs.pop_front().expect("the loop has found this input");
                    self.streams.input.take_if(|_| input.closes);
                    let refusal =
                        |_| failure(Errno::INVAL, "the command's stdin is closed, or was never opened");
                    closing.finish(input.client, written.map(drop).map_err(refusal));
                }
            }
        }
    }

    /// Reads at most `limit` bytes from each chosen output.
    fn read_output(&mut self, is_chosen: impl Fn(&OwnedFd) -> bool, limit: usize) {
        let mut events = Vec::new();
        self.streams.outputs.retain(|output| {
            let reads = if is_chosen(&output.source) { limit / MAX_DATA_BYTES } else { 0 };
            for _ in 0..reads {
                let mut bytes = Vec::with_capacity(MAX_DATA_BYTES);
                match rustix::io::read(&output.source, spare_capacity(&mut bytes)) {
                    Ok(1..) => events.push((output.event)(bytes.as_slice().into())),
                    Err(Errno::AGAIN) => break,
                    // A terminal ends with EIO.
                    Ok(0) | Err(_) => return false,
                }
            }
            true
        });
        // A terminal that no process has open is always ready for `poll`, and never takes a byte.
        self.streams.input.take_if(|_| self.has_terminal && self.streams.outputs.is_empty());
        if self.is_running() {
            events.into_iter().for_each(|event| self.publish(event));
        }
    }

    fn publish(&mut self, event: Kind) {
        for client in &mut self.clients {
            client.send(event.clone());
            client.flush();
        }
        if self.clients.iter().all(Client::is_gone) {
            self.backlog_bytes += memory_of(&event);
            self.backlog.push_back(event);
            while self.backlog_bytes > MAX_BACKLOG_BYTES {
                self.backlog_bytes -= self.backlog.pop_front().as_ref().map_or(0, memory_of);
            }
        }
    }

    fn kill_if_due(&mut self) {
        if let State::Running { deadline, has_timed_out, .. } = &mut self.state
            && deadline.take_if(|deadline| *deadline <= Instant::now()).is_some()
        {
            *has_timed_out = true;
            self.signal(Signal::KILL);
        }
    }

    fn reap(&mut self, ready: &Ready, closing: &mut Closing) {
        let State::Running { child, pidfd, has_timed_out, .. } = &mut self.state else { return };
        let Some(status) = ready.has(pidfd).then(|| child.try_wait().ok().flatten()).flatten() else {
            return;
        };
        let signal = status.signal().unwrap_or(0);
        let exit =
            Exit { code: status.code().unwrap_or(0), signal, has_timed_out: *has_timed_out && signal != 0 };
        self.read_output(|_| true, MAX_PIPE_BYTES);
        self.streams.input = None;
        self.write_input(closing);
        self.state = State::Unreported(exit);
        self.report_exit(closing);
    }

    fn report_exit(&mut self, closing: &mut Closing) {
        let State::Unreported(exit) = self.state else { return };
        for mut client in self.clients.drain(..).filter(|client| !client.is_gone()) {
            client.send(Kind::Exited(exit));
            closing.finish(client, Ok(()));
            self.state = State::Reported;
        }
    }
}

fn memory_of(event: &Kind) -> usize {
    size_of::<Kind>() + event.encoded_len()
}
