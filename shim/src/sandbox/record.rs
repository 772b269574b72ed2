//! What a sleeping sandbox leaves for a later shim, and how that one takes it over.
//!
//! A task does not outlive its shim or its host. Its snapshot does, and the container's next task
//! continues it: Create checks it, and Start restores it with that task's streams and network.

use std::fs::{self, File};
use std::path::Path;

use serde::{Deserialize, Serialize};
use smolder_config::{Size, Upper, VmSize};
use smolder_vm_snapshot::GuestMetadata;
use smolder_vm_snapshot::files::SHARES;

use super::checkpoints::Kin;
use super::owner::{Machine, Sandbox};
use super::{OWN, Phase};
use crate::activity::WakeReason;
use crate::error::{Context, Error, Result, blocking};
use crate::host::ignore_not_found;
use crate::shares::FileServer;

#[derive(Serialize, Deserialize)]
enum Format {
    #[serde(rename = "smolder-sleep-1")]
    V1,
}

#[derive(Serialize, Deserialize)]
pub struct Record {
    format: Format,
    first_guest_pid: u32,
    last_process_id: u32,
    upper_bytes: u64,
    upper_inodes: u64,
    #[serde(default)]
    upper_is_on_disk: bool,
    deadline_unix_millis: Option<u64>,
    #[serde(default)]
    heritage: Option<GuestMetadata>,
    #[serde(default)]
    checkpoint: String,
}

/// Saves the file server's state in `folder`, durably. The guest must be frozen.
pub async fn store_shares(shares: Option<&mut FileServer>, folder: &Path) -> Result<()> {
    let Some(shares) = shares else { return Ok(()) };
    // A save that was given up on may still write to the last file, and a checkpoint may have it.
    let path = folder.join(SHARES);
    let created = ignore_not_found(fs::remove_file(&path)).and_then(|()| File::create_new(&path));
    shares.save(created.context("save the state of the bind mounts")?).await?;
    blocking(move || File::open(path)?.sync_all()).await.context("save the state of the bind mounts")
}

impl Record {
    /// Returns its bytes, once what goes with it is durable.
    pub async fn store(self, shares: Option<&mut FileServer>, folder: &Path) -> Result<Vec<u8>> {
        store_shares(shares, folder).await?;
        serde_json::to_vec(&self).context("describe the snapshot")
    }
}

impl Sandbox {
    /// A pod has none: kubelet never starts a sandbox twice.
    pub fn record(&self) -> Option<Record> {
        let description = &self.published.borrow().description;
        (!self.is_pod).then(|| Record {
            format: Format::V1,
            first_guest_pid: self.containers[OWN].processes.first().guest_pid(),
            last_process_id: self.link.last_process_id(),
            upper_bytes: self.vm_size.upper.size.0,
            upper_inodes: self.vm_size.upper.inodes,
            upper_is_on_disk: self.vm_size.upper.is_on_disk,
            deadline_unix_millis: description.deadline_unix_millis,
            heritage: Some(self.heritage()),
            checkpoint: description.checkpoint.clone(),
        })
    }

    /// In place of a boot. Returns the first process's PID in the guest.
    pub async fn take_over(&mut self) -> Result<u32> {
        let folder = self.host.cleanup.dir.clone();
        let kept = |error: Error| {
            Error::Guest(format!(
                "cannot continue the container where it slept: {error}; its snapshot is kept, and if you move {} \
                 away the container starts afresh",
                folder.display()
            ))
        };
        self.snapshot.verify().await.map_err(kept)?;
        let files = &self.snapshot.files;
        let stored = files.manifest().and_then(|manifest| Ok((manifest, files.suspend_record::<Record>()?)));
        let (manifest, record) = stored.context("read the snapshot").map_err(kept)?;
        if let Some(heritage) = record.heritage {
            self.container(OWN).further_powers.clone_from(&heritage.security.privileges);
            self.descend_from(heritage, record.checkpoint);
        }
        if !self.has_disks_like(&manifest, record.upper_is_on_disk) {
            return Err(kept(Error::invalid("it had other volumes, or another kind of upper")));
        }
        self.hold_volumes().await.map_err(kept)?;
        self.share(true).await.map_err(kept)?;
        self.connect().await?;
        self.check_cards(&manifest).map_err(kept)?;

        let upper =
            Upper { size: Size(record.upper_bytes), inodes: record.upper_inodes, ..self.vm_size.upper };
        self.set_vm_size(VmSize { cpus: manifest.cpus, memory_mib: manifest.memory_mib, upper });
        self.link.continue_after(record.last_process_id);
        self.describe(|description| description.deadline_unix_millis = record.deadline_unix_millis);
        self.machine = Machine::asleep();
        Ok(record.first_guest_pid)
    }

    pub fn check_cards(&self, manifest: &smolder_vm_snapshot::Manifest) -> Result<()> {
        match (manifest.nics, self.network.nic_count()) {
            (then, now) if then == now => Ok(()),
            (then, now) => Err(Error::Invalid(format!("it was on {then} networks, and is now on {now}"))),
        }
    }

    /// Starts a task whose guest slept under an earlier one, or is a checkpoint's.
    pub async fn continue_stored(&mut self) -> Result<()> {
        let first = self.containers[OWN].processes.first().spec.id;
        let kin = if self.host.cleanup.has_suspended_vm() { Kin::Sleeper } else { Kin::Stranger };
        let positions = self.link.cut().await;
        self.expect_adoption(kin, &[(first, first)], positions);
        let woken = self.wake(WakeReason::Start).await;
        // The next task can try again. This one's streams and network are half taken over.
        if let (Err(error), Phase::Stored) = (&woken, self.phase()) {
            self.lose(&error.to_string()).await;
        }
        woken
    }
}
