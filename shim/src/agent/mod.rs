//! The one link to the agent. It outlives its connections, each of which a snapshot cuts.
//!
//! A task owns the connection. From a Freeze until the next Wake it sends no stream traffic, so
//! when the agent has answered the Freeze, nothing is in flight either way. Nothing that the guest
//! sends is trusted: a message that breaks the protocol or a bound breaks the link.

mod pump;
mod streams;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use smolder_proto::{Frames, FsRequest, Position, Request, Response, Stream, fs_request, request, to_host};
use tokio::io::AsyncReadExt;
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{mpsc, oneshot, watch};

use self::pump::LinkCommand;
pub use self::streams::{Sink, Streams};
use crate::activity::Activity;
use crate::error::{Context, Error, Result, with_timeout};

/// Its calls are about one of the guest's containers.
#[derive(Clone)]
pub struct AgentClient {
    container: u32,
    last_process: Arc<AtomicU32>,
    orders: mpsc::UnboundedSender<LinkCommand>,
    traffic: streams::Traffic,
    timeout: Duration,
}

/// Where the streams of each process are.
pub type Positions = BTreeMap<u32, Vec<Position>>;

#[derive(Debug, PartialEq)]
pub enum AgentEvent {
    /// At most once for a process.
    Exited {
        process: u32,
        status: u32,
    },
    /// In these containers, a bit for each.
    OutOfMemory(u32),
    Broken(String),
}

/// What the guest has to tell. A flood of OOM events comes out as one.
pub struct AgentEvents {
    events: mpsc::UnboundedReceiver<AgentEvent>,
    out_of_memory: watch::Sender<u32>,
}

/// A connection whose agent has said hello.
pub struct Connection {
    socket: UnixStream,
    frames: Frames,
}

impl Connection {
    pub async fn accept(listener: &UnixListener) -> Result<Self> {
        loop {
            let (mut socket, _) = listener.accept().await.context("accept the agent's connection")?;
            let mut frames = Frames::default();
            // One that ends unused is an attempt that the agent gave up on.
            while let Ok(1..) = socket.read_buf(frames.space()).await {
                match frames.take_from_guest().map(|message| message.map(|message| message.kind)) {
                    Ok(None) => {}
                    Ok(Some(Some(to_host::Kind::Hello(hello))))
                        if (1..=smolder_proto::VERSION).contains(&hello.version) =>
                    {
                        return Ok(Self { socket, frames });
                    }
                    _ => {
                        return Err(Error::Guest(
                            "the guest's agent speaks an unknown protocol; run `smolder install`".into(),
                        ));
                    }
                }
            }
        }
    }
}

impl AgentEvents {
    pub async fn next(&mut self) -> AgentEvent {
        let mut alarm = self.out_of_memory.subscribe();
        tokio::select! {
            // An OOM kill comes before the exit that it caused.
            biased;
            true = async { alarm.wait_for(|&containers| containers != 0).await.is_ok() } => AgentEvent::OutOfMemory(self.out_of_memory.send_replace(0)),
            event = self.events.recv() => event.expect("the pump lives as long as the link"),
        }
    }
}

impl AgentClient {
    /// `timeout` bounds every call.
    pub fn new(timeout: Duration) -> (Self, AgentEvents) {
        let (orders, traffic, inbox) = pump::start();
        (Self { container: 0, last_process: Arc::default(), orders, traffic, timeout }, inbox)
    }

    pub fn for_container(&self, container: u32) -> Self {
        Self { container, ..self.clone() }
    }

    /// For calls whose work grows with the files that they are about.
    pub fn with_timeout(&self, timeout: Duration) -> Self {
        Self { timeout, ..self.clone() }
    }

    /// Keeps back what is for this process, until it is called with none.
    pub fn hold(&self, process: Option<u32>) {
        self.order(LinkCommand::Hold(process));
    }

    pub async fn errand(&self, errand: fs_request::Kind) -> Result<Response> {
        self.call(request::Kind::FsRequest(FsRequest { kind: Some(errand), namespace: 0 })).await
    }

    pub fn container(&self) -> u32 {
        self.container
    }

    /// One that no process of the guest has had.
    pub fn new_process_id(&self) -> Result<u32> {
        let id = Some(self.last_process_id() + 1).filter(|&id| id < smolder_proto::ROOTFS_PROXY);
        id.inspect(|&id| self.continue_after(id)).ok_or(Error::Limit("the sandbox has had too many execs"))
    }

    pub fn last_process_id(&self) -> u32 {
        self.last_process.load(Ordering::Relaxed)
    }

    pub fn continue_after(&self, process: u32) {
        self.last_process.store(process, Ordering::Relaxed);
    }

    pub fn address(&self, request: request::Kind) -> Request {
        Request { id: 0, container: self.container, kind: Some(request) }
    }

    pub fn timeout(&self) -> Duration {
        self.timeout
    }

    /// Told when a process's streams need the guest to be awake.
    pub fn activity(&self) -> &Activity {
        &self.traffic.stirs
    }

    fn order(&self, order: LinkCommand) {
        self.orders.send(order).expect("the pump lives as long as the link");
    }

    /// Takes the place of the last connection. The link stays silent until a Wake.
    pub fn attach(&self, connection: Connection) {
        self.order(LinkCommand::Attach(connection));
    }

    /// Gives the guest up, with whatever is on its way, for another to go on from where the streams are.
    pub async fn cut(&self) -> Positions {
        let (sender, positions) = oneshot::channel();
        self.order(LinkCommand::Cut(sender));
        positions.await.expect("the pump lives as long as the link")
    }

    /// Sends a request whose outcome does not matter.
    pub fn send(&self, request: request::Kind) {
        self.order(LinkCommand::Call(self.address(request), oneshot::channel().0));
    }

    pub async fn call(&self, request: request::Kind) -> Result<Response> {
        let (sender, reply) = oneshot::channel();
        self.order(LinkCommand::Call(self.address(request), sender));
        let lost = |_| Err(Error::Guest("the connection to the guest was lost".into()));
        with_timeout(self.timeout, "the guest's answer", async { reply.await.unwrap_or_else(lost) }).await
    }

    /// Expects output and an exit from `process`, until the result is dropped.
    pub fn open(&self, process: u32, sinks: Vec<(Stream, Sink)>) -> Streams {
        let (streams, route) = Streams::new(process, sinks, self.traffic.clone(), self.orders.clone());
        self.order(LinkCommand::Open(process, route));
        streams
    }
}
