//! One process that a client has added to a container: its spec, its streams and its status.

use std::time::{Duration, SystemTime};

use smolder_proto::{Resize, Stream, StreamBinding};
use tokio::net::unix::pipe;
use tokio::sync::watch;
use tokio::time::Instant;

use crate::agent::{AgentClient, Streams};
use crate::error::Result;
use crate::id::TaskId;
use crate::status::{Exit, ProcessState, ProcessStatus};
use crate::stdio::{HeldFifos, Logger, Stdin, Stdio};

/// How long an exit waits for a client to take the last of the output. The output is still delivered after that,
/// but nobody may be reading it.
pub(super) const DRAIN_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Process {
    spec: smolder_proto::Process,
    status: watch::Sender<ProcessStatus>,
    streams: Streams,
    logger: Option<Logger>,
    fifos: HeldFifos,
    stdin: StdinState,
}

enum StdinState {
    Unopened,
    /// The writer keeps the FIFO from reaching its end.
    Open {
        _writer: pipe::Sender,
    },
    Closed,
}

impl Process {
    /// Gives a process its ID in the guest and opens its outputs. The guest is not told of it yet.
    pub async fn open(
        spec: smolder_proto::Process,
        stdio: Stdio,
        task: TaskId,
        agent: AgentClient,
    ) -> Result<Self> {
        let id = agent.new_process_id()?;
        let outputs = stdio.open_outputs(&task).await?;
        Ok(Self {
            spec: smolder_proto::Process { id, ..spec },
            status: watch::Sender::new(ProcessStatus {
                state: ProcessState::Created,
                pid: 0,
                guest_pid: 0,
                stdio,
            }),
            streams: agent.open_streams(id, outputs.sinks),
            logger: outputs.logger,
            fifos: outputs.fifos,
            stdin: StdinState::Unopened,
        })
    }

    /// Writes a warning to the process's stderr, since containerd has no other way to bring a message to the user of a container that runs.
    pub fn warn(&self, warning: &str) {
        let has_terminal = self.status.borrow().stdio.terminal;
        let (stream, line_end) = if has_terminal { (Stream::Stdout, "\r\n") } else { (Stream::Stderr, "\n") };
        self.streams.write_message(stream, &format!("smolder: warning: {warning}{line_end}"));
    }

    /// Returns the ID by which the guest knows the process.
    pub fn guest_id(&self) -> u32 {
        self.spec.id
    }

    pub fn spec(&self) -> &smolder_proto::Process {
        &self.spec
    }

    pub fn subscribe(&self) -> watch::Receiver<ProcessStatus> {
        self.status.subscribe()
    }

    pub fn state(&self) -> ProcessState {
        self.status.borrow().state
    }

    /// Returns whether the process has been started, and the guest has not reported its exit. The state stays
    /// `Running` for longer than this, while the process's last output is delivered.
    pub fn is_running(&self) -> bool {
        self.state() == ProcessState::Running && self.streams.exit_status().is_none()
    }

    pub fn pid(&self) -> u32 {
        self.status.borrow().pid
    }

    pub fn set_pid(&self, pid: u32) {
        self.status.send_modify(|status| status.pid = pid);
    }

    pub fn guest_pid(&self) -> u32 {
        self.status.borrow().guest_pid
    }

    pub fn set_guest_pid(&self, guest_pid: u32) {
        self.status.send_modify(|status| status.guest_pid = guest_pid);
    }

    /// Records the terminal's size, if the process has a terminal, and returns the request that tells the guest.
    pub fn resize_terminal(&mut self, columns: u16, rows: u16) -> Resize {
        let size = Resize { process: self.spec.id, columns: columns.into(), rows: rows.into() };
        self.spec.terminal = self.spec.terminal.and(Some(size));
        size
    }

    /// Returns the binding that connects a process which already runs in the guest to this one's streams.
    pub fn stream_binding(&self) -> StreamBinding {
        StreamBinding { process: 0, renumbered: self.guest_id(), streams: self.streams.first_positions() }
    }

    pub fn open_stdin(&self) -> Result<Option<Stdin>> {
        self.status.borrow().stdio.open_stdin()
    }

    /// Lets stdin end when the client closes it. What the client has already written is still delivered.
    pub fn close_stdin(&mut self) {
        self.stdin = StdinState::Closed;
    }

    /// Records that the process was sent SIGKILL, so that its exit does not wait for a client that is not reading.
    pub fn mark_killed(&self) {
        self.streams.mark_killed();
    }

    /// Closes the outputs once what has arrived is delivered.
    pub fn end_streams(&self) {
        self.streams.end();
    }

    /// Marks an exec as stopped after clients were told that its start failed, so that it cannot be started again.
    pub fn mark_failed(&self, status: u32) {
        let exit = Exit { status, at: SystemTime::now() };
        self.status.send_modify(|status| status.state = ProcessState::Stopped(exit));
    }

    /// Returns how many bytes the process has written, if it is running and a client is reading its output.
    pub(super) fn attached_output_bytes(&mut self) -> Option<u64> {
        (self.is_running() && self.fifos.have_a_client()).then(|| self.streams.output_bytes())
    }

    pub(super) fn mark_started(&mut self, stdin: Option<Stdin>) {
        if let Some(Stdin { reader, writer }) = stdin {
            self.streams.feed(reader);
            if matches!(self.stdin, StdinState::Unopened) {
                self.stdin = StdinState::Open { _writer: writer };
            }
        }
        self.status.send_modify(|status| status.state = ProcessState::Running);
    }

    /// Returns a future that delivers the last output until `deadline`, and then marks the process as stopped.
    /// `status` is used only if the guest has reported none.
    pub(super) fn stop(&mut self, status: u32, deadline: Instant) -> impl Future<Output = Exit> + use<> {
        let exit = Exit { status: self.streams.exit_status().unwrap_or(status), at: SystemTime::now() };
        self.close_stdin();
        self.streams.stop_feeding();
        let drained = self.streams.drained();
        let end_streams = self.streams.end_later();
        let logger = self.logger.take();
        let publisher = self.status.clone();
        async move {
            let _ = tokio::time::timeout_at(deadline, drained).await;
            // nerdctl's logger stops reading when it hears of the exit, so it must have finished before that.
            if let Some(logger) = logger {
                end_streams();
                logger.finish().await;
            }
            publisher.send_modify(|status| status.state = ProcessState::Stopped(exit));
            exit
        }
    }
}
