//! Task events, delivered in order and held for as long as containerd is away. The publisher of
//! `containerd_shim` would put a failed event behind later ones, and in the end drop it.

use std::time::{Duration, SystemTime};

use containerd_shim::protos::api::{CreateTaskRequest, ForwardRequest};
use containerd_shim::protos::events::task::*;
use containerd_shim::protos::protobuf::{MessageField, MessageFull};
use containerd_shim::protos::shim::event::Envelope;
use containerd_shim::protos::shim_async::{Client, EventsClient};
use containerd_shim::protos::{topics, ttrpc};
use tokio::sync::{mpsc, watch};

use super::service::any;
use crate::sandbox::{Exit, FIRST};

/// A guest can cause OOM events at will, so they alone are dropped beyond this backlog.
const MAX_BACKLOG: usize = 256;

#[derive(Clone)]
pub struct Events {
    namespace: String,
    container: String,
    queue: mpsc::UnboundedSender<ForwardRequest>,
    backlog: watch::Sender<usize>,
}

impl Events {
    pub fn start(address: &str, namespace: &str, container: &str) -> Self {
        let (queue, pending) = mpsc::unbounded_channel();
        let backlog = watch::Sender::new(0);
        let address = format!("unix://{}", address.trim_start_matches("unix://"));
        tokio::spawn(forward(address, pending, backlog.clone()));
        Self { namespace: namespace.into(), container: container.into(), queue, backlog }
    }

    /// For another container, in the same order.
    pub fn about(&self, container: &str) -> Self {
        Self { container: container.into(), ..self.clone() }
    }

    fn publish(&self, topic: &str, event: &impl MessageFull) {
        let envelope = Envelope {
            timestamp: MessageField::some(SystemTime::now().into()),
            namespace: self.namespace.clone(),
            topic: topic.into(),
            event: MessageField::some(any(event)),
            ..Envelope::new()
        };
        self.backlog.send_modify(|backlog| *backlog += 1);
        let _ = self
            .queue
            .send(ForwardRequest { envelope: MessageField::some(envelope), ..ForwardRequest::new() });
    }

    /// Within the three seconds that containerd allows for Shutdown.
    pub async fn flush(&self) {
        let mut backlog = self.backlog.subscribe();
        let _ = tokio::time::timeout(Duration::from_secs(2), backlog.wait_for(|&backlog| backlog == 0)).await;
    }

    pub fn created(&self, request: CreateTaskRequest, pid: u32) {
        let CreateTaskRequest { id: container_id, bundle, rootfs, stdin, stdout, stderr, terminal, .. } =
            request;
        let io = MessageField::some(TaskIO { stdin, stdout, stderr, terminal, ..TaskIO::new() });
        let event = TaskCreate { container_id, bundle, rootfs, io, pid, ..TaskCreate::new() };
        self.publish(topics::TASK_CREATE_EVENT_TOPIC, &event);
    }

    pub fn exec_added(&self, name: &str) {
        let event = TaskExecAdded {
            container_id: self.container.clone(),
            exec_id: name.into(),
            ..Default::default()
        };
        self.publish(topics::TASK_EXEC_ADDED_EVENT_TOPIC, &event);
    }

    pub fn started(&self, name: &str, pid: u32) {
        let container_id = self.container.clone();
        if name == FIRST {
            self.publish(
                topics::TASK_START_EVENT_TOPIC,
                &TaskStart { container_id, pid, ..TaskStart::new() },
            );
        } else {
            let event = TaskExecStarted { container_id, exec_id: name.into(), pid, ..Default::default() };
            self.publish(topics::TASK_EXEC_STARTED_EVENT_TOPIC, &event);
        }
    }

    pub fn exited(&self, name: &str, pid: u32, exit: Exit) {
        let event = TaskExit {
            container_id: self.container.clone(),
            id: if name == FIRST { &self.container } else { name }.into(),
            pid,
            exit_status: exit.status,
            exited_at: MessageField::some(exit.at.into()),
            ..TaskExit::new()
        };
        self.publish(topics::TASK_EXIT_EVENT_TOPIC, &event);
    }

    pub fn deleted(&self, pid: u32, exit: Exit) {
        let (container_id, exited_at) = (self.container.clone(), MessageField::some(exit.at.into()));
        let event =
            TaskDelete { container_id, pid, exit_status: exit.status, exited_at, ..TaskDelete::new() };
        self.publish(topics::TASK_DELETE_EVENT_TOPIC, &event);
    }

    pub fn paused(&self) {
        let event = TaskPaused { container_id: self.container.clone(), ..TaskPaused::new() };
        self.publish(topics::TASK_PAUSED_EVENT_TOPIC, &event);
    }

    pub fn resumed(&self) {
        let event = TaskResumed { container_id: self.container.clone(), ..TaskResumed::new() };
        self.publish(topics::TASK_RESUMED_EVENT_TOPIC, &event);
    }

    pub fn out_of_memory(&self) {
        if *self.backlog.borrow() < MAX_BACKLOG {
            self.publish(
                topics::TASK_OOM_EVENT_TOPIC,
                &TaskOOM { container_id: self.container.clone(), ..TaskOOM::new() },
            );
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
        let mut pause = Duration::from_millis(10);
        while let Err(error) = send(&mut client, &address, &request).await {
            if let ttrpc::Error::RpcStatus(status) = &error
                && status.code() == ttrpc::Code::INVALID_ARGUMENT
            {
                tracing::error!("containerd refused an event: {error}");
                break;
            }
            // Nothing tells a shim that containerd is back.
            client = None;
            tokio::time::sleep(pause).await;
            pause = (pause * 2).min(Duration::from_secs(1));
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
    client.forward(ttrpc::context::with_duration(Duration::from_secs(30)), request).await.map(drop)
}
