//! Tells kubelet how much a pod's container has written, so that its limits on ephemeral storage hold.
//!
//! Kubelet asks the container's snapshotter, which cannot see the files in a guest.

use std::{fs, io};

use smolder_config::MIB;
use smolder_store::layout::snapshot::GUEST_USAGE;

use crate::rootfs::{HostUpper, Rootfs};

/// Passes the size of one container's upper on to the container's snapshotter.
pub struct UsageReport {
    rootfs: Rootfs,
    reported_bytes: u64,
}

impl UsageReport {
    pub(super) fn new(rootfs: &Rootfs) -> Self {
        Self { rootfs: rootfs.clone(), reported_bytes: 0 }
    }

    /// Reports `bytes` in the background, rounded down to whole MiB so that small changes cost nothing.
    pub(super) fn update(&mut self, bytes: u64) {
        let bytes = bytes / MIB * MIB;
        if std::mem::replace(&mut self.reported_bytes, bytes) == bytes {
            return;
        }
        let rootfs = self.rootfs.clone();
        tokio::task::spawn_blocking(move || {
            if let Err(error) = report(&rootfs, bytes) {
                tracing::warn!("cannot report the size of a container's files to kubelet: {error}");
            }
        });
    }
}

fn report(rootfs: &Rootfs, bytes: u64) -> io::Result<()> {
    match &rootfs.host_upper {
        Some(HostUpper::Own(_)) => fs::write(rootfs.snapshot_dir.join(GUEST_USAGE), bytes.to_string()),
        Some(HostUpper::Converted(root)) => root.report_usage(bytes),
        None => Ok(()),
    }
}
