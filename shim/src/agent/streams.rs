//! The host's end of a process's standard streams: a task for each, between the link and the client.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use smolder_proto::{Credit, Data, EXIT_RESERVE, FlowControl, Position, Stream, WINDOW, allowance};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;

use super::pump::LinkCommand;
use crate::activity::{Activity, WakeReason};

/// How long a deleted process's output waits for a client that has stopped reading.
const LAST_CHANCE: Duration = Duration::from_secs(60);

/// Under runc, a process cannot get to its exit with more unread output than a pipe and the shim's
/// buffer hold. Clients count on that: they stop reading when they hear of the exit.
const MAX_UNREAD_AT_EXIT: u64 = 68 << 10;

pub type Sink = Box<dyn AsyncWrite + Send + Unpin>;

/// Tells a route from an earlier one for the same process ID.
pub type Serial = u64;

/// The ways into the link. Credits never wait, so output reaches its client even during a pause.
#[derive(Clone)]
pub struct Traffic {
    pub inputs: mpsc::Sender<(Serial, Data)>,
    pub credits: mpsc::UnboundedSender<(Serial, Credit)>,
    pub stirs: Activity,
}

impl Traffic {
    /// FUSE has messages that nobody waits for, so its streams are no sign of life.
    fn stir(&self, process: u32) {
        if process < smolder_proto::ROOTFS_PROXY {
            WakeReason::Input.report(&self.stirs);
        }
    }
}

#[derive(Default)]
struct Buffer {
    waiting: Vec<u8>,
    received: u64,
    delivered: u64,
    ended: bool,
    abandoned: bool,
    /// Its process was killed, and so would not have waited for a reader.
    killed: bool,
}

/// The link's hold on a process's streams.
pub struct Route {
    pub serial: Serial,
    input: Position,
    outputs: Vec<(Stream, watch::Sender<Buffer>)>,
    input_delivered: watch::Sender<u64>,
    status: Arc<OnceLock<u32>>,
}

/// The sandbox's hold on them.
pub struct Streams {
    process: u32,
    serial: Serial,
    outputs: Vec<watch::Sender<Buffer>>,
    input_delivered: watch::Receiver<u64>,
    input: JoinSet<()>,
    status: Arc<OnceLock<u32>>,
    traffic: Traffic,
    orders: mpsc::UnboundedSender<LinkCommand>,
}

impl Route {
    pub fn output(&self, data: Data) -> Result<(), String> {
        let buffer = self.outputs.iter().find(|(stream, _)| i32::from(*stream) == data.stream);
        let (_, buffer) = buffer.ok_or("the guest wrote to a stream that is not connected")?;
        let mut outcome = Ok(());
        buffer.send_modify(|buffer| {
            let end = buffer.received + data.bytes.len() as u64;
            if buffer.ended {
                // The sandbox has closed it.
            } else if data.offset != buffer.received {
                outcome = Err(format!(
                    "the guest's output jumped from byte {} to {}",
                    buffer.received, data.offset
                ));
            } else if end > buffer.delivered + WINDOW + EXIT_RESERVE {
                outcome = Err("the guest sent more output than it had credit for".into());
            } else {
                (buffer.received, buffer.ended) = (end, data.bytes.is_empty());
                buffer.waiting.extend(data.bytes);
            }
        });
        outcome
    }

    pub fn credit(&self, credit: Credit) {
        self.input_delivered.send_replace(credit.delivered);
    }

    pub fn count_input(&mut self, data: &Data) {
        (self.input.offset, self.input.ended) =
            (data.offset + data.bytes.len() as u64, data.bytes.is_empty());
    }

    /// No credit will come for the input that has been sent.
    pub fn cut(&self) -> Vec<Position> {
        self.input_delivered.send_replace(self.input.offset);
        let position = |(stream, buffer): &(Stream, watch::Sender<Buffer>)| {
            let Buffer { received: offset, delivered, ended, .. } = *buffer.borrow();
            (!ended).then_some(Position { stream: (*stream).into(), offset, delivered, ended })
        };
        self.outputs.iter().filter_map(position).chain([self.input]).collect()
    }

    /// Takes the process's exit, once. The future ends when that may be passed on.
    pub fn exit(&self, status: u32) -> Option<impl Future<Output = ()> + use<>> {
        self.status.set(status).ok()?;
        let outputs: Vec<_> = self.outputs.iter().map(|(_, buffer)| buffer.subscribe()).collect();
        let caught_up =
            |buffer: &Buffer| buffer.killed || buffer.received - buffer.delivered <= MAX_UNREAD_AT_EXIT;
        Some(async move {
            for mut buffer in outputs.into_iter().filter(|_| status <= 128) {
                let _ = buffer.wait_for(caught_up).await;
            }
        })
    }
}

