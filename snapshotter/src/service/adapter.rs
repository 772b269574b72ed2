//! The gRPC server. This is the only module that uses tonic 0.9, which the `containerd-snapshots` crate
//! brings.
//!
//! The crate serves the Snapshots service. This module adds what the crate lacks, on the same socket:
//!
//! - The Diff service's Apply call.
//! - The `parent` field of a Commit request. The crate would drop that field, and so report success for a
//!   commit that asks for another parent.

use std::convert::Infallible;
use std::marker::PhantomData;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use containerd_snapshots::tonic::body::BoxBody;
use containerd_snapshots::tonic::codec::{Codec, DecodeBuf, Decoder, EncodeBuf, Encoder};
use containerd_snapshots::tonic::codegen::{BoxFuture, Service, http};
use containerd_snapshots::tonic::server::{Grpc, NamedService, UnaryService};
use containerd_snapshots::tonic::transport::{Body, Server};
use containerd_snapshots::tonic::{Code, Request, Response, Status};
use prost::Message;
use tokio::net::{UnixListener, UnixStream};
use tokio_stream::wrappers::UnixListenerStream;
use tokio_stream::{Stream, StreamExt};

use super::api::containerd::services::diff::v1::{ApplyRequest, ApplyResponse};
use super::api::containerd::services::snapshots::v1::CommitSnapshotRequest;
use super::call::RpcError;
use super::diff::{Differ, NAMESPACE_HEADER};
use super::diff_proxy::DiffProxy;
use super::snapshots::SnapshotService;

const COMMIT_PATH: &str = "/containerd.services.snapshots.v1.Snapshots/Commit";
const APPLY_PATH: &str = "/containerd.services.diff.v1.Diff/Apply";

/// How long the server waits after it failed to accept a connection, as it does when it has too many open
/// files.
const ACCEPT_BACKOFF: Duration = Duration::from_millis(100);

type HttpRequest = http::Request<Body>;
type HttpResponse = http::Response<BoxBody>;
type HttpFuture = BoxFuture<HttpResponse, Infallible>;

/// Serves both services to every client that connects to `listener`.
pub async fn serve(listener: UnixListener, snapshots: SnapshotService, differ: Differ) -> anyhow::Result<()> {
    let snapshots = Arc::new(snapshots);
    let snapshots_router = SnapshotsRouter {
        commit: CommitMethod(Arc::clone(&snapshots)),
        others: containerd_snapshots::server(snapshots),
    };
    Server::builder()
        .add_service(snapshots_router)
        .add_service(DiffRouter { apply: ApplyMethod::Differ(Arc::new(differ)) })
        .serve_with_incoming(connections(listener))
        .await?;
    Ok(())
}

/// Serves only the Diff service, through `proxy`.
pub async fn serve_diff_proxy(listener: UnixListener, proxy: DiffProxy) -> anyhow::Result<()> {
    let router = DiffRouter { apply: ApplyMethod::Proxy(Arc::new(proxy)) };
    Ok(Server::builder().add_service(router).serve_with_incoming(connections(listener)).await?)
}

/// Returns the accepted connections. Errors are left out, since tonic 0.9 stops serving at the first one.
fn connections(listener: UnixListener) -> impl Stream<Item = Result<UnixStream, Infallible>> {
    let log_failure = |accepted: std::io::Result<UnixStream>| async {
        if let Err(error) = &accepted {
            tracing::warn!(%error, "cannot accept a connection");
            tokio::time::sleep(ACCEPT_BACKOFF).await;
        }
        accepted.ok().map(Ok)
    };
    UnixListenerStream::new(listener).then(log_failure).filter_map(|connection| connection)
}

impl From<RpcError> for Status {
    fn from(RpcError(status): RpcError) -> Self {
        // gRPC percent-encodes a message, and tonic 0.9 fails to encode the percent sign itself.
        Self::new(Code::from_i32(status.code().into()), status.message().replace('%', "%25"))
    }
}

/// Sends Commit to [`CommitMethod`], and every other call of the Snapshots service to the crate's server.
#[derive(Clone)]
struct SnapshotsRouter<S> {
    commit: CommitMethod,
    others: S,
}

