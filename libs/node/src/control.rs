//! The client of one shim's control API.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::num::NonZeroU16;
use std::path::Path;
use std::time::Duration;

use futures_util::Stream;
use smolder_proto::control::sandbox_client::SandboxClient;
use smolder_proto::control::{
    self, Changes, CheckpointResponse, Description, ReleaseAppliedRequest, RollbackResponse,
};
use smolder_proto::{Access, Gate, Refusal};
use smolder_store::layout::proc_fd_path;
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::SemaphorePermit;
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Response, Status, Streaming};

use crate::error::{Error, Result};
use crate::node::Freshness;

/// The timeout of the calls that a shim answers without any work. Other calls have none, because a large guest
/// takes long and the shim has timeouts of its own.
const QUERY_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_MESSAGE_BYTES: usize = 32 << 20;

/// A connection to one shim. It counts against the node's limit of open connections until it is dropped.
pub struct Connection<'a> {
    client: SandboxClient<Channel>,
    /// The socket's directory. The channel reconnects through this descriptor's number, so the number must
    /// not be reused for another directory.
    _directory: File,
    _permit: SemaphorePermit<'a>,
}

impl<'a> Connection<'a> {
    /// Connects to a socket in `directory`. Returns `None` if no shim listens there.
    pub(crate) async fn open(
        directory: &Path,
        socket: &str,
        permit: SemaphorePermit<'a>,
    ) -> io::Result<Option<Self>> {
        let connect = async {
            let directory = File::open(directory)?;
            let address = format!("unix://{}", proc_fd_path(&directory, socket));
            let endpoint = Endpoint::from_shared(address).map_err(to_io_error)?;
            let channel = endpoint.connect().await.map_err(to_io_error)?;
            let client = SandboxClient::new(channel).max_decoding_message_size(MAX_MESSAGE_BYTES);
            io::Result::Ok(Self { client, _directory: directory, _permit: permit })
        };
        match connect.await {
            Ok(connection) => Ok(Some(connection)),
            Err(error) => match error.kind() {
                // A socket that refuses connections was left by a dead shim.
                ErrorKind::NotFound | ErrorKind::ConnectionRefused => Ok(None),
                // The name is too long for any socket.
                ErrorKind::InvalidInput | ErrorKind::InvalidFilename => Ok(None),
                _ => Err(error),
            },
        }
    }

    pub(crate) async fn describe(&mut self, freshness: Freshness) -> Result<Description> {
        query(
            self.client.describe(control::DescribeRequest { last_known: freshness == Freshness::LastKnown }),
        )
        .await
    }

    /// Returns the log of the guest's kernel. The guest chooses its bytes.
    pub async fn console(&mut self) -> Result<Vec<u8>> {
        Ok(query(self.client.console(control::ConsoleRequest {})).await?.text)
    }

    /// Puts the sandbox in standby.
    pub async fn standby(&mut self) -> Result<()> {
        self.client.standby(control::StandbyRequest::default()).await.map(drop).map_err(shim_error)
    }

    /// Pauses the sandbox, or else stops it and saves its files.
    pub(crate) async fn prepare_for_host_shutdown(&mut self) -> Result<()> {
        let request = control::StandbyRequest { host_is_shutting_down: true };
        self.client.standby(request).await.map(drop).map_err(shim_error)
    }

    /// Wakes the sandbox from standby. With `hint`, returns without waiting for the wake.
    pub async fn wake(&mut self, hint: bool) -> Result<()> {
        self.client.wake(control::WakeRequest { hint }).await.map(drop).map_err(shim_error)
    }

    /// Makes a checkpoint. The shim chooses a name if `name` is empty.
    pub(crate) async fn checkpoint(&mut self, name: String, bake: bool) -> Result<CheckpointResponse> {
        message(self.client.checkpoint(control::CheckpointRequest { name, bake }).await)
    }

    /// Takes the sandbox back to a checkpoint.
    pub async fn roll_back(&mut self, checkpoint: &str) -> Result<RollbackResponse> {
        message(self.client.rollback(control::RollbackRequest { name: checkpoint.into() }).await)
    }

    /// Discards everything that the sandbox has written, and starts its command afresh.
    pub async fn reset(&mut self) -> Result<()> {
        self.client.reset(control::ResetRequest {}).await.map(drop).map_err(shim_error)
    }

    /// Changes the sizes of the guest's memory and of the upper, each to a size such as `2g`. The upper's size may also be a
    /// percentage of the guest's memory, such as `75%`.
    pub async fn resize(&mut self, memory: Option<String>, upper: Option<String>) -> Result<()> {
        // A shim of release 0.1.0 would ignore the size, and report success.
        if memory.is_some() && self.describe(Freshness::LastKnown).await?.guest_memory_max_bytes.is_none() {
            return Err(Error::FailedPrecondition(
                "its memory is fixed, because it has no larger smolder.memory.max".into(),
            ));
        }
        let request =
            control::ResizeRequest { memory: memory.unwrap_or_default(), upper: upper.unwrap_or_default() };
        self.client.resize(request).await.map(drop).map_err(shim_error)
    }

