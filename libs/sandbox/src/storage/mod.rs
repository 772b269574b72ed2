//! A sandbox's storage beyond its image and its bind mounts.
//!
//! Gates and drives belong to the container. They last from task to task, so a guest that comes back from a checkpoint
//! is reconciled with them before it thaws. Volumes and the upper belong to the guest, and are rolled back with it.

mod config;
mod denials;
mod disks;
mod drives;
mod gates;
mod images;
mod staged;
mod upper_disk;

use smolder_config::Config;
use smolder_vm_snapshot::{SnapshotDir, StorageState};

use self::config::ConfigFile;
use self::denials::DenialLog;
use self::disks::Disks;
use self::drives::DriveSet;
pub(crate) use self::drives::OpenDrive;
use self::gates::AppliedGates;
pub(crate) use self::gates::{gate_message, host_rules, nearest_gate};
pub(crate) use self::images::verify_image;
use self::staged::StagedDirs;
use self::upper_disk::KeptDisk;
use crate::containers::Bundle;
use crate::error::Result;
use crate::spec::SandboxPlan;
use crate::status::StatusPublisher;

pub(crate) struct Storage {
    /// What the container is to have.
    pub config: ConfigFile,
    pub disks: Disks,
    pub drives: DriveSet,
    pub gates: AppliedGates,
    pub denials: DenialLog,
    pub staged: StagedDirs,
}

impl Storage {
    /// Reads the container's storage configuration, and opens its drives.
    pub async fn open(config: &Config, bundle: &Bundle, plan: &SandboxPlan) -> Result<Self> {
        let snapshot_dir = &bundle.rootfs.snapshot_dir;
        let namespace = &bundle.task.namespace;
        let annotations = &plan.settings.storage;
        let file = ConfigFile::load(snapshot_dir)?;
        let mut drives = Vec::new();
        for attachment in file.get().drives.as_ref().unwrap_or(&annotations.drives) {
            drives.push(OpenDrive::open(config, namespace, attachment.clone()).await?);
        }
        let kept_upper = KeptDisk::open(snapshot_dir, plan.vm_size.upper.is_on_disk)?;
        // The files of a container that is removed with its task, or whose snapshot is read-only, are not kept.
        let needs_files_later = !plan.container.ephemeral && bundle.rootfs.host_upper.is_some();
        let kept_upper = kept_upper.filter(|kept| needs_files_later || kept.exists());
        Ok(Self {
            config: file,
            disks: Disks::new(
                config,
                namespace,
                snapshot_dir,
                SnapshotDir(bundle.task_dir()),
                plan,
                kept_upper,
            ),
            drives: DriveSet::new(drives),
            gates: AppliedGates::default(),
            denials: DenialLog::new(),
            staged: StagedDirs::new(snapshot_dir, annotations.staged.clone(), config),
        })
    }

    /// Returns what the guest has now, for a snapshot to record.
    pub fn applied(&self) -> StorageState {
        StorageState {
            gates: self.gates.get().to_vec(),
            drives: self.drives.mounted().to_vec(),
            staged: self.staged.paths().to_vec(),
        }
    }

    /// Records what a guest from a snapshot has. Its staged directories are the container's, or it would not fit.
    pub fn set_applied(&mut self, state: StorageState) {
        self.gates.restore(state.gates);
        self.drives.restore(state.drives);
        self.disks.forget_grown_sizes();
    }

    /// Returns whether the guest has exactly the gates and the drives that the container is to have.
    pub fn is_reconciled(&self) -> bool {
        self.gates.are(&self.config.get().gates) && self.drives.is_reconciled()
    }

    pub fn publish(&self, status: &StatusPublisher) {
        status.update(|status| {
            status.gates = self.config.get().gates.iter().map(gate_message).collect();
            status.volumes = self.disks.volumes().to_vec();
            status.drives = self.drives.attachments();
            status.staged = self.staged.paths().to_vec();
        });
    }
}
