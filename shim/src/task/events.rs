//! Sends task events to containerd in order, and holds them for as long as containerd is away. The publisher in
//! `containerd_shim` would put a failed event behind later ones, and would drop it in the end.

use std::time::{Duration, SystemTime};

use containerd_shim::protos::api::ForwardRequest;
use containerd_shim::protos::events::task::{
    TaskCreate, TaskDelete, TaskExecAdded, TaskExecStarted, TaskExit, TaskIO, TaskOOM, TaskPaused,
    TaskResumed, TaskStart,
};
use containerd_shim::protos::protobuf::MessageField;
use containerd_shim::protos::protobuf::well_known_types::any::Any;
use containerd_shim::protos::shim::event::Envelope;
use containerd_shim::protos::shim_async::{Client, EventsClient};
use containerd_shim::protos::{topics, ttrpc};
use smolder_sandbox::{ProcessId, Stdio, TaskEvent};
use tokio::sync::{mpsc, watch};

use super::convert::{any, mount_message};

/// A guest can cause OOM events at will, so they are dropped while this many events wait. No other event is dropped.
const MAX_BACKLOG_FOR_OOM: usize = 256;
/// containerd allows three seconds for Shutdown.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);
const SEND_TIMEOUT: Duration = Duration::from_secs(30);
const MIN_RETRY_DELAY: Duration = Duration::from_millis(10);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct EventPublisher {
    namespace: String,
    queue: mpsc::UnboundedSender<ForwardRequest>,
    /// The number of events that containerd has not taken yet.
    backlog: watch::Sender<usize>,
}

impl EventPublisher {
    /// Starts the task that sends events to containerd's ttrpc socket at `address`.
    pub fn start(address: &str, namespace: &str) -> Self {
        let (queue, pending) = mpsc::unbounded_channel();
        let backlog = watch::Sender::new(0);
        let address = format!("unix://{}", address.trim_start_matches("unix://"));
        tokio::spawn(forward(address, pending, backlog.clone()));
        Self { namespace: namespace.into(), queue, backlog }
    }

    pub fn publish(&self, container: &str, event: TaskEvent) {
        if matches!(event, TaskEvent::OutOfMemory) && *self.backlog.borrow() >= MAX_BACKLOG_FOR_OOM {
            return;
        }
        let (topic, message) = encode(container.into(), event);
        let envelope = Envelope {
            timestamp: MessageField::some(SystemTime::now().into()),
            namespace: self.namespace.clone(),
            topic: topic.into(),
            event: MessageField::some(message),
            ..Envelope::new()
        };
        self.backlog.send_modify(|backlog| *backlog += 1);
        let _ = self
            .queue
            .send(ForwardRequest { envelope: MessageField::some(envelope), ..ForwardRequest::new() });
    }

    /// Waits briefly for containerd to take the events that have been published.
    pub async fn flush(&self) {
        let mut backlog = self.backlog.subscribe();
        let _ = tokio::time::timeout(FLUSH_TIMEOUT, backlog.wait_for(|&backlog| backlog == 0)).await;
    }
}

/// Returns the event's topic and its message.
fn encode(container_id: String, event: TaskEvent) -> (&'static str, Any) {
    match event {
        TaskEvent::Created { request, pid } => {
            let Stdio { stdin, stdout, stderr, terminal } = request.stdio;
            let io = MessageField::some(TaskIO { stdin, stdout, stderr, terminal, ..TaskIO::new() });
            let rootfs = request.rootfs.into_iter().map(mount_message).collect();
            let event =
                TaskCreate { container_id, bundle: request.bundle, rootfs, io, pid, ..TaskCreate::new() };
            (topics::TASK_CREATE_EVENT_TOPIC, any(&event))
        }
        TaskEvent::ExecAdded(exec_id) => (
            topics::TASK_EXEC_ADDED_EVENT_TOPIC,
            any(&TaskExecAdded { container_id, exec_id, ..Default::default() }),
        ),
        TaskEvent::Started { process: ProcessId::Init, pid } => {
            (topics::TASK_START_EVENT_TOPIC, any(&TaskStart { container_id, pid, ..TaskStart::new() }))
        }
        TaskEvent::Started { process: ProcessId::Exec(exec_id), pid } => {
            let event = TaskExecStarted { container_id, exec_id, pid, ..Default::default() };
            (topics::TASK_EXEC_STARTED_EVENT_TOPIC, any(&event))
        }
        TaskEvent::Exited { process, pid, exit } => {
            let id = match process {
                ProcessId::Init => container_id.clone(),
                ProcessId::Exec(exec_id) => exec_id,
            };
            let exited_at = MessageField::some(exit.at.into());
            let event =
                TaskExit { container_id, id, pid, exit_status: exit.status, exited_at, ..TaskExit::new() };
            (topics::TASK_EXIT_EVENT_TOPIC, any(&event))
        }
        TaskEvent::Deleted { pid, exit } => {
            let exited_at = MessageField::some(exit.at.into());
            let event =
                TaskDelete { container_id, pid, exit_status: exit.status, exited_at, ..TaskDelete::new() };
            (topics::TASK_DELETE_EVENT_TOPIC, any(&event))
        }
        TaskEvent::Paused => {
            (topics::TASK_PAUSED_EVENT_TOPIC, any(&TaskPaused { container_id, ..TaskPaused::new() }))
        }
        TaskEvent::Resumed => {
            (topics::TASK_RESUMED_EVENT_TOPIC, any(&TaskResumed { container_id, ..TaskResumed::new() }))
        }
        TaskEvent::OutOfMemory => {
            (topics::TASK_OOM_EVENT_TOPIC, any(&TaskOOM { container_id, ..TaskOOM::new() }))
        }
    }
}

async fn forward(
    address: String,
    mut pending: mpsc::UnboundedReceiver<ForwardRequest>,
    backlog: watch::Sender<usize>,
) {
    let mut client = None;
    while let Some(request) = pending.recv().await {
        let mut delay = MIN_RETRY_DELAY;
        while let Err(error) = send(&mut client, &address, &request).await {
            if let ttrpc::Error::RpcStatus(status) = &error
                && status.code() == ttrpc::Code::INVALID_ARGUMENT
            {
                tracing::error!("containerd refused an event: {error}");
                break;
            }
            // Nothing tells a shim that containerd is back, so the shim has to try again.
            client = None;
            tokio::time::sleep(delay).await;
            delay = (delay * 2).min(MAX_RETRY_DELAY);
        }
        backlog.send_modify(|backlog| *backlog -= 1);
    }
}

async fn send(
    client: &mut Option<EventsClient>,
    address: &str,
    request: &ForwardRequest,
) -> ttrpc::Result<()> {
    let client = match client {
        Some(client) => client,
        None => client.insert(EventsClient::new(Client::connect(address).await?)),
    };
    client.forward(ttrpc::context::with_duration(SEND_TIMEOUT), request).await.map(drop)
}
