//! Decides whether a snapshot fits a sandbox. This module has no side effects.

use std::path::PathBuf;

use smolder_config::VmSize;
use smolder_vm_snapshot::{Manifest, Record};

use crate::containers::{Container, Containers};
use crate::error::{Error, Result};
use crate::id::ContainerId;
use crate::microvm::metadata::allowed_by_specs;
use crate::microvm::resources::HostResources;
use crate::microvm::shares::fixed_shares;
use crate::microvm::source::CheckpointSource;
use crate::request::RollbackReport;
use crate::spec::Share;
use crate::status::ProcessState;

/// How a guest from a snapshot relates to the task that takes it over.
#[derive(Clone, Copy, PartialEq)]
pub enum RestoreKind {
    /// The guest is this task's own, as of an earlier time.
    Rollback,
    /// The guest was suspended under the container's previous task.
    Recover,
    /// The guest ran under any other task.
    Clone,
}

/// A rollback that has passed every check.
pub(crate) struct Rollback {
    pub(in crate::microvm) source: CheckpointSource,
    pub(super) kind: RestoreKind,
    /// The container that is rolled back.
    pub(super) workload: ContainerId,
    /// That container's shares, under the numbers that the checkpoint's guest has for them.
    pub(super) shares: Vec<(usize, Share)>,
}

/// Checks that the running task can go on from `source`.
pub fn plan_rollback(
    resources: &HostResources,
    containers: &Containers,
    source: CheckpointSource,
) -> Result<Rollback> {
    let (id, workload) = containers.workload()?;
    let kind = restore_kind(resources, containers, workload, &source)?;
    check_disks(resources, &source)?;
    if source.record.metadata.storage.staged != resources.storage.staged.paths() {
        return Err(source.incompatible("it has other staged directories"));
    }
    let shares = match &source.record.guest.pod_container {
        Some(recorded) => renumber_shares(&workload.shares, &recorded.shares)
            .ok_or_else(|| source.incompatible("it has one volume where this container has two"))?,
        None => workload.shares.clone(),
    };
    Ok(Rollback { source, kind, workload: id.clone(), shares })
}

/// Lists what `rollback` will and will not take back.
pub fn report(resources: &HostResources, rollback: &Rollback) -> RollbackReport {
    let storage = &resources.storage;
    let bind_mounts = rollback.shares.iter().map(|(_, share)| share.destination.clone());
    let unstaged = bind_mounts.filter(|path| !storage.staged.paths().contains(path));
    let drives = storage.drives.attachments().into_iter().map(|drive| drive.path);
    let writable_volumes = storage.disks.volumes().iter().filter(|volume| !volume.readonly);
    RollbackReport {
        bind_mounts: unstaged.chain(drives).map(|path| path.to_string_lossy().into()).collect(),
        volumes: writable_volumes.map(|volume| volume.name.to_string()).collect(),
    }
}

fn restore_kind(
    resources: &HostResources,
    containers: &Containers,
    workload: &Container,
    source: &CheckpointSource,
) -> Result<RestoreKind> {
    let init = workload.processes.init();
    if !init.is_running() && init.state() != ProcessState::Created {
        return Err(Error::finished());
    }
    let guest = &source.record.guest;
    let needed = source.record.vm_size(&source.manifest);
    let present = resources.vm_size;
    // A pod's cgroup on the host has room only for the guest's present size.
    if containers.is_pod() && needed.memory_range.is_some() && needed.memory_mib > present.memory_mib {
        return Err(source.incompatible(format_args!(
            "its guest has {} MiB, so raise the pod's memory limits first",
            needed.memory_mib
        )));
    }
    let is_same_container =
        guest.pod_container.as_ref().is_none_or(|recorded| recorded.init_process_id == init.guest_id());
    if guest.task == resources.history.task() && is_same_container {
        return Ok(RestoreKind::Rollback);
    }
    check_container(containers, workload, source)?;
    check_nics(resources, &source.manifest).map_err(|error| source.incompatible(error))?;
    check_size(resources.vm_size, source).map(|()| RestoreKind::Clone)
}

