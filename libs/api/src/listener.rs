//! Accepts connections, with or without TLS.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use smolder_config::{Config, ServeConfig};
use smolder_node::{Code, api_network};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::crypto::ring;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};

use crate::error::{Error, Result};
use crate::expiry;
use crate::router::Router;
use crate::server::Server;

/// Further clients wait in the listener's backlog.
const MAX_CLIENTS: usize = 8192;
/// How long a new connection may take for its TLS handshake, and then for the head of its first request.
const FIRST_REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a connection may be idle between requests. E2B's SDKs give a connection up sooner, so they never reuse one
/// just as the server closes it.
const IDLE_TIMEOUT: Duration = Duration::from_secs(600);
/// The longest head of a request, and the most of a body that is read ahead.
const MAX_BUFFER_BYTES: usize = 128 << 10;
/// How long the server waits when it cannot accept a client, as when it has no descriptor left.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// Serves the API. Returns only if the server cannot start.
pub async fn serve(config: Config) -> Result<Infallible> {
    let tls = tls_acceptor(&config.serve)?;
    smolder_node::require_root()?;
    let address = config.serve.listen;
    let listener = TcpListener::bind(address).await;
    let listener = listener.map_err(|error| {
        Error::new(Code::Unavailable, format_args!("cannot listen on {address}: {error}"))
    })?;
    let open_files = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: open_files.maximum, ..open_files });
    api_network::prepare_host(&config)?;
    let server = Arc::new(Server::new(config)?);
    expiry::load_index(&server).await?;
    tokio::spawn(expiry::run(server.clone()));
    tracing::info!("serving {}://{}", if tls.is_some() { "https" } else { "http" }, listener.local_addr()?);

    let router = Router::new(server);
    let clients = Arc::new(Semaphore::new(MAX_CLIENTS));
    loop {
        let permit = clients.clone().acquire_owned().await;
        match listener.accept().await {
            Ok((client, _)) => {
                let served = serve_client(client, tls.clone(), router.clone());
                tokio::spawn(async move { (served.await, permit) });
            }
            Err(error) => {
                tracing::warn!(%error, "cannot accept a client");
                tokio::time::sleep(ACCEPT_PAUSE).await;
            }
        }
    }
}

/// Returns `None` if the server may do without TLS.
fn tls_acceptor(config: &ServeConfig) -> Result<Option<TlsAcceptor>> {
    let (certificate, key) = match (&config.tls_certificate, &config.tls_key) {
        (Some(certificate), Some(key)) => (certificate, key),
        (None, None) if config.listen.ip().to_canonical().is_loopback() || config.behind_tls_proxy => {
            return Ok(None);
        }
        (None, None) => {
            return Err(Error::invalid(format_args!(
                "keys would travel to {} unencrypted; give --tls-certificate and --tls-key, or --behind-tls-proxy",
                config.listen
            )));
        }
        _ => return Err(Error::invalid("TLS needs both a certificate and its key")),
    };
    let unreadable = |path: &std::path::Path, error| {
        Error::invalid(format_args!("cannot read {}: {error}", path.display()))
    };
    let chain = CertificateDer::pem_file_iter(certificate).and_then(Iterator::collect);
    let chain = chain.map_err(|error| unreadable(certificate, error))?;
    let key = PrivateKeyDer::from_pem_file(key).map_err(|error| unreadable(key, error))?;
    #[expect(deprecated, reason = "aws-lc-rs adds post-quantum key exchange, and a large C library")]
    let provider = ring::default_provider();
    let tls = ServerConfig::builder_with_provider(provider.into())
        .with_safe_default_protocol_versions()
        .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, key));
    let mut tls = tls.map_err(|error| Error::invalid(format_args!("cannot use the certificate: {error}")))?;
    tls.alpn_protocols = vec![b"http/1.1".into()];
    Ok(Some(Arc::new(tls).into()))
}

/// A client that breaks its connection or times out is no failure of the server.
async fn serve_client(client: TcpStream, tls: Option<TlsAcceptor>, router: Router) {
    let _ = client.set_nodelay(true);
    let _ = rustix::net::sockopt::set_socket_keepalive(&client, true);
    let Some(tls) = tls else { return serve_http(client, router).await };
    if let Ok(Ok(client)) = tokio::time::timeout(FIRST_REQUEST_TIMEOUT, tls.accept(client)).await {
        serve_http(client, router).await;
    }
}

async fn serve_http(client: impl AsyncRead + AsyncWrite + Send + Unpin + 'static, router: Router) {
    let has_request = AtomicBool::new(false);
    let service = service_fn(|request| {
        has_request.store(true, Ordering::Relaxed);
        let router = router.clone();
        async move { Ok::<_, Infallible>(router.respond(request).await) }
    });
    let is_silent = async {
        tokio::time::sleep(FIRST_REQUEST_TIMEOUT).await;
        !has_request.load(Ordering::Relaxed)
    };
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(IDLE_TIMEOUT).max_buf_size(MAX_BUFFER_BYTES);
    tokio::select! {
        _ = http.serve_connection(TokioIo::new(client), service).with_upgrades() => {}
        true = is_silent => {}
    }
}
