//! The control API. Like the Task service, a call either reads the published state or sends the
//! sandbox's owner a verb.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::time::Duration;

use smolder_config::Config;
use smolder_proto::Gate;
use smolder_proto::control::sandbox_server::{Sandbox, SandboxServer};
use smolder_proto::control::*;
use smolder_store::layout::proc_fd_path;
use tokio::net::UnixListener;
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;
use tokio_stream::wrappers::{ReceiverStream, UnixListenerStream};
use tonic::{Code, Request, Response, Status, Streaming};

use crate::error::{Context, Error, Result};
use crate::host::{Cgroup, create_private_dir, ignore_not_found};
use crate::sandbox::{Chore, FIRST, Handle, Phase, Verb, Wish};
use crate::stdio::logger::TaskId;
use crate::vm::Progress;

/// A busy owner or a mute guest leaves the last figures that are known.
const PATIENCE: Duration = Duration::from_secs(3);

/// Dropping it closes the socket and removes it.
pub struct Control {
    socket: PathBuf,
    _server: JoinSet<()>,
}

struct Service {
    sandbox: Handle,
    cgroup: Cgroup,
}

type Reply<T> = Result<Response<T>, Status>;

pub fn socket(config: &Config, name: &TaskId) -> PathBuf {
    config.control_sockets().join(&name.namespace).join(format!("{}.sock", name.id))
}

impl Control {
    pub fn serve(config: &Config, name: &TaskId, sandbox: Handle, cgroup: Cgroup) -> Result<Self> {
        let (socket, folder) = (socket(config, name), config.control_sockets().join(&name.namespace));
        create_private_dir(&folder)?;
        let listen = || {
            ignore_not_found(fs::remove_file(&socket))?;
            let listener =
                UnixListener::bind(proc_fd_path(&File::open(&folder)?, &format!("{}.sock", name.id)))?;
            fs::set_permissions(&socket, Permissions::from_mode(0o600)).map(|()| listener)
        };
        let connections =
            UnixListenerStream::new(listen().context(format_args!("listen on {}", socket.display()))?);
        let mut server = JoinSet::new();
        server.spawn(async move {
            let service = SandboxServer::new(Service { sandbox, cgroup });
            if let Err(error) =
                tonic::transport::Server::builder().serve_with_incoming(service, connections).await
            {
                tracing::error!("the control API has stopped: {error}");
            }
        });
        Ok(Self { socket, _server: server })
    }
}

impl Drop for Control {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.socket);
    }
}

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        Self::new(Code::from_i32(error.code() as i32), error.to_string())
    }
}

impl Service {
    /// For one whose response is empty.
    async fn chore<T: Default>(&self, chore: Chore) -> Reply<T> {
        self.sandbox.ask(Verb::Storage(chore)).await?;
        Ok(Response::new(T::default()))
    }
}

#[tonic::async_trait]
impl Sandbox for Service {
    async fn describe(&self, _: Request<DescribeRequest>) -> Reply<Description> {
        if matches!(self.sandbox.published().phase, Phase::Created | Phase::Running) {
            let _ = tokio::time::timeout(PATIENCE, self.sandbox.ask(Verb::MeasureAll)).await;
        }
        let pid = self.sandbox.process(FIRST)?.borrow().pid;
        let published = self.sandbox.published();
        let state = match published.phase {
            Phase::Created | Phase::Stored => State::Created,
            Phase::Running | Phase::Pausing => State::Running,
            Phase::Standby => State::Standby,
            Phase::Paused => State::Paused,
            Phase::Stopped | Phase::Absent => State::Stopped,
        };
        let snapshot_bytes = published.snapshot.as_ref().and_then(|progress| match *progress.borrow() {
            Progress::Settled { bytes } if state != State::Stopped => Some(bytes),
            _ => None,
        });
        let mut description = Description {
            state: state.into(),
            pid,
            host_memory_bytes: self.cgroup.memory_bytes(),
            snapshot_bytes,
            ..published.description.clone()
        };
        for shown in published.containers.values() {
            let metrics = crate::containerd::metrics::parse(&shown.cgroup_files);
            for (sum, part) in [
                (&mut description.memory_bytes, metrics.memory.usage),
                (&mut description.cpu_micros, metrics.cpu.usage_usec),
                (&mut description.upper_bytes, shown.upper_bytes),
                (&mut description.upper_inodes, shown.upper_inodes),
            ] {
                *sum = sum.saturating_add(part);
            }
        }
        Ok(Response::new(description))
    }