impl<S: NamedService> NamedService for SnapshotsRouter<S> {
    const NAME: &'static str = S::NAME;
}

impl<S> Service<HttpRequest> for SnapshotsRouter<S>
where
    S: Service<HttpRequest, Response = HttpResponse, Error = Infallible, Future = HttpFuture>,
{
    type Response = HttpResponse;
    type Error = Infallible;
    type Future = HttpFuture;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        self.others.poll_ready(context)
    }

    fn call(&mut self, request: HttpRequest) -> HttpFuture {
        match request.uri().path() {
            COMMIT_PATH => serve_unary(self.commit.clone(), request),
            _ => self.others.call(request),
        }
    }
}

/// Sends Apply to [`ApplyMethod`]. The service's Diff call is unimplemented, so containerd tries its next
/// differ.
#[derive(Clone)]
struct DiffRouter {
    apply: ApplyMethod,
}

impl NamedService for DiffRouter {
    const NAME: &'static str = "containerd.services.diff.v1.Diff";
}

impl Service<HttpRequest> for DiffRouter {
    type Response = HttpResponse;
    type Error = Infallible;
    type Future = HttpFuture;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: HttpRequest) -> HttpFuture {
        match request.uri().path() {
            APPLY_PATH => serve_unary(self.apply.clone(), request),
            _ => Box::pin(async { Ok(Status::unimplemented("Smolder only applies layers").to_http()) }),
        }
    }
}

#[derive(Clone)]
struct CommitMethod(Arc<SnapshotService>);

impl UnaryService<CommitSnapshotRequest> for CommitMethod {
    type Response = ();
    type Future = BoxFuture<Response<()>, Status>;

    fn call(&mut self, request: Request<CommitSnapshotRequest>) -> Self::Future {
        let snapshots = Arc::clone(&self.0);
        Box::pin(async move { Ok(Response::new(snapshots.commit_with_parent(request.into_inner()).await?)) })
    }
}

#[derive(Clone)]
enum ApplyMethod {
    Differ(Arc<Differ>),
    Proxy(Arc<DiffProxy>),
}

impl UnaryService<ApplyRequest> for ApplyMethod {
    type Response = ApplyResponse;
    type Future = BoxFuture<Response<ApplyResponse>, Status>;

    fn call(&mut self, request: Request<ApplyRequest>) -> Self::Future {
        let method = self.clone();
        Box::pin(async move {
            let (metadata, _, request) = request.into_parts();
            let namespace = metadata.get(NAMESPACE_HEADER).and_then(|value| value.to_str().ok());
            Ok(Response::new(match method {
                Self::Differ(differ) => differ.apply(namespace, request).await?,
                Self::Proxy(proxy) => proxy.apply(namespace, request).await?,
            }))
        })
    }
}

/// Decodes the one message of `request`, gives it to `method`, and encodes the result.
fn serve_unary<M, R>(method: M, request: HttpRequest) -> HttpFuture
where
    M: UnaryService<R, Response: Message + 'static, Future: Send> + Send + 'static,
    R: Message + Default + 'static,
{
    Box::pin(
        async move { Ok(Grpc::new(ProstCodec::<M::Response, R>(PhantomData)).unary(method, request).await) },
    )
}

/// Encodes `E` and decodes `D` with the workspace's prost. The codec in tonic 0.9 needs an older prost.
struct ProstCodec<E, D>(PhantomData<(E, D)>);

impl<E: Message + 'static, D: Message + Default + 'static> Codec for ProstCodec<E, D> {
    type Encode = E;
    type Decode = D;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        Self(PhantomData)
    }

    fn decoder(&mut self) -> Self {
        Self(PhantomData)
    }
}

impl<E: Message, D> Encoder for ProstCodec<E, D> {
    type Item = E;
    type Error = Status;

    fn encode(&mut self, message: E, buffer: &mut EncodeBuf<'_>) -> Result<(), Status> {
        message.encode(buffer).map_err(|error| Status::internal(error.to_string()))
    }
}

impl<E, D: Message + Default> Decoder for ProstCodec<E, D> {
    type Item = D;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf<'_>) -> Result<Option<D>, Status> {
        D::decode(buffer).map(Some).map_err(|error| Status::internal(error.to_string()))
    }
}
