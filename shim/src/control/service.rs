//! The control API's calls. Each either reads the sandbox's status or sends the sandbox a request.

use std::time::Duration;

use smolder_proto::Gate;
use smolder_proto::control::sandbox_server::Sandbox;
use smolder_proto::control::*;
use smolder_sandbox::{
    CheckpointKind, DialTarget, Error, Handle, NetworkChange, NewSizes, Phase, ProcessId, Request, Response,
    StatsScope, StorageRequest, TaskId,
};
use tokio::net::UnixStream;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Status, Streaming};

use super::convert::{self, status};

/// How long Describe waits for the guest before it answers with the last known statistics.
const REFRESH_TIMEOUT: Duration = Duration::from_secs(3);
/// How long Console waits for a running guest before it answers with the serial console's output.
const LOG_TIMEOUT: Duration = Duration::from_secs(6);

type Call<T> = tonic::Request<T>;
type Reply<T> = Result<tonic::Response<T>, Status>;

pub struct ControlService {
    task: TaskId,
    sandbox: Handle,
}

impl ControlService {
    pub fn new(task: TaskId, sandbox: Handle) -> Self {
        Self { task, sandbox }
    }

    async fn call(&self, request: Request) -> Result<Response, Status> {
        self.sandbox.call(request).await.map_err(status)
    }

    /// Sends a request whose response message is empty.
    async fn execute<T: Default>(&self, request: Request) -> Reply<T> {
        self.call(request).await.map(|_| T::default().into())
    }
}

/// Returns the status for a response of the wrong kind, which would be a bug in the sandbox.
fn unexpected_response() -> Status {
    Status::internal("the sandbox gave the wrong kind of response")
}

#[tonic::async_trait]
impl Sandbox for ControlService {
    type ReadChangesStream = ReceiverStream<Result<Changes, Status>>;

    async fn describe(&self, call: Call<DescribeRequest>) -> Reply<Description> {
        if !call.get_ref().last_known {
            let _ =
                tokio::time::timeout(REFRESH_TIMEOUT, self.call(Request::Refresh(StatsScope::AllMetrics)))
                    .await;
        }
        let pid = self.sandbox.process(&ProcessId::Init).map_err(status)?.borrow().pid;
        Ok(convert::description(&self.task, pid, &self.sandbox.status()).into())
    }

    async fn standby(&self, call: Call<StandbyRequest>) -> Reply<StandbyResponse> {
        if !call.get_ref().host_is_shutting_down {
            return self.execute(Request::Standby).await;
        }
        smolder_sandbox::prepare_for_host_shutdown(&self.sandbox).await.map_err(status)?;
        Ok(StandbyResponse {}.into())
    }

    async fn wake(&self, call: Call<WakeRequest>) -> Reply<WakeResponse> {
        if !call.get_ref().hint {
            return self.execute(Request::Wake).await;
        }
        self.sandbox.check(&Request::Wake).map_err(status)?;
        drop(self.sandbox.call(Request::Wake));
        Ok(WakeResponse {}.into())
    }

    /// A guest that cannot answer may have written the reason to its serial console, so that is the fallback.
    async fn console(&self, _: Call<ConsoleRequest>) -> Reply<ConsoleResponse> {
        let is_running = matches!(self.sandbox.status().phase, Phase::Created | Phase::Running);
        let timeout = if is_running { LOG_TIMEOUT } else { Duration::MAX };
        let text = match tokio::time::timeout(timeout, self.call(Request::ReadLog)).await {
            Ok(Ok(Response::Log(text))) => text,
            Ok(Err(error)) if !is_running => return Err(error),
            _ => self.sandbox.status().console(),
        };
        Ok(ConsoleResponse { text }.into())
    }

    async fn checkpoint(&self, call: Call<CheckpointRequest>) -> Reply<CheckpointResponse> {
        let CheckpointRequest { name, bake } = call.into_inner();
        let kind = if bake { CheckpointKind::Baked(name) } else { CheckpointKind::Plain(name) };
        match self.call(Request::Checkpoint(kind)).await? {
            Response::Checkpoint(report) => Ok(convert::checkpoint_response(report).into()),
            _ => Err(unexpected_response()),
        }
    }

    async fn rollback(&self, call: Call<RollbackRequest>) -> Reply<RollbackResponse> {
        match self.call(Request::Rollback(call.into_inner().name)).await? {
            Response::Rollback(report) => {
                Ok(RollbackResponse { bind_mounts: report.bind_mounts, volumes: report.volumes }.into())
            }
            _ => Err(unexpected_response()),
        }
    }