impl Streams {
    pub(super) fn new(
        process: u32,
        sinks: Vec<(Stream, Sink)>,
        traffic: Traffic,
        orders: mpsc::UnboundedSender<LinkCommand>,
    ) -> (Self, Route) {
        static ROUTES: AtomicU64 = AtomicU64::new(0);
        let serial = ROUTES.fetch_add(1, Ordering::Relaxed);
        let start = |(stream, sink): (Stream, Sink)| {
            let buffer = watch::Sender::default();
            let credit = Credit { process, stream: stream.into(), delivered: 0 };
            tokio::spawn(deliver(buffer.clone(), sink, (serial, credit), traffic.clone()));
            (stream, buffer)
        };
        let routed: Vec<_> = sinks.into_iter().map(start).collect();
        let outputs = routed.iter().map(|(_, buffer)| buffer.clone()).collect();
        let (credited, input_delivered) = watch::channel(0);
        let (input, status) = (JoinSet::new(), Arc::default());
        let streams = Self {
            process,
            serial,
            outputs,
            input_delivered,
            input,
            status: Arc::clone(&status),
            traffic,
            orders,
        };
        (
            streams,
            Route { serial, input: Position::default(), outputs: routed, input_delivered: credited, status },
        )
    }

    /// Sends what `source` gives to the process's stdin, and closes that at its end.
    pub fn feed(&mut self, source: impl AsyncRead + Send + Unpin + 'static) {
        self.input.spawn(forward(
            self.process,
            self.serial,
            source,
            self.input_delivered.clone(),
            self.traffic.clone(),
        ));
    }

    /// The exit status that the guest gave, even if its event is still held back.
    pub fn status(&self) -> Option<u32> {
        self.status.get().copied()
    }

    /// How many bytes the process has written.
    pub fn output_bytes(&self) -> u64 {
        self.outputs.iter().map(|buffer| buffer.borrow().received).sum()
    }

    /// Stops the exit from being held back for a client that is not reading.
    pub fn killed(&self) {
        self.outputs.iter().for_each(|buffer| buffer.send_modify(|buffer| buffer.killed = true));
    }

    pub fn stop_feeding(&mut self) {
        self.input.abort_all();
    }

    /// Returns when the clients have been given all that has arrived.
    pub async fn drained(&self) {
        for buffer in &self.outputs {
            let arrived = buffer.borrow().received;
            let _ = buffer.subscribe().wait_for(|buffer| buffer.delivered >= arrived).await;
        }
    }

    /// Closes each output once what has arrived is delivered.
    pub fn end(&self) {
        self.outputs.iter().for_each(|buffer| buffer.send_modify(|buffer| buffer.ended = true));
    }
}

impl Drop for Streams {
    fn drop(&mut self) {
        self.end();
        self.outputs.iter().for_each(|buffer| buffer.send_modify(|buffer| buffer.abandoned = true));
        let _ = self.orders.send(LinkCommand::Close(self.process, self.serial));
    }
}

async fn deliver(
    buffer: watch::Sender<Buffer>,
    mut sink: Sink,
    (serial, mut credit): (Serial, Credit),
    traffic: Traffic,
) {
    let (mut changes, mut crediting, mut limit) = (buffer.subscribe(), FlowControl::default(), WINDOW);
    loop {
        let _ = changes.wait_for(|buffer| !buffer.waiting.is_empty() || buffer.ended).await;
        let mut bytes = Vec::new();
        buffer.send_modify(|buffer| bytes = std::mem::take(&mut buffer.waiting));
        if bytes.is_empty() {
            return;
        }
        let mut rest = &bytes[..];
        while !rest.is_empty() {
            let write = async {
                let written = sink.write(rest).await?;
                sink.flush().await.map(|()| written)
            };
            let give_up = async {
                let _ = changes.wait_for(|buffer| buffer.abandoned).await;
                tokio::time::sleep(LAST_CHANCE).await;
            };
            let written = tokio::select! {
                // Output that a full disk cannot take is dropped, so that the process goes on.
                written = write => written.inspect_err(|error| tracing::warn!("cannot write output: {error}")).unwrap_or(rest.len()),
                () = give_up => return,
            };
            rest = &rest[written..];
            credit.delivered += written as u64;
            buffer.send_modify(|buffer| buffer.delivered = credit.delivered);
            if crediting.due(credit.delivered) {
                let _ = traffic.credits.send((serial, credit));
                // A writer that had used all its credit is waiting for this.
                if buffer.borrow().received >= std::mem::replace(&mut limit, credit.delivered + WINDOW) {
                    traffic.stir(credit.process);
                }
            }
        }
    }
}

async fn forward(
    process: u32,
    serial: Serial,
    mut source: impl AsyncRead + Unpin,
    mut delivered: watch::Receiver<u64>,
    traffic: Traffic,
) {
    let mut offset = 0;
    loop {
        let room = |delivered: &u64| allowance(offset, delivered.saturating_add(WINDOW));
        let Ok(room) =
            delivered.wait_for(|delivered| room(delivered) > 0).await.map(|delivered| room(&delivered))
        else {
            return;
        };
        let mut bytes = Vec::with_capacity(room);
        let length = (&mut source).take(room as u64).read_buf(&mut bytes).await.unwrap_or(0);
        traffic.stir(process);
        let data = Data { process, stream: Stream::Stdin.into(), offset, bytes };
        if traffic.inputs.send((serial, data)).await.is_err() || length == 0 {
            return;
        }
        offset += length as u64;
    }
}
