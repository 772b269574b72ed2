//! Cleans up after a sandbox whose process was killed.

use std::io;
use std::path::Path;

use smolder_config::Config;
use smolder_rootfs::{ConvertedRoot, Record};

use crate::error::{Context, Result};
use crate::host::{CleanupRecord, Hooks};
use crate::microvm::unmount_rootfs_proxy;
use crate::rootfs::CONVERTED_LINK;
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

/// Finishes the work on a converted root filesystem that a killed sandbox with this OCI bundle has left undone, and
/// removes from the cache what no container needs. This blocks.
pub fn release_converted_root(config: &Config, bundle: &Path) -> Result<()> {
    let Ok(dir) = bundle.join(CONVERTED_LINK).read_link() else { return Ok(()) };
    let release = || -> io::Result<()> {
        let record = Record::read(&dir)?;
        if let Some(mount) = record.as_ref().and_then(Record::docker_mount) {
            unmount_rootfs_proxy(bundle, Some(mount))?;
        }
        if let Some(root) = ConvertedRoot::open_stopped(config, &dir)? {
            root.write_back_without_task()?;
        }
        smolder_rootfs::collect(config, false)
    };
    release().context("release the container's root filesystem")
}

/// If the sandbox with this OCI bundle was a pod with `smolder.resume` and has left no state, moves its emptyDirs and `VOLUME`s to where
/// they are not deleted. The next pod or `smolder tidy` makes a state of them. This blocks briefly.
pub fn move_directories_of_crashed_pod(bundle: &Path) -> Result<()> {
    let Some(dir) = CleanupRecord::state_dir_recorded_in(bundle) else { return Ok(()) };
    dir.move_directories_unless_locked().context("keep the pod's directories")
}

/// Runs the poststop hooks of the container with this ID and bundle, unless they have been run.
pub async fn run_pending_poststop_hooks(id: &str, bundle: &Path) {
    if let Ok(spec) = spec::read(bundle) {
        Hooks::of(&spec, id, bundle).run_poststop().await;
    }
}