/// Checks that the checkpoint's guest is no larger than `present`, the size that the sandbox may have.
pub fn check_size(present: VmSize, source: &CheckpointSource) -> Result<()> {
    let needed = source.record.vm_size(&source.manifest);
    if needed.cpus > present.cpus
        || needed.memory_mib > present.memory_mib
        || needed.max_memory_mib() > present.max_memory_mib()
        || needed.upper.size > present.upper.size
    {
        return Err(source.incompatible(format_args!(
            "its guest has {} vCPUs, {} and an upper of {}, and this one only {}, {} and {}",
            needed.cpus,
            describe_memory(&needed),
            needed.upper.size,
            present.cpus,
            describe_memory(&present),
            present.upper.size
        )));
    }
    Ok(())
}

fn describe_memory(size: &VmSize) -> String {
    let growth = size.memory_range.map(|range| format!(" that can grow to {} MiB", range.max_mib()));
    format!("{} MiB{}", size.memory_mib, growth.unwrap_or_default())
}

/// Checks that `workload` may go on from a checkpoint of another container: it must have the same image and bind
/// mounts, and its spec must allow all that the checkpoint's processes have.
pub fn check_container(
    containers: &Containers,
    workload: &Container,
    source: &CheckpointSource,
) -> Result<()> {
    let Record { image, guest, .. } = &source.record;
    if guest.pod_state.is_some() {
        return Err(source.incompatible("it is a pod state, which only smolder.resume continues"));
    }
    if guest.pod_container.is_some() != containers.is_pod() {
        return Err(source.incompatible("a pod's checkpoints are for pods, and only those are"));
    }
    if image.disk != workload.image.disk {
        return Err(source.incompatible(format_args!("it is of another image, {:.200?}", image.reference)));
    }
    check_security_and_mounts(containers, workload, source)
}

/// Checks that `workload` has the checkpoint's bind mounts, and that its spec allows all that the checkpoint's processes have.
pub fn check_security_and_mounts(
    containers: &Containers,
    workload: &Container,
    source: &CheckpointSource,
) -> Result<()> {
    let metadata = &source.record.metadata;
    let incompatibilities = metadata.security.incompatibilities(&allowed_by_specs(containers, workload));
    if !incompatibilities.is_empty() {
        return Err(source.incompatible(incompatibilities.join("; ")));
    }
    fixed_shares(containers, &metadata.bind_mounts).map(drop).map_err(|error| source.incompatible(error))
}

pub fn check_nics(resources: &HostResources, manifest: &Manifest) -> Result<()> {
    match (manifest.nics, resources.network.nic_count()) {
        (then, now) if then == now => Ok(()),
        (then, now) => Err(Error::Invalid(format!("it was on {then} networks, and is now on {now}"))),
    }
}

/// Checks the checkpoint's writable disks. Only a forged checkpoint can pass the other checks and fail this one.
pub fn check_disks(resources: &HostResources, source: &CheckpointSource) -> Result<()> {
    if resources.storage.disks.match_snapshot(&source.manifest, source.record.guest.upper_is_on_disk) {
        Ok(())
    } else {
        Err(source.incompatible("it has other disks"))
    }
}

/// Gives a pod container's shares the numbers that a checkpoint's guest has for their destinations. Returns `None` if a
/// destination is missing, or if that guest has one share for two destinations whose sources now differ.
pub fn renumber_shares(
    shares: &[(usize, Share)],
    recorded: &[(PathBuf, usize)],
) -> Option<Vec<(usize, Share)>> {
    let mut renumbered: Vec<(usize, Share)> = Vec::new();
    for (destination, number) in recorded {
        let (_, share) = shares.iter().find(|(_, share)| share.destination == *destination)?;
        let differs = |other: &Share| other.source != share.source || other.readonly != share.readonly;
        if renumbered.iter().any(|(other_number, other)| other_number == number && differs(other)) {
            return None;
        }
        renumbered.push((*number, share.clone()));
    }
    Some(renumbered)
}
