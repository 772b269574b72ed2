//! The gRPC face of the store. Its errors become status codes here and nowhere else.

mod diff;
mod filter;
mod snapshots;

#[allow(dead_code, clippy::all, reason = "generated, with both ends of every service")]
mod api {
    include!(concat!(env!("OUT_DIR"), "/api.rs"));
}

use std::sync::Arc;

use smolder_config::Config;
use tokio::net::UnixListener;
use tokio_stream::wrappers::UnixListenerStream;
use tonic::{Code, Response, Status};

use self::api::containerd::services::diff::v1::diff_server::DiffServer;
use self::api::containerd::services::snapshots::v1::snapshots_server::SnapshotsServer;
use crate::store::{Error, Store};

pub async fn serve(listener: UnixListener, store: Arc<Store>, config: &Config) -> anyhow::Result<()> {
    let differ = diff::Differ::new(Arc::clone(&store), &config.containerd_address)?;
    let server = tonic::transport::Server::builder()
        .add_service(SnapshotsServer::new(snapshots::Snapshotter(store)))
        .add_service(DiffServer::new(differ));
    Ok(server.serve_with_incoming(UnixListenerStream::new(listener)).await?)
}

/// Runs a call on the store, all of which may block.
async fn answer<T: Send + 'static>(
    store: &Arc<Store>,
    call: impl FnOnce(&Arc<Store>) -> Result<T, Error> + Send + 'static,
) -> Result<Response<T>, Status> {
    let store = Arc::clone(store);
    let result = tokio::task::spawn_blocking(move || call(&store)).await;
    result.map_err(|panic| Status::internal(panic.to_string()))?.map(Response::new).map_err(status)
}

fn status(error: Error) -> Status {
    use smolder_erofs::Error::{Damaged, Write};
    let code = match error {
        Error::NotFound(_) => Code::NotFound,
        Error::Exists(_) => Code::AlreadyExists,
        Error::WrongState(..) => Code::FailedPrecondition,
        Error::Unsaved(_) => Code::DataLoss,
        Error::Locked | Error::Record(..) | Error::Io(..) | Error::Layer(Damaged(_) | Write(_)) => {
            Code::Internal
        }
        Error::Invalid(_) | Error::Layer(_) => Code::InvalidArgument,
    };
    Status::new(code, error.to_string())
}
