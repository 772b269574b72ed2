//! `smolder-snapshotter`: containerd's Snapshots and Diff services on one Unix socket.

mod service;
mod store;
mod unpack;

use std::fs::{self, DirBuilder, Permissions};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Parser;
use smolder_config::Config;
use tokio::net::UnixListener;
use tokio::signal::unix::{SignalKind, signal};

use crate::store::Store;

#[derive(Parser)]
#[command(version, about)]
struct Arguments {
    /// The configuration file [default: /etc/smolder/config.toml]
    #[arg(long)]
    config: Option<PathBuf>,
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    tracing_subscriber::fmt().with_writer(std::io::stderr).without_time().with_target(false).init();
    let config = arguments.config.map_or_else(Config::load, |path| Config::read(&path))?;
    let store = Store::open(&config).with_context(|| format!("cannot open {}", config.root.display()))?;

    let runtime = tokio::runtime::Runtime::new()?;
    let result = runtime.block_on(async {
        let socket = config.socket();
        let listener = listen(&config).with_context(|| format!("cannot listen on {}", socket.display()))?;
        let (mut terminate, mut interrupt) =
            (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        tracing::info!("serving on {}", socket.display());
        sd_notify::notify(&[sd_notify::NotifyState::Ready])?;
        tokio::select! {
            served = service::serve(listener, store, &config) => served?,
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        Ok(fs::remove_file(socket)?)
    });
    // Work in hand is dropped as in a crash, which the store is built for.
    runtime.shutdown_background();
    result
}

fn listen(config: &Config) -> std::io::Result<UnixListener> {
    DirBuilder::new().recursive(true).mode(0o700).create(&config.state)?;
    // The store's lock is held, so a socket that is here is a dead snapshotter's.
    if config.socket().exists() {
        fs::remove_file(config.socket())?;
    }
    let listener = UnixListener::bind(config.socket())?;
    fs::set_permissions(config.socket(), Permissions::from_mode(0o600))?;
    Ok(listener)
}
