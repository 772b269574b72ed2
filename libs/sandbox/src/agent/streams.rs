//! The host's end of a process's standard streams. A task for each stream copies between the link and the client.

use std::io;
use std::time::Duration;

use smolder_proto::{Credit, Data, FlowControl, SOCKET_CONNECTIONS, Stream, WINDOW, allowance};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::sync::watch;
use tokio::task::JoinSet;

use super::command::{Link, LinkCommand};
use super::route::{OutputBuffer, Route, RouteId, RouteState};
use crate::activity::WakeReason;

/// How long the output of a deleted process waits for a client that has stopped reading.
const ABANDONED_OUTPUT_TIMEOUT: Duration = Duration::from_secs(60);

/// Where one output stream is written.
pub type Sink = Box<dyn AsyncWrite + Send + Unpin>;

/// The streams of one process. The link expects the process's output and exit until this is dropped.
pub struct Streams {
    endpoint: Endpoint,
    route: RouteState,
    input_task: JoinSet<()>,
}

/// What a copying task needs in order to send for its process.
#[derive(Clone)]
struct Endpoint {
    process: u32,
    route: RouteId,
    link: Link,
}

impl Streams {
    pub(super) fn open(process: u32, sinks: Vec<(Stream, Sink)>, link: Link) -> Self {
        let (route, state) = Route::new(sinks.iter().map(|(stream, _)| *stream));
        let _ = link.commands.send(LinkCommand::Open(process, route));
        let endpoint = Endpoint { process, route: state.id, link };
        for ((stream, sink), (_, buffer)) in sinks.into_iter().zip(&state.outputs) {
            tokio::spawn(endpoint.clone().copy_output(stream, buffer.clone(), sink));
        }
        Self { endpoint, route: state, input_task: JoinSet::new() }
    }

    /// Copies between `socket` and the connection that the guest has announced, until both directions have ended.
    /// `output_guard` is dropped as soon as all of the guest's output has been delivered.
    pub(super) async fn relay(
        process: u32,
        socket: UnixStream,
        link: Link,
        output_guard: watch::Receiver<()>,
    ) {
        let (source, sink) = socket.into_split();
        let mut streams = Self::open(process, vec![(Stream::Stdout, Box::new(sink))], link);
        streams.feed(source);
        streams.endpoint.send_credit(Stream::Stdout, 0, false);
        streams.endpoint.report_activity();
        let mut output = streams.route.outputs[0].1.subscribe();
        let _ = output.wait_for(|buffer| buffer.is_ended && buffer.delivered == buffer.received).await;
        drop(output_guard);
        streams.input_closed().await;
    }

    /// Waits until the guest has passed on all of the input, or can pass on no more.
    pub fn input_closed(&self) -> impl Future<Output = ()> + use<> {
        let mut is_closed = self.route.is_input_closed.subscribe();
        async move { drop(is_closed.wait_for(|&is_closed| is_closed).await) }
    }

    /// Copies `source` to the process's stdin, and closes stdin when `source` ends.
    pub fn feed(&mut self, source: impl AsyncRead + Send + Unpin + 'static) {
        self.input_task
            .spawn(self.endpoint.clone().copy_input(source, self.route.input_delivered.subscribe()));
    }

    /// Adds a message of the shim's own to an output, if the process has that output.
    pub fn write_message(&self, stream: Stream, message: &str) {
        for (_, buffer) in self.route.outputs.iter().filter(|(other, _)| *other == stream) {
            buffer.send_modify(|buffer| buffer.messages.extend(message.as_bytes()));
        }
    }

    /// Returns the positions at which the outputs begin.
    pub fn first_positions(&self) -> Vec<smolder_proto::Position> {
        let start_of = |(stream, _): &(Stream, _)| smolder_proto::Position {
            stream: (*stream).into(),
            ..Default::default()
        };
        self.route.outputs.iter().map(start_of).collect()
    }

    pub fn stop_feeding(&mut self) {
        self.input_task.abort_all();
    }

    /// Returns the exit status that the guest has reported, even while the exit event is still held back.
    pub fn exit_status(&self) -> Option<u32> {
        self.route.exit_status.get().copied()
    }

    /// Returns the number of bytes that the process has written.
    pub fn output_bytes(&self) -> u64 {
        self.route.outputs.iter().map(|(_, buffer)| buffer.borrow().received).sum()
    }

    /// Records that the process was sent SIGKILL, so that its exit does not wait for a client that is not reading.
    pub fn mark_killed(&self) {
        self.modify_outputs(|buffer| buffer.is_killed = true);
    }

    /// Waits until the clients have been given all the output that has arrived so far.
    pub fn drained(&self) -> impl Future<Output = ()> + use<> {
        let outputs: Vec<_> = self.route.outputs.iter().map(|(_, buffer)| buffer.subscribe()).collect();
        async move {
            for mut buffer in outputs {
                let arrived = buffer.borrow().received;
                let _ = buffer.wait_for(|buffer| buffer.delivered >= arrived).await;
            }
        }
    }

    /// Accepts no more output, and closes each output once what has arrived is delivered.
    pub fn end(&self) {
        self.modify_outputs(|buffer| buffer.is_ended = true);
    }

