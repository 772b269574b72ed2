//! containerd's Diff service, which applies a layer by streaming it from the content store into a blob.

use std::io::{self, Read};
use std::path::Path;
use std::sync::Arc;

use tokio::sync::mpsc;
use tokio_stream::StreamExt;
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::io::{StreamReader, SyncIoBridge};
use tonic::metadata::AsciiMetadataValue;
use tonic::transport::Endpoint;
use tonic::{Request, Status, Streaming};

use super::api::containerd::services::content::v1::content_client::ContentClient;
use super::api::containerd::services::content::v1::{ReadContentRequest, ReadContentResponse};
use super::api::containerd::services::diff::v1::{ApplyRequest, ApplyResponse};
use super::api::containerd::types::{Descriptor, Mount};
use super::call::{RpcResult, call_store};
use crate::store::Store;
use crate::unpack;

/// The gRPC header that carries containerd's namespace.
pub const NAMESPACE_HEADER: &str = "containerd-namespace";
/// How many chunks from the content store may wait for the unpacking thread.
const MAX_QUEUED_CHUNKS: usize = 8;

/// The next chunk of a layer, or `None` as the marker that the layer is complete.
type NextChunk = io::Result<Option<ReadContentResponse>>;

/// Answers the Diff service's Apply call.
pub struct Differ {
    store: Arc<Store>,
    containerd: Endpoint,
}

impl Differ {
    /// Creates a differ that reads layers from the containerd at `containerd_socket`.
    pub fn new(store: Arc<Store>, containerd_socket: &Path) -> Result<Self, tonic::transport::Error> {
        let containerd = Endpoint::from_shared(format!("unix://{}", containerd_socket.display()))?;
        Ok(Self { store, containerd })
    }

    /// Unpacks the requested layer into the snapshot that has the requested mounts.
    ///
    /// A foreign snapshot or media type fails as unimplemented, which makes containerd try its next differ.
    pub async fn apply(&self, namespace: Option<&str>, request: ApplyRequest) -> RpcResult<ApplyResponse> {
        let layer = request.diff.unwrap_or_default();
        let Some(key) = upper_dir(&request.mounts).and_then(|upper| self.store.find_unpack_target(upper))
        else {
            return Err(Status::unimplemented("not a Smolder snapshot that awaits a layer").into());
        };
        if !unpack::supports(&layer.media_type) {
            return Err(Status::unimplemented(format!("Smolder cannot unpack {:?}", layer.media_type)).into());
        }
        let chunks = self.read_content(namespace, layer.digest).await?;

        // The chunks are forwarded as part of this call, so a cancelled pull ends the forwarding too.
        let (sender, receiver) = mpsc::channel(MAX_QUEUED_CHUNKS);
        let reader = blocking_reader(receiver);
        let unpack = call_store(&self.store, "Apply", move |store| store.apply(&key, reader));
        let (unpacked, ()) = tokio::join!(unpack, forward(chunks, sender));
        let unpacked = unpacked?;
        let applied = Descriptor {
            media_type: "application/vnd.oci.image.layer.v1.tar".into(),
            digest: format!("sha256:{}", unpacked.diff_id),
            size: unpacked.tar_bytes.cast_signed(),
        };
        Ok(ApplyResponse { applied: Some(applied) })
    }

    /// Begins to read a blob from containerd's content store.
    ///
    /// Each layer gets a connection of its own, so no layer waits for another, and there is nothing to repair
    /// when containerd restarts.
    async fn read_content(
        &self,
        namespace: Option<&str>,
        digest: String,
    ) -> Result<Streaming<ReadContentResponse>, Status> {
        let request = in_namespace(namespace, ReadContentRequest { digest })?;
        let channel = self.containerd.connect().await.map_err(|error| {
            Status::unavailable(format!("cannot reach containerd (is containerd_address right?): {error:?}"))
        })?;
        Ok(ContentClient::new(channel).read(request).await?.into_inner())
    }
}

/// Returns a request that carries containerd's namespace.
pub fn in_namespace<T>(namespace: Option<&str>, message: T) -> Result<Request<T>, Status> {
    let namespace = namespace.and_then(|namespace| AsciiMetadataValue::try_from(namespace).ok());
    let namespace = namespace.ok_or_else(|| Status::invalid_argument("no namespace"))?;
    let mut request = Request::new(message);
    request.metadata_mut().insert(NAMESPACE_HEADER, namespace);
    Ok(request)
}

/// Returns the directory to which writes through `mounts` go: an overlay's upper, or a bind mount's source.
pub fn upper_dir(mounts: &[Mount]) -> Option<&Path> {
    let [mount] = mounts else { return None };
    let upper = mount.options.iter().find_map(|option| option.strip_prefix("upperdir="));
    Some(Path::new(upper.unwrap_or(&mount.source)))
}

/// Sends `chunks` to `sender` up to their end or their first error, or until the receiver is dropped.
async fn forward(mut chunks: Streaming<ReadContentResponse>, sender: mpsc::Sender<NextChunk>) {
    loop {
        let next = chunks.message().await.map_err(|status| io::Error::other(status.message().to_owned()));
        let is_last = !matches!(next, Ok(Some(_)));
        if sender.send(next).await.is_err() || is_last {
            return;
        }
    }
}

/// Returns a reader of the chunks that [`forward`] sends. If the channel closes before the marker of a
/// complete layer, the reader fails, so that a cancelled pull is not taken for a shorter layer.
fn blocking_reader(receiver: mpsc::Receiver<NextChunk>) -> impl Read + Send {
    let stream = ReceiverStream::new(receiver)
        .chain(tokio_stream::once(Err(io::Error::other("the pull was cancelled"))))
        .map_while(Result::transpose)
        .fuse()
        .map(|chunk| chunk.map(|chunk| chunk.data));
    SyncIoBridge::new(StreamReader::new(stream))
}
