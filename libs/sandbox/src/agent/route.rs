//! The router's view of one process: the buffers for its output, the position of its input, and its exit status.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use smolder_proto::{Credit, Data, EXIT_RESERVE, Position, Stream, WINDOW};
use tokio::sync::watch;

/// An exit is held back while more output than this is unread. Under runc, a process cannot reach its exit with
/// more unread output than a pipe and the shim's buffer hold. Clients rely on that, and stop reading at the exit.
const MAX_UNREAD_AT_EXIT: u64 = 68 << 10;

/// Tells a route from an earlier route for the same process ID.
pub(super) type RouteId = u64;

/// One output stream's bytes, between the router and the task that writes them to the client.
#[derive(Default)]
pub(super) struct OutputBuffer {
    pub undelivered: Vec<u8>,
    /// Messages of the shim's own that wait to be written. The counts below leave them out.
    pub messages: Vec<u8>,
    /// The number of bytes that have arrived from the guest.
    pub received: u64,
    /// The number of bytes that have been written to the client.
    pub delivered: u64,
    /// No more bytes will be accepted.
    pub is_ended: bool,
    /// The process has been deleted, so its output waits only a limited time for a client that does not read.
    pub is_abandoned: bool,
    /// The process was sent SIGKILL. Under runc it would then exit without waiting for a reader.
    pub is_killed: bool,
}

/// The part of a route that the process's [`Streams`](super::Streams) share.
#[derive(Clone)]
pub(super) struct RouteState {
    pub id: RouteId,
    pub outputs: Vec<(Stream, watch::Sender<OutputBuffer>)>,
    /// The number of input bytes that the guest has passed on to the process.
    pub input_delivered: watch::Sender<u64>,
    /// Whether the guest has said that it takes no more input.
    pub is_input_closed: watch::Sender<bool>,
    pub exit_status: Arc<OnceLock<u32>>,
}

pub(super) struct Route {
    state: RouteState,
    input: Position,
}

impl Route {
    /// Makes a route with a buffer for each of `outputs`.
    pub fn new(outputs: impl Iterator<Item = Stream>) -> (Self, RouteState) {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let state = RouteState {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            outputs: outputs.map(|stream| (stream, watch::Sender::default())).collect(),
            input_delivered: watch::Sender::new(0),
            is_input_closed: watch::Sender::new(false),
            exit_status: Arc::default(),
        };
        (Self { state: state.clone(), input: Position::default() }, state)
    }

    pub fn id(&self) -> RouteId {
        self.state.id
    }

    pub fn has_exited(&self) -> bool {
        self.state.exit_status.get().is_some()
    }

    /// Buffers output from the guest. The error says how the guest broke the protocol.
    pub fn receive_output(&self, data: Data) -> Result<(), String> {
        let output = self.state.outputs.iter().find(|(stream, _)| i32::from(*stream) == data.stream);
        let (_, buffer) = output.ok_or("the guest wrote to a stream that is not connected")?;
        let mut result = Ok(());
        buffer.send_modify(|buffer| result = buffer.append(data));
        result
    }

    pub fn receive_credit(&self, credit: Credit) {
        self.state.input_delivered.send_replace(credit.delivered);
        if credit.is_closed {
            self.state.is_input_closed.send_replace(true);
        }
    }

    /// Records the process's exit, unless one is recorded. The future completes when clients may be told.
    pub fn receive_exit(&self, status: u32) -> Option<impl Future<Output = ()> + use<>> {
        self.state.exit_status.set(status).ok()?;
        let was_signalled = status > 128;
        let outputs: Vec<_> = self.state.outputs.iter().map(|(_, buffer)| buffer.subscribe()).collect();
        let is_caught_up = |buffer: &OutputBuffer| {
            buffer.is_killed || buffer.received - buffer.delivered <= MAX_UNREAD_AT_EXIT
        };
        Some(async move {
            for mut buffer in outputs.into_iter().filter(|_| !was_signalled) {
                let _ = buffer.wait_for(is_caught_up).await;
            }
        })
    }

    /// Records that `data` is being sent to the process's stdin.
    pub fn count_input(&mut self, data: &Data) {
        self.input.offset = data.offset + data.bytes.len() as u64;
        self.input.ended = data.bytes.is_empty();
    }

    /// Returns where another guest must continue each open stream. Input that was sent counts as delivered, since
    /// the guest that received it will give no more credit.
    pub fn detach(&self) -> Vec<Position> {
        self.state.input_delivered.send_replace(self.input.offset);
        let position = |(stream, buffer): &(Stream, watch::Sender<OutputBuffer>)| {
            let OutputBuffer { received: offset, delivered, is_ended, .. } = *buffer.borrow();
            (!is_ended).then_some(Position { stream: (*stream).into(), offset, delivered, ended: false })
        };
        self.state.outputs.iter().filter_map(position).chain([self.input]).collect()
    }
}

impl OutputBuffer {
    fn append(&mut self, data: Data) -> Result<(), String> {
        if self.is_ended {
            return Ok(());
        }
        if data.offset != self.received {
            return Err(format!("the guest's output jumped from byte {} to {}", self.received, data.offset));
        }
        let end = self.received + data.bytes.len() as u64;
        if end > self.delivered + WINDOW + EXIT_RESERVE {
            return Err("the guest sent more output than it had credit for".into());
        }
        self.received = end;
        self.is_ended = data.bytes.is_empty();
        self.undelivered.extend(data.bytes);
        Ok(())
    }
}
