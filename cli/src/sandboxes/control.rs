//! One shim's control API. A `Connection` owns its socket and its place among the node's open connections.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, anyhow};
use smolder_proto::control::sandbox_client::SandboxClient;
use smolder_proto::control::{
    CheckpointRequest, CheckpointResponse, ConsoleRequest, DescribeRequest, Description, RollbackRequest,
    RollbackResponse, StandbyRequest, WakeRequest,
};
use smolder_store::layout::proc_fd_path;
use tokio::sync::SemaphorePermit;
use tonic::transport::{Channel, Endpoint};
use tonic::{Response, Status};

const DEADLINE: Duration = Duration::from_secs(10);

pub struct Connection<'a> {
    pub client: SandboxClient<Channel>,
    /// The channel would reconnect by this descriptor's number, which must not pass to another folder.
    _folder: File,
    _place: SemaphorePermit<'a>,
}

impl<'a> Connection<'a> {
    /// `None` if no shim is there. A socket that refuses is a dead shim's.
    pub async fn open(folder: &Path, socket: &str, place: SemaphorePermit<'a>) -> io::Result<Option<Self>> {
        let open = async {
            let folder = File::open(folder)?;
            let endpoint = Endpoint::from_shared(format!("unix://{}", proc_fd_path(&folder, socket)));
            let channel = endpoint.map_err(io_cause)?.connect().await.map_err(io_cause)?;
            io::Result::Ok(Self {
                client: SandboxClient::new(channel).max_decoding_message_size(32 << 20),
                _folder: folder,
                _place: place,
            })
        };
        // The last two are of a name that is too long for any socket.
        use ErrorKind::{ConnectionRefused, InvalidFilename, InvalidInput, NotFound};
        match open.await {
            Err(error)
                if matches!(error.kind(), NotFound | ConnectionRefused | InvalidInput | InvalidFilename) =>
            {
                Ok(None)
            }
            opened => opened.map(Some),
        }
    }

    pub async fn describe(mut self) -> Result<Description> {
        promptly(self.client.describe(DescribeRequest {})).await
    }

    pub async fn console(mut self) -> Result<Vec<u8>> {
        Ok(promptly(self.client.console(ConsoleRequest {})).await?.text)
    }

    /// This and those below have no deadline: a large guest takes long, and the shim has limits of its own.
    pub async fn standby(mut self) -> Result<()> {
        answer(self.client.standby(StandbyRequest {}).await).map(drop)
    }

    pub async fn wake(mut self, hint: bool) -> Result<()> {
        answer(self.client.wake(WakeRequest { hint }).await).map(drop)
    }

    pub async fn checkpoint(mut self, name: String, bake: bool) -> Result<CheckpointResponse> {
        answer(self.client.checkpoint(CheckpointRequest { name, bake }).await)
    }

    pub async fn roll_back(mut self, name: String) -> Result<RollbackResponse> {
        answer(self.client.rollback(RollbackRequest { name }).await)
    }
}

async fn promptly<T>(call: impl Future<Output = Result<Response<T>, Status>>) -> Result<T> {
    let outcome = tokio::time::timeout(DEADLINE, call).await;
    answer(outcome.map_err(|_| anyhow!("its shim did not answer within {DEADLINE:?}"))?)
}

pub fn answer<T>(outcome: Result<Response<T>, Status>) -> Result<T> {
    outcome.map(Response::into_inner).map_err(|status| match std::error::Error::source(&status) {
        // Only a status that was made on this side has a source, and it says just "transport error".
        Some(_) => anyhow!("the connection to its shim broke: {}", anyhow::Error::new(status).root_cause()),
        None if status.message().is_empty() && status.code() == tonic::Code::Unimplemented => {
            anyhow!("its shim is of an earlier release, which cannot do that; stop the container and start it again")
        }
        None if status.message().is_empty() => anyhow!("{}", status.code()),
        None => anyhow!("{}", status.message()),
    })
}

/// tonic buries the system's error, which alone tells a dead shim from a forbidden one.
fn io_cause(error: tonic::transport::Error) -> io::Error {
    let error = anyhow::Error::new(error);
    let kind = error.chain().find_map(|cause| cause.downcast_ref()).map_or(ErrorKind::Other, io::Error::kind);
    io::Error::new(kind, error.root_cause().to_string())
}