    /// Returns a function that does what [`Self::end`] does, for a job that cannot borrow the streams.
    pub fn end_later(&self) -> impl FnOnce() + use<> {
        let outputs = self.route.outputs.clone();
        move || outputs.iter().for_each(|(_, buffer)| buffer.send_modify(|buffer| buffer.is_ended = true))
    }

    fn modify_outputs(&self, change: fn(&mut OutputBuffer)) {
        self.route.outputs.iter().for_each(|(_, buffer)| buffer.send_modify(change));
    }
}

impl Drop for Streams {
    fn drop(&mut self) {
        self.end();
        self.modify_outputs(|buffer| buffer.is_abandoned = true);
        let Endpoint { process, route, link } = &self.endpoint;
        let _ = link.commands.send(LinkCommand::Close(*process, *route));
    }
}

impl Endpoint {
    /// Records that the guest has work to do for this process. The FUSE streams are left out, since FUSE has
    /// messages that nobody waits for.
    fn report_activity(&self) {
        if self.process < smolder_proto::ROOTFS_PROXY {
            WakeReason::Input.report(&self.link.activity);
        }
    }

    fn send_credit(&self, stream: Stream, delivered: u64, is_closed: bool) {
        let credit = Credit { process: self.process, stream: stream.into(), delivered, is_closed };
        let _ = self.link.credits.send((self.route, credit));
    }

    /// Deals with output that cannot be written, and that is therefore dropped. A process goes on, as it would with its
    /// log on a full disk. A connection is closed.
    fn report_write_error(&self, stream: Stream, delivered: u64, error: &io::Error) {
        if SOCKET_CONNECTIONS.contains(&self.process) {
            self.send_credit(stream, delivered, true);
        } else {
            tracing::warn!("cannot write output: {error}");
        }
    }

    async fn copy_output(self, stream: Stream, buffer: watch::Sender<OutputBuffer>, mut sink: Sink) {
        let mut changes = buffer.subscribe();
        let mut flow_control = FlowControl::default();
        let mut delivered = 0;
        let mut credit_limit = WINDOW;
        loop {
            let has_work =
                |buffer: &OutputBuffer| !buffer.undelivered.is_empty() || !buffer.messages.is_empty();
            let _ = changes.wait_for(|buffer| has_work(buffer) || buffer.is_ended).await;
            if !has_work(&buffer.borrow()) {
                return;
            }
            let mut bytes = Vec::new();
            let mut messages = Vec::new();
            buffer.send_modify(|buffer| {
                bytes = std::mem::take(&mut buffer.undelivered);
                messages = std::mem::take(&mut buffer.messages);
            });
            write_messages(&mut sink, &messages, &mut changes).await;
            let mut rest = &bytes[..];
            while !rest.is_empty() {
                let Some(written) = write_some(&mut sink, rest, &mut changes).await else { return };
                let written = written.unwrap_or_else(|error| {
                    self.report_write_error(stream, delivered, &error);
                    rest.len()
                });
                rest = &rest[written..];
                delivered += written as u64;
                buffer.send_modify(|buffer| buffer.delivered = delivered);
                if flow_control.due(delivered) {
                    self.send_credit(stream, delivered, false);
                    // A process that had used up its credit is waiting for more, so the guest has work to do.
                    if buffer.borrow().received >= credit_limit {
                        self.report_activity();
                    }
                    credit_limit = delivered + WINDOW;
                }
            }
        }
    }

    async fn copy_input(self, mut source: impl AsyncRead + Unpin, mut delivered: watch::Receiver<u64>) {
        let mut offset = 0;
        loop {
            let capacity = |delivered: &u64| allowance(offset, delivered.saturating_add(WINDOW));
            let credited = delivered.wait_for(|delivered| capacity(delivered) > 0).await;
            let Ok(capacity) = credited.map(|delivered| capacity(&delivered)) else { return };
            let mut bytes = Vec::with_capacity(capacity);
            let length = (&mut source).take(capacity as u64).read_buf(&mut bytes).await.unwrap_or(0);
            self.report_activity();
            let data = Data { process: self.process, stream: Stream::Stdin.into(), offset, bytes };
            if self.link.inputs.send((self.route, data)).await.is_err() || length == 0 {
                return;
            }
            offset += length as u64;
        }
    }
}

/// Writes as much of `messages` as the client takes.
async fn write_messages(sink: &mut Sink, mut messages: &[u8], buffer: &mut watch::Receiver<OutputBuffer>) {
    while !messages.is_empty()
        && let Some(Ok(written)) = write_some(sink, messages, buffer).await
    {
        messages = &messages[written..];
    }
}

/// Writes a part of `bytes`, and returns its length. Returns `None` if the stream was abandoned and its client has
/// not read for too long.
async fn write_some(
    sink: &mut Sink,
    bytes: &[u8],
    buffer: &mut watch::Receiver<OutputBuffer>,
) -> Option<io::Result<usize>> {
    let write = async {
        let written = sink.write(bytes).await?;
        sink.flush().await.map(|()| written)
    };
    let give_up = async {
        let _ = buffer.wait_for(|buffer| buffer.is_abandoned).await;
        tokio::time::sleep(ABANDONED_OUTPUT_TIMEOUT).await;
    };
    tokio::select! {
        written = write => Some(written),
        () = give_up => None,
    }
}