    async fn standby(&self, _: Request<StandbyRequest>) -> Reply<StandbyResponse> {
        self.sandbox.ask(Verb::Standby).await?;
        Ok(Response::new(StandbyResponse {}))
    }

    async fn wake(&self, request: Request<WakeRequest>) -> Reply<WakeResponse> {
        if request.get_ref().hint {
            self.sandbox.tell(Verb::Wake)?;
        } else {
            self.sandbox.ask(Verb::Wake).await?;
        }
        Ok(Response::new(WakeResponse {}))
    }

    async fn checkpoint(&self, request: Request<CheckpointRequest>) -> Reply<CheckpointResponse> {
        let CheckpointRequest { name, bake } = request.into_inner();
        let wish = if bake { Wish::Bake(name) } else { Wish::Keep(name) };
        Ok(Response::new(self.sandbox.fetch(|made| Verb::Checkpoint(wish, made)).await?))
    }

    async fn rollback(&self, request: Request<RollbackRequest>) -> Reply<RollbackResponse> {
        Ok(Response::new(self.sandbox.fetch(|done| Verb::Rollback(request.into_inner().name, done)).await?))
    }

    type ReadChangesStream = ReceiverStream<Result<Changes, Status>>;

    async fn read_changes(&self, request: Request<ReadChangesRequest>) -> Reply<Self::ReadChangesStream> {
        let ((sink, changes), sandbox) = (mpsc::channel(1), self.sandbox.clone());
        tokio::spawn(async move {
            if let Err(error) =
                sandbox.ask(Verb::Storage(Chore::Read(request.into_inner(), sink.clone()))).await
            {
                let _ = sink.send(Err(error.into())).await;
            }
        });
        Ok(Response::new(changes.into()))
    }

    async fn write_changes(&self, request: Request<Streaming<Changes>>) -> Reply<WriteChangesResponse> {
        self.chore(Chore::Write(Box::new(request.into_inner()))).await
    }

    async fn reset(&self, _: Request<ResetRequest>) -> Reply<ResetResponse> {
        self.chore(Chore::Reset).await
    }

    async fn resize(&self, request: Request<ResizeRequest>) -> Reply<ResizeResponse> {
        self.chore(Chore::Resize(request.into_inner().upper)).await
    }

    async fn set_gate(&self, request: Request<Gate>) -> Reply<Gate> {
        Ok(Response::new(
            self.sandbox.fetch(|set| Verb::Storage(Chore::Gate(request.into_inner(), set))).await?,
        ))
    }

    async fn refusals(&self, _: Request<RefusalsRequest>) -> Reply<RefusalsResponse> {
        let refusals = self.sandbox.fetch(|found| Verb::Storage(Chore::Refusals(found))).await?;
        Ok(Response::new(RefusalsResponse { refusals }))
    }

    async fn attach(&self, request: Request<Attachment>) -> Reply<AttachResponse> {
        self.chore(Chore::Attach(request.into_inner())).await
    }

    async fn detach(&self, request: Request<DetachRequest>) -> Reply<DetachResponse> {
        self.chore(Chore::Detach(request.into_inner().name)).await
    }

    /// A guest that cannot answer has had its last words on the serial console.
    async fn console(&self, _: Request<ConsoleRequest>) -> Reply<ConsoleResponse> {
        let (sender, log) = oneshot::channel();
        let is_awake = matches!(self.sandbox.published().phase, Phase::Created | Phase::Running);
        let asked = self.sandbox.ask(Verb::ReadLog(sender));
        let text =
            match tokio::time::timeout(if is_awake { 2 * PATIENCE } else { Duration::MAX }, asked).await {
                Ok(Ok(_)) => log.await.ok(),
                Ok(Err(error)) if !is_awake => return Err(error.into()),
                _ => None,
            };
        let serial = || self.sandbox.published().serial.as_ref().map(|serial| serial.borrow().clone());
        Ok(Response::new(ConsoleResponse { text: text.or_else(serial).unwrap_or_default() }))
    }
}
