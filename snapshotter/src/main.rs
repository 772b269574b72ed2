//! `smolder-snapshotter` serves containerd's Snapshots and Diff services on one Unix socket.

mod root;
mod service;
mod store;
mod unpack;

use std::fs::{self, DirBuilder, Permissions};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use clap::{Parser, Subcommand};
use smolder_config::Config;
use smolder_store::ignore_not_found;
use tokio::net::UnixListener;
use tokio::signal::unix::{SignalKind, signal};

use crate::service::DiffProxy;
use crate::store::Store;

/// This is half of the time that the systemd unit allows for the start.
const MAX_WRITE_BACK_WAIT: std::time::Duration = std::time::Duration::from_secs(300);

#[derive(Parser)]
#[command(version, about)]
struct Arguments {
    /// The configuration file [default: /etc/smolder/config.toml]
    #[arg(long)]
    config: Option<PathBuf>,
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {
    /// Serve only the proxy for the differ, on the listening socket that is stdin
    DiffProxy {
        /// The snapshotter's `root` directory
        root: PathBuf,
        /// The snapshotter's socket
        socket: PathBuf,
    },
    /// Move `root` into a backing file if it has no reflinks, and exit
    PrepareRoot,
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    tracing_subscriber::fmt().with_writer(io::stderr).without_time().with_target(false).init();
    if let Some(Command::DiffProxy { root, socket }) = &arguments.command {
        return run_diff_proxy(DiffProxy::new(root, socket)?);
    }
    let config = match arguments.config {
        Some(path) => Config::read(&path)?,
        None => Config::load()?,
    };
    if let Some(Command::PrepareRoot) = arguments.command {
        return root::prepare(&config);
    }
    root::mount(&config)?;
    let store = Store::open(&config).with_context(|| format!("cannot open {}", config.root.display()))?;

    // After a boot, programs on the host would otherwise find a drive empty until a sandbox had used it.
    for error in smolder_store::Drives::mount_all(&config) {
        tracing::error!(%error, "cannot open a drive");
    }
    write_back_then_collect(config.clone());

    let runtime = tokio::runtime::Runtime::new()?;
    let result = runtime.block_on(serve_until_signal(store, &config));
    // Calls that are in progress are abandoned as in a crash, which the store is built to survive.
    runtime.shutdown_background();
    result
}

/// Finishes the write-backs that a power cut has left undone, and then collects converted images in the background.
///
/// At a boot, containerd and Docker wait for this function, so that they do not read out-of-date files. The wait is limited,
/// because one slow or hung filesystem must not keep every container of the node from starting.
fn write_back_then_collect(config: Config) {
    let (done, written_back) = std::sync::mpsc::channel();
    std::thread::spawn(move || {
        match smolder_rootfs::write_back_stopped(&config, false) {
            Ok(failures) => failures.iter().for_each(|failure| tracing::error!("{failure}")),
            Err(error) => tracing::error!(%error, "cannot list the containers of other snapshotters"),
        }
        let _ = done.send(());
        let Err(error) = smolder_rootfs::collect_on_every_removal(&config);
        tracing::warn!(%error, "cannot watch for the removal of other snapshotters' images");
    });
    if written_back.recv_timeout(MAX_WRITE_BACK_WAIT).is_err() {
        tracing::warn!(
            "the files of stopped containers are still being written back, and are out of date until then"
        );
    }
}

fn run_diff_proxy(proxy: DiffProxy) -> Result<()> {
    let listener = std::os::unix::net::UnixListener::from(io::stdin().as_fd().try_clone_to_owned()?);
    listener.set_nonblocking(true)?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(async { service::serve_diff_proxy(UnixListener::from_std(listener)?, proxy).await })
}

/// Serves containerd until SIGTERM or SIGINT arrives, and then removes the socket.
async fn serve_until_signal(store: Arc<Store>, config: &Config) -> Result<()> {
    let socket = config.socket();
    let listener = listen(config).with_context(|| format!("cannot listen on {}", socket.display()))?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    tracing::info!(?socket, snapshots = store.list().len(), "serving");
    sd_notify::notify(&[sd_notify::NotifyState::Ready])?;
    tokio::select! {
        served = service::serve(listener, store, config) => served?,
        _ = terminate.recv() => tracing::info!(signal = "SIGTERM", "stopping"),
        _ = interrupt.recv() => tracing::info!(signal = "SIGINT", "stopping"),
    }
    Ok(fs::remove_file(socket)?)
}

/// Creates the socket, to which only root can connect.
fn listen(config: &Config) -> io::Result<UnixListener> {
    let socket = config.socket();
    DirBuilder::new().recursive(true).mode(0o700).create(&config.state)?;
    // This process holds the store's lock, so an existing socket was left by a snapshotter that has died.
    ignore_not_found(fs::remove_file(&socket))?;
    let listener = UnixListener::bind(&socket)?;
    fs::set_permissions(&socket, Permissions::from_mode(0o600))?;
    Ok(listener)
}
