//! containerd's Diff service: applies a layer by streaming it from the content store into a blob.

use std::io;
use std::path::Path;
use std::sync::Arc;

use tokio_stream::StreamExt;
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::io::{StreamReader, SyncIoBridge};
use tonic::transport::{Channel, Endpoint};
use tonic::{Request, Response, Status};

use super::answer;
use super::api::containerd::services::content::v1::Wanted;
use super::api::containerd::services::content::v1::content_client::ContentClient;
use super::api::containerd::services::diff::v1::diff_server::Diff;
use super::api::containerd::services::diff::v1::{Application, Applied};
use super::api::containerd::types::{Descriptor, Mount};
use crate::store::Store;
use crate::unpack;

const NAMESPACE: &str = "containerd-namespace";

pub struct Differ {
    store: Arc<Store>,
    containerd: Endpoint,
}

impl Differ {
    pub fn new(store: Arc<Store>, containerd: &Path) -> Result<Self, tonic::transport::Error> {
        let containerd = Endpoint::from_shared(format!("unix://{}", containerd.display()))?;
        Ok(Self { store, containerd })
    }

    /// A connection per layer: nothing to repair when containerd restarts, and no layer waits for another.
    async fn content(&self) -> Result<ContentClient<Channel>, Status> {
        let channel = self.containerd.connect().await.map_err(|error| {
            Status::unavailable(format!("cannot reach containerd (is containerd_address right?): {error:?}"))
        })?;
        Ok(ContentClient::new(channel))
    }
}

fn upper(mounts: &[Mount]) -> Option<&Path> {
    let [mount] = mounts else { return None };
    let option = mount.options.iter().find_map(|option| option.strip_prefix("upperdir="));
    Some(Path::new(option.unwrap_or(&mount.source)))
}

#[tonic::async_trait]
impl Diff for Differ {
    async fn apply(&self, request: Request<Application>) -> Result<Response<Applied>, Status> {
        let (metadata, _, Application { layer, mounts }) = request.into_parts();
        let layer = layer.unwrap_or_default();
        // Unimplemented makes containerd try its next differ.
        let key = upper(&mounts).and_then(|upper| self.store.unpacking_into(upper));
        let key = key.ok_or_else(|| Status::unimplemented("not a Smolder snapshot that awaits a layer"))?;
        if !unpack::understands(&layer.media_type) {
            return Err(Status::unimplemented(format!("Smolder cannot unpack {:?}", layer.media_type)));
        }

        let mut wanted = Request::new(Wanted { digest: layer.digest });
        let namespace = metadata.get(NAMESPACE).ok_or_else(|| Status::invalid_argument("no namespace"))?;
        wanted.metadata_mut().insert(NAMESPACE, namespace.clone());
        let mut chunks = self.content().await?.read(wanted).await?.into_inner();

        // The feeding is part of this call, so a cancelled pull ends it. The reader then gets the
        // error that follows the channel's end, unless the marker for a complete layer came first.
        let (sender, receiver) = tokio::sync::mpsc::channel(8);
        let feed = async move {
            loop {
                let next =
                    chunks.message().await.map_err(|status| io::Error::other(status.message().to_owned()));
                let last = !matches!(next, Ok(Some(_)));
                if sender.send(next).await.is_err() || last {
                    break;
                }
            }
        };
        let stream = ReceiverStream::new(receiver)
            .chain(tokio_stream::once(Err(io::Error::other("the pull was cancelled"))))
            .map_while(Result::transpose)
            .fuse()
            .map(|chunk| chunk.map(|chunk| chunk.data));
        let reader = SyncIoBridge::new(StreamReader::new(stream));
        let apply = answer(&self.store, move |store| {
            let unpacked = store.apply(&key, reader)?;
            let uncompressed = Descriptor {
                media_type: "application/vnd.oci.image.layer.v1.tar".into(),
                digest: format!("sha256:{}", unpacked.diff_id),
                size: unpacked.tar_bytes.cast_signed(),
            };
            Ok(Applied { uncompressed: Some(uncompressed) })
        });
        tokio::join!(apply, feed).0
    }
}
