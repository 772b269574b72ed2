//! The gRPC services through which containerd uses the store.

mod adapter;
mod call;
mod diff;
mod diff_proxy;
mod filter;
mod snapshots;

/// The code that is generated from the files in `api/`.
#[allow(clippy::all, reason = "generated")]
mod api {
    include!(concat!(env!("OUT_DIR"), "/api.rs"));
}

use std::sync::Arc;

use smolder_config::Config;
use tokio::net::UnixListener;

pub use self::adapter::serve_diff_proxy;
use self::diff::Differ;
pub use self::diff_proxy::DiffProxy;
use self::snapshots::SnapshotService;
use crate::store::Store;

/// Serves the Snapshots and Diff services to every client that connects to `listener`.
pub async fn serve(listener: UnixListener, store: Arc<Store>, config: &Config) -> anyhow::Result<()> {
    let differ = Differ::new(Arc::clone(&store), &config.containerd_address)?;
    adapter::serve(listener, SnapshotService::new(store), differ).await
}