    async fn read_changes(&self, call: Call<ReadChangesRequest>) -> Reply<Self::ReadChangesStream> {
        let query = convert::changes_query(call.into_inner());
        let read = self.sandbox.call(Request::Storage(StorageRequest::ReadChanges(query)));
        let (sender, messages) = mpsc::channel(1);
        // The response's headers go out at once, since reading the files can take longer than a client waits for those.
        tokio::spawn(async move {
            let send_all = async {
                let Response::Changes(mut spool) = read.await.map_err(status)? else {
                    return Err(unexpected_response());
                };
                while let Some(changes) = spool.next().await.map_err(status)?
                    && sender.send(Ok(convert::changes_message(changes))).await.is_ok()
                {}
                Ok(())
            };
            if let Err(error) = send_all.await {
                let _ = sender.send(Err(error)).await;
            }
        });
        Ok(ReceiverStream::new(messages).into())
    }

    async fn write_changes(&self, call: Call<Streaming<Changes>>) -> Reply<WriteChangesResponse> {
        let mut messages = call.into_inner();
        let mut writer = self.sandbox.change_writer().map_err(status)?;
        while let Some(message) = messages.message().await? {
            writer.push(convert::changes(message)).await.map_err(status)?;
        }
        self.execute(writer.finish().map_err(status)?).await
    }

    async fn release_applied(&self, _: Call<ReleaseAppliedRequest>) -> Reply<ReleaseAppliedResponse> {
        self.execute(Request::Storage(StorageRequest::ReleaseApplied)).await
    }

    async fn reset(&self, _: Call<ResetRequest>) -> Reply<ResetResponse> {
        self.execute(Request::Reset).await
    }

    async fn resize(&self, call: Call<ResizeRequest>) -> Reply<ResizeResponse> {
        let ResizeRequest { upper, memory } = call.into_inner();
        self.execute(Request::Resize(NewSizes { memory, upper })).await
    }

    async fn set_gate(&self, call: Call<Gate>) -> Reply<Gate> {
        match self.call(Request::Storage(StorageRequest::SetGate(call.into_inner()))).await? {
            Response::Gate(gate) => Ok(gate.into()),
            _ => Err(unexpected_response()),
        }
    }

    async fn refusals(&self, _: Call<RefusalsRequest>) -> Reply<RefusalsResponse> {
        match self.call(Request::Storage(StorageRequest::ListDenials)).await? {
            Response::Denials(refusals) => Ok(RefusalsResponse { refusals }.into()),
            _ => Err(unexpected_response()),
        }
    }

    async fn describe_network(&self, _: Call<DescribeNetworkRequest>) -> Reply<NetworkDescription> {
        let egress = self.sandbox.status().egress.clone().ok_or_else(|| status(Error::finished()))?;
        Ok(convert::network(&egress.lock()).into())
    }

    async fn change_network(&self, call: Call<ChangeNetworkRequest>) -> Reply<ChangeNetworkResponse> {
        let ChangeNetworkRequest { clear, allow, deny } = call.into_inner();
        self.execute(Request::ChangeNetwork(NetworkChange { clears: clear, allow, deny })).await
    }

    async fn dial(&self, call: Call<DialRequest>) -> Reply<DialResponse> {
        let DialRequest { socket, port } = call.into_inner();
        let target = match u16::try_from(port) {
            Ok(0) => DialTarget::Commands,
            Ok(port) => DialTarget::Port(port),
            Err(_) => return Err(Status::invalid_argument(format!("{port} is not a port"))),
        };
        let client = UnixStream::connect(format!("\0{socket}")).await?;
        // Any user can listen on an abstract socket, and could take this one's name if the caller has died.
        if client.peer_cred()?.uid() != 0 {
            return Err(Status::permission_denied("the socket is not root's"));
        }
        self.execute(Request::Dial(client, target)).await
    }

    async fn attach(&self, call: Call<Attachment>) -> Reply<AttachResponse> {
        let Attachment { name, path, readonly } = call.into_inner();
        let attachment = smolder_config::Attachment::new(&name, &path, readonly).map_err(Error::Invalid);
        self.execute(Request::Storage(StorageRequest::AttachDrive(attachment.map_err(status)?))).await
    }

    async fn detach(&self, call: Call<DetachRequest>) -> Reply<DetachResponse> {
        self.execute(Request::Storage(StorageRequest::DetachDrive(call.into_inner().name))).await
    }
}
