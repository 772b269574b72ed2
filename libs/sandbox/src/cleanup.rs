//! Cleans up after a sandbox whose process was killed.

use std::path::Path;

use crate::error::Result;
use crate::host::{CleanupRecord, Hooks};
use crate::spec;

/// What a killed sandbox had left on the host.
#[derive(PartialEq)]
pub enum Leftovers {
    /// The sandbox had released everything.
    None,
    /// The guest was running, so what it had written since its last save is lost.
    RunningGuest,
    /// The guest was suspended. Its snapshot is kept, and the container's next task continues it.
    SuspendedGuest,
}

/// Kills the processes, and removes the cgroup and the files, that the sandbox with this OCI bundle has left. This
/// blocks.
pub fn release_leftovers(bundle: &Path) -> Result<Leftovers> {
    let Some(record) = CleanupRecord::recorded_in(bundle)? else { return Ok(Leftovers::None) };
    record.release()?;
    Ok(if record.has_suspended_vm() { Leftovers::SuspendedGuest } else { Leftovers::RunningGuest })
}

/// Runs the poststop hooks of the container with this ID and bundle, unless they have been run.
pub async fn run_pending_poststop_hooks(id: &str, bundle: &Path) {
    if let Ok(spec) = spec::read(bundle) {
        Hooks::of(&spec, id, bundle).run_poststop().await;
    }
}