    /// Makes the guest use the current sizes of its volumes.
    pub(crate) async fn refresh_volume_sizes(&mut self) -> Result<()> {
        self.client.resize(control::ResizeRequest::default()).await.map(drop).map_err(shim_error)
    }

    /// Sets the gate on a path of the container. Returns the path that has the gate once links are resolved.
    pub async fn set_gate(&mut self, path: &Path, access: Access) -> Result<String> {
        let gate = Gate { path: path.to_string_lossy().into(), access: access.into() };
        Ok(message(self.client.set_gate(gate).await)?.path)
    }

    /// Returns the operations that the gates have denied.
    pub async fn denials(&mut self) -> Result<Vec<Refusal>> {
        Ok(message(self.client.refusals(control::RefusalsRequest {}).await)?.refusals)
    }

    /// Returns the network rules, and the latest of what they have denied.
    pub async fn network(&mut self) -> Result<control::NetworkDescription> {
        query(self.client.describe_network(control::DescribeNetworkRequest {})).await
    }

    /// Changes the sandbox's own network rules.
    pub async fn change_network(&mut self, change: control::ChangeNetworkRequest) -> Result<()> {
        self.client.change_network(change).await.map(drop).map_err(shim_error)
    }

    /// Opens a connection to a TCP port in the guest, or with no port to its command server. A sandbox in standby is woken.
    pub async fn dial(&mut self, port: Option<NonZeroU16>) -> Result<UnixStream> {
        let socket = format!("smolder-{}", smolder_vm_snapshot::random_id());
        let listener = UnixListener::bind(format!("\0{socket}"))?;
        let request = control::DialRequest { socket, port: port.map_or(0, NonZeroU16::get).into() };
        self.client.dial(request).await.map_err(shim_error)?;
        loop {
            // The shim has connected by now, but any other user may have done so too.
            let (stream, _) = listener.accept().await?;
            if stream.peer_cred()?.uid() == 0 {
                return Ok(stream);
            }
        }
    }

    pub(crate) async fn attach_drive(&mut self, drive: control::Attachment) -> Result<()> {
        self.client.attach(drive).await.map(drop).map_err(shim_error)
    }

    /// Takes a drive away from the sandbox, together with the files that the sandbox has open on the drive.
    pub async fn detach_drive(&mut self, name: &str) -> Result<()> {
        self.client.detach(control::DetachRequest { name: name.into() }).await.map(drop).map_err(shim_error)
    }

    pub(crate) async fn read_changes(
        &mut self,
        request: control::ReadChangesRequest,
    ) -> Result<Streaming<Changes>> {
        message(self.client.read_changes(request).await)
    }

    pub(crate) async fn write_changes(
        &mut self,
        changes: impl Stream<Item = Changes> + Send + 'static,
    ) -> Result<()> {
        self.client.write_changes(changes).await.map(drop).map_err(shim_error)
    }

    /// A shim of release 0.1.0 does not have this call. The container's next task then does the work.
    pub(crate) async fn release_applied(&mut self) -> Result<()> {
        match self.client.release_applied(ReleaseAppliedRequest {}).await {
            Err(status) if status.code() == Code::Unimplemented => Ok(()),
            released => released.map(drop).map_err(shim_error),
        }
    }
}

async fn query<T>(call: impl Future<Output = Result<Response<T>, Status>>) -> Result<T> {
    let outcome = tokio::time::timeout(QUERY_TIMEOUT, call).await.map_err(|_| Error::Shim {
        code: Code::DeadlineExceeded,
        message: format!("its shim did not answer within {QUERY_TIMEOUT:?}"),
    })?;
    message(outcome)
}

fn message<T>(outcome: Result<Response<T>, Status>) -> Result<T> {
    outcome.map(Response::into_inner).map_err(shim_error)
}

/// Converts the status of a failed call to a shim.
pub(crate) fn shim_error(status: Status) -> Error {
    // Only a status that tonic made on this side has a source. Its own message is just "transport error".
    if let Some(cause) = causes(&status).skip(1).last() {
        let message = format!("the connection to its shim broke: {cause}");
        return Error::Shim { code: Code::Unavailable, message };
    }
    let message = match (status.code(), status.message()) {
        (Code::Unimplemented, "") => {
            "its shim does not implement this request; stop the container and start it again".into()
        }
        (code, "") => code.to_string(),
        (_, message) => message.into(),
    };
    Error::Shim { code: status.code(), message }
}

/// Recovers the system's error from tonic's. The caller needs the error's kind to tell a dead shim from a
/// socket that it may not open.
fn to_io_error(error: tonic::transport::Error) -> io::Error {
    let kind =
        causes(&error).find_map(|cause| cause.downcast_ref()).map_or(ErrorKind::Other, io::Error::kind);
    io::Error::new(kind, causes(&error).last().unwrap_or(&error).to_string())
}

/// Returns an error and its sources, outermost first.
fn causes<'a>(
    error: &'a (dyn std::error::Error + 'static),
) -> impl Iterator<Item = &'a (dyn std::error::Error + 'static)> {
    std::iter::successors(Some(error), |&error| error.source())
}
