//! Runs a snapshot's guest only to read it, or to amend a new checkpoint.
//!
//! An inspection VM has a jail, a network namespace and a link of its own. Its containers stay frozen and its taps lead
//! nowhere, so nothing that the guest does can be seen from outside.

use std::io;
use std::path::Path;

use smolder_config::Timeouts;
use smolder_store::disk;
use smolder_vm_snapshot::{MIN_SPILL_BYTES, Manifest, SnapshotDir};

use super::resources::HostResources;
use crate::activity::Activity;
use crate::agent::AgentClient;
use crate::error::{Context, Result};
use crate::host::Host;
use crate::network::Network;
use crate::task::blocking;
use crate::time::Timings;
use crate::vm::{RestoreOptions, Snapshot, SnapshotContext, SpillFile, Vm, VmDisks};

/// Which of a sandbox's inspection jails is used. Each holds one VM at a time.
#[derive(Clone, Copy)]
pub enum InspectionJail {
    /// This jail is for transitions, of which only one runs at a time.
    Transition,
    /// This jail is for the job that reads a checkpoint's files.
    Checkpoint,
}

/// Which writable disks an inspection VM gets.
#[derive(Clone, Copy, PartialEq)]
pub enum InspectedDisks {
    /// The VM gets the snapshot's own disks, whose filesystems stay frozen, and a copy of the spill file.
    Original,
    /// The VM gets the snapshot's own disks and spill file, because the snapshot will be written anew from the VM.
    Amended,
    /// The VM gets a copy of the upper's disk or spill file, and empty disks for its volumes, which it never reads.
    Disposable { upper_is_on_disk: bool },
}

pub struct Inspection {
    jail: Host,
    vm: Vm,
    agent: AgentClient,
}

impl Inspection {
    pub async fn start(
        host: &Host,
        jail: InspectionJail,
        snapshot: &Snapshot,
        disks: InspectedDisks,
        timeouts: &Timeouts,
    ) -> Result<Self> {
        let jail = match jail {
            InspectionJail::Transition => host.for_inspection("transition").await?,
            InspectionJail::Checkpoint => host.for_inspection("checkpoint").await?,
        };
        let (agent, _events) = AgentClient::new(timeouts.guest.0, Activity::default());
        let restored = async {
            let manifest = snapshot.dir().manifest().context("read the snapshot")?;
            let source = snapshot.dir().clone();
            let scratch = jail.cleanup.dir.clone();
            let nics = manifest.nics;
            let disks = blocking(move || prepare_disks(&source, &manifest, disks, &scratch));
            let disks = disks.await.context("copy the guest's disks")?;
            Network::create_dummy_taps(&jail, nics).await?;
            Vm::restore(snapshot, &disks, RestoreOptions::default(), &jail, &agent, &mut Timings::start())
                .await
        };
        match restored.await {
            Ok(vm) => Ok(Self { jail, vm, agent }),
            Err(error) => {
                let _ = jail.close().await;
                Err(error)
            }
        }
    }

    /// Returns a client for the inspected guest's container 0.
    pub fn agent(&self) -> &AgentClient {
        &self.agent
    }

    /// Writes the pages that the inspection has changed to the diff file of `snapshot`, which the VM was started from.
    pub async fn write_snapshot(&mut self, snapshot: &mut Snapshot, timeouts: &Timeouts) -> Result<()> {
        let context =
            SnapshotContext { snapshot, host: &self.jail, agent: &self.agent, timeout: timeouts.snapshot.0 };
        self.vm.snapshot_frozen(context).await
    }

    /// Ends the VM and removes its jail, and then returns `result`.
    pub async fn end<T>(self, result: Result<T>) -> Result<T> {
        self.vm.end().await;
        if let Err(error) = self.jail.close().await {
            tracing::warn!("{error}");
        }
        result
    }
}

fn prepare_disks(
    snapshot: &SnapshotDir,
    manifest: &Manifest,
    disks: InspectedDisks,
    scratch: &Path,
) -> io::Result<VmDisks> {
    let prepare = |index| {
        let original = snapshot.writable_disk(index);
        let InspectedDisks::Disposable { upper_is_on_disk } = disks else { return Ok(original) };
        let substitute = SnapshotDir(scratch.into()).writable_disk(index);
        if index == 0 && upper_is_on_disk {
            disk::copy(&original, &substitute)?;
        } else {
            disk::create(&substitute, disk::MAX_BYTES)?;
        }
        Ok(substitute)
    };
    let mut spill = SpillFile::of(snapshot);
    if disks != InspectedDisks::Amended {
        let copy = SpillFile::of(&SnapshotDir(scratch.into()));
        spill.copy_to(&copy)?;
        spill = copy;
    }
    if manifest.has_spill_file {
        spill.extend(MIN_SPILL_BYTES)?;
    }
    Ok(VmDisks { writable: (0..manifest.writable_disks).map(prepare).collect::<io::Result<_>>()?, spill })
}

/// Lets `read` ask the sandbox's own suspended guest. `read` must not write to the guest's files.
pub async fn inspect_suspended<T>(
    resources: &HostResources,
    read: impl AsyncFnOnce(&AgentClient) -> Result<T>,
) -> Result<T> {
    inspect_suspended_with(resources, InspectedDisks::Original, read).await
}

/// Lets `work` use a VM of the sandbox's own suspended guest, with these disks. The snapshot's memory is not changed.
pub async fn inspect_suspended_with<T>(
    resources: &HostResources,
    disks: InspectedDisks,
    work: impl AsyncFnOnce(&AgentClient) -> Result<T>,
) -> Result<T> {
    let HostResources { host, snapshot, spec, .. } = resources;
    snapshot.offloader().fetch().await?;
    let inspection =
        Inspection::start(host, InspectionJail::Transition, snapshot, disks, &spec.config.timeouts).await?;
    let result = work(inspection.agent()).await;
    let result = inspection.end(result).await;
    // This takes the pages that the inspection has read out of the page cache again.
    snapshot.compact().await;
    result
}
