//! Starts Smolder's services, and restarts those that an installation has changed.

use anyhow::Result;

use crate::containerd_layout::Layout;
use crate::system::{HostChanges, unit_is};
use crate::units::{DIFF_PROXY, DIFF_SOCKET, SERVE, SHUTDOWN, SNAPSHOTTER, TEMPLATE, TIDY_TIMER, Unit};

/// Which of the files that the services depend on have been replaced.
pub struct Replaced {
    /// The snapshotter's program, its unit, or a default of its configuration.
    pub snapshotter: bool,
    /// The program of `smolder serve`, its unit, or a default of its configuration.
    pub server: bool,
    pub containerd_config: bool,
    pub containerd_unit: bool,
}

/// Enables the units, and starts those that are never restarted. Stopping the shutdown unit would pause every sandbox, and
/// the diff socket refuses to stop.
pub fn enable(has_new_units: bool, changes: &mut HostChanges) -> Result<()> {
    if has_new_units || ![SHUTDOWN, DIFF_SOCKET, TIDY_TIMER].into_iter().all(Unit::is_enabled_and_active) {
        changes.systemctl(&["enable", "--now", SHUTDOWN.name, DIFF_SOCKET.name, TIDY_TIMER.name])?;
    }
    if has_new_units || !unit_is(SNAPSHOTTER.name, "is-enabled") {
        changes.systemctl(&["enable", SNAPSHOTTER.name, TEMPLATE.name])?;
    }
    Ok(())
}

pub fn restart(replaced: &Replaced, layout: &Layout, changes: &mut HostChanges) -> Result<()> {
    if replaced.containerd_unit {
        changes.systemctl(&["daemon-reload"])?;
    }
    if replaced.snapshotter {
        changes.systemctl(&["try-restart", DIFF_PROXY.name])?;
    }
    if replaced.snapshotter || replaced.containerd_config || !unit_is(SNAPSHOTTER.name, "is-active") {
        changes.systemctl(&["restart", SNAPSHOTTER.name])?;
    }
    // A restart of containerd, k3s or RKE2 does not disturb running containers.
    if replaced.containerd_config {
        changes.systemctl(&["restart", &layout.unit])?;
    }
    if replaced.server && unit_is(SERVE.name, "is-active") {
        changes.systemctl(&["restart", SERVE.name])?;
    }
    Ok(())
}

/// Builds the default template. A failure is only a warning, because the first container builds the template if it is missing.
pub fn build_template(changes: &mut HostChanges) {
    if changes.systemctl(&["restart", TEMPLATE.name]).is_err() {
        eprintln!(
            "smolder: warning: cannot build the default template; see `journalctl -u {}`",
            TEMPLATE.name
        );
    }
}
