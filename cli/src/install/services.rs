//! Starts Smolder's services, and restarts those that an installation has changed.

use anyhow::Result;

use crate::containerd_layout::Layout;
use crate::system::{HostChanges, unit_is};
use crate::units::{DIFF_PROXY, DIFF_SOCKET, SHUTDOWN, SNAPSHOTTER};

/// Which of the files that the services depend on have been replaced.
pub struct Replaced {
    /// The snapshotter's program, or a default of its configuration.
    pub snapshotter: bool,
    pub units: bool,
    pub containerd_config: bool,
}

pub fn restart(replaced: &Replaced, layout: &Layout, changes: &mut HostChanges) -> Result<()> {
    // Neither of these is ever restarted. Stopping the first pauses every sandbox, and the second refuses to stop.
    if replaced.units || !SHUTDOWN.is_enabled_and_active() || !DIFF_SOCKET.is_enabled_and_active() {
        changes.systemctl(&["enable", "--now", SHUTDOWN.name, DIFF_SOCKET.name])?;
    }
    if replaced.units || !unit_is(SNAPSHOTTER.name, "is-enabled") {
        changes.systemctl(&["enable", SNAPSHOTTER.name])?;
    }
    if replaced.snapshotter || replaced.units {
        changes.systemctl(&["try-restart", DIFF_PROXY.name])?;
    }
    if replaced.snapshotter
        || replaced.units
        || replaced.containerd_config
        || !unit_is(SNAPSHOTTER.name, "is-active")
    {
        changes.systemctl(&["restart", SNAPSHOTTER.name])?;
    }
    // A restart of containerd, k3s or RKE2 does not disturb running containers.
    if replaced.containerd_config {
        changes.systemctl(&["restart", &layout.unit])?;
    }
    Ok(())
}
