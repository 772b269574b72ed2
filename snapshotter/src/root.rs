//! The snapshotter's part in keeping `root` in a backing file.

use std::time::Duration;

use anyhow::{Context, Result};
use sd_notify::NotifyState;
use smolder_config::Config;
use smolder_store::backing::{self, BackingFile};

/// How long systemd is asked to wait for a move. If it gave up sooner, a large `root` would never be moved.
const MAX_MIGRATION_TIME: Duration = Duration::from_hours(24);

/// Moves `root` into a backing file if it has no reflinks, or logs what prevents that.
pub fn prepare(config: &Config) -> Result<()> {
    let root = config.root.display();
    let announce = || {
        tracing::info!("moving {root} into a backing file");
        let extension = format!("EXTEND_TIMEOUT_USEC={}", MAX_MIGRATION_TIME.as_micros());
        let _ = sd_notify::notify(&[NotifyState::Custom(&extension)]);
    };
    let obstacle = backing::migrate(config, announce)
        .with_context(|| format!("cannot move {root} into a backing file"))?;
    if let Some(obstacle) = obstacle {
        tracing::warn!("{root} has no reflinks, and gets no backing file because {obstacle}");
    }
    Ok(())
}

/// Mounts the backing file if `root` has one, and resizes it in the background from then on.
pub fn mount(config: &Config) -> Result<()> {
    backing::mount(config).context("cannot mount the backing file")?;
    let opened = BackingFile::open(&config.root, &config.state).context("cannot open the backing file")?;
    if backing::is_unreachable(config) {
        tracing::error!(
            "the backing file cannot grow, because its mount under `state` is gone; reboot the host"
        );
    }
    let Some(file) = opened else { return Ok(()) };
    let report = |error| tracing::error!(%error, "cannot resize the backing file");
    // The thread repairs the file too, and tries until that works. This call only keeps the first writes from going to holes.
    file.repair().unwrap_or_else(report);
    let root = config.root.clone();
    std::thread::spawn(move || {
        let Err(error) = backing::keep_headroom(&file, &root, report);
        tracing::error!(%error, "cannot watch the backing file's free space");
    });
    Ok(())
}
