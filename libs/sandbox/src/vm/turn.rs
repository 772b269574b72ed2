//! Makes the sandboxes of a host take turns at restoring their guests.
//!
//! Restores that share a CPU all finish late, and together take longer than they would one after another. So the host has one *slot* for
//! each of its CPUs. A slot is a locked file, which the kernel releases if its shim dies. The wait for a slot comes before every timeout.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::Path;
use std::time::{Duration, SystemTime};

use smolder_config::Config;
use tokio::task::JoinSet;

use crate::error::{Context, Result};
use crate::task::{Cancellation, blocking, with_timeout};

/// A slot is given up after this long, so that a guest which is slow to answer cannot hold up the others.
const MAX_TURN: Duration = Duration::from_secs(2);
/// A restore goes ahead without a slot after this long, in case a shim that has one has been stopped.
const MAX_WAIT: Duration = Duration::from_secs(120);

/// A sandbox's turn, which ends when this is dropped.
pub struct Turn {
    _slot: JoinSet<()>,
}

impl Turn {
    /// Waits for a slot. The order only saves time, so after a failure or a cancellation the restore goes ahead without one.
    pub async fn wait(config: &Config, cancellation: &Cancellation) -> Self {
        let mut holder = JoinSet::new();
        match cancellation
            .run(with_timeout(MAX_WAIT, "the wait for other restores", take_slot(&config.restore_slots())))
            .await
        {
            Ok(slot) => drop(holder.spawn(async move {
                tokio::time::sleep(MAX_TURN).await;
                drop(slot);
            })),
            Err(error) => tracing::debug!("restoring out of turn: {error}"),
        }
        Self { _slot: holder }
    }
}

async fn take_slot(dir: &Path) -> Result<File> {
    const ACTION: &str = "wait for other restores";
    let slots = rustix::thread::sched_getaffinity(None).context(ACTION)?.count();
    // Each restore begins with an arbitrary slot, and waits for that one if all are taken. That spreads the waiters over the slots.
    let first = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().subsec_micros() % slots;
    for number in (first..slots).chain(0..first) {
        let slot = open_slot(dir, number).context(ACTION)?;
        match slot.try_lock() {
            Ok(()) => return Ok(slot),
            Err(TryLockError::WouldBlock) => {}
            Err(TryLockError::Error(error)) => return Err(error).context(ACTION),
        }
    }
    let slot = open_slot(dir, first).context(ACTION)?;
    blocking(move || slot.lock().map(|()| slot)).await.context(ACTION)
}

fn open_slot(dir: &Path, number: u32) -> io::Result<File> {
    let path = dir.join(number.to_string());
    File::open(&path).or_else(|_| fs::create_dir_all(dir).and_then(|()| File::create(&path)))
}
