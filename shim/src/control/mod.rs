//! The control API, which `control.proto` describes. It is served over gRPC on a socket that only root can open.

mod convert;
mod service;

use std::fs::{self, DirBuilder, File, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};

use smolder_config::Config;
use smolder_proto::control::sandbox_server::SandboxServer;
use smolder_sandbox::{Context, Handle, Result, TaskId};
use smolder_store::ignore_not_found;
use smolder_store::layout::proc_fd_path;
use tokio::net::UnixListener;
use tokio::task::JoinSet;
use tokio_stream::wrappers::UnixListenerStream;

use self::service::ControlService;

/// A running control API. Dropping it closes the socket and removes it.
pub struct ControlServer {
    socket: PathBuf,
    _server: JoinSet<()>,
}

pub fn socket_path(config: &Config, task: &TaskId) -> PathBuf {
    config.control_sockets().join(&task.namespace).join(format!("{}.sock", task.id))
}

fn listen(socket: &Path) -> io::Result<UnixListener> {
    let dir = socket.with_file_name("");
    DirBuilder::new().recursive(true).mode(0o700).create(&dir)?;
    ignore_not_found(fs::remove_file(socket))?;
    let name = socket.file_name().unwrap_or_default().to_string_lossy();
    let listener = UnixListener::bind(proc_fd_path(&File::open(&dir)?, &name))?;
    fs::set_permissions(socket, Permissions::from_mode(0o600))?;
    Ok(listener)
}

impl ControlServer {
    pub fn start(config: &Config, task: &TaskId, sandbox: Handle) -> Result<Self> {
        let socket = socket_path(config, task);
        let listener = listen(&socket).context(format_args!("listen on {}", socket.display()))?;
        let service = SandboxServer::new(ControlService::new(task.clone(), sandbox));
        let mut server = JoinSet::new();
        server.spawn(async move {
            let connections = UnixListenerStream::new(listener);
            if let Err(error) =
                tonic::transport::Server::builder().serve_with_incoming(service, connections).await
            {
                tracing::error!("the control API has stopped: {error}");
            }
        });
        Ok(Self { socket, _server: server })
    }
}

impl Drop for ControlServer {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.socket);
    }
}
