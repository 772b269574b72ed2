//! Puts the snapshot that a guest is to be restored from in the sandbox's directory, and brings what the host holds for
//! the guest into line with that snapshot.

use smolder_config::VmSize;
use smolder_proto::request::Kind;
use smolder_proto::{Mount, Reattach, Request, Resize, StreamBinding};
use smolder_vm_snapshot::{Guest, GuestMetadata};

use super::plan::{RestoreKind, Rollback};
use crate::agent::Positions;
use crate::backend::RestorePlan;
use crate::containers::{Container, Containers, sync_millis};
use crate::error::{Context, Result};
use crate::microvm::resources::HostResources;
use crate::microvm::shares::{self, start_file_server};
use crate::microvm::source::CheckpointSource;
use crate::microvm::{memory, metadata};
use crate::spec;
use crate::vm::template;

/// How a restored guest is bound to the task.
pub enum Identity {
    /// The guest was suspended by this task, and needs no binding.
    Same,
    /// The guest was frozen under another task, or at an earlier time. The request gives it the task's processes,
    /// streams and hostname.
    Rebind {
        request: Reattach,
        /// Whether the files must be saved before the guest runs, because there would be no other way back to them.
        must_save: bool,
    },
    /// The guest is a template, in which the container has yet to be created. For a reset, the new init process takes
    /// over the streams of the old one.
    Fresh { reset: Option<StreamBinding> },
}

/// Installs the snapshot for `plan`. Requests that the guest must carry out before it thaws are added to `deferred`.
pub async fn install(
    resources: &mut HostResources,
    containers: &mut Containers,
    plan: RestorePlan<HostResources>,
    mut positions: Positions,
    deferred: &mut Vec<Request>,
) -> Result<Identity> {
    if !matches!(plan, RestorePlan::Wake) {
        containers.sandbox().upper.journal_state().forget_guest();
    }
    // After a crash, a clone that was never saved normally starts from its checkpoint again. Two kinds of clone cannot,
    // and so are saved at once: one with volumes, which would lose what it wrote to them, and one from a checkpoint of
    // containerd's, which Smolder cannot find again. The journals of a resumed pod are also updated at once, because its state is
    // about to be spent.
    let must_save = matches!(plan, RestorePlan::Clone)
        && (!resources.storage.disks.volumes().is_empty() || resources.history.checkpoint().is_empty());
    let needs_save = matches!(plan, RestorePlan::Rollback(_));
    let init = containers.sandbox().processes.init().guest_id();
    let mut bind = |(process, renumbered): (u32, u32)| StreamBinding {
        process,
        renumbered,
        streams: positions.remove(&renumbered).unwrap_or_default(),
    };
    // The snapshot of a recovered or cloned guest is already in place. It was installed during Create, so that a
    // failure would fail that call.
    let (kind, processes) = match plan {
        RestorePlan::Wake => return Ok(Identity::Same),
        RestorePlan::Boot => {
            link_template(resources, containers).await?;
            return Ok(Identity::Fresh { reset: None });
        }
        RestorePlan::Reset => {
            install_reset(resources, containers).await?;
            return Ok(Identity::Fresh { reset: Some(bind((init, init))) });
        }
        RestorePlan::Recover => (RestoreKind::Recover, vec![(init, init)]),
        RestorePlan::Clone => (RestoreKind::Clone, vec![(init, init)]),
        RestorePlan::Rollback(rollback) => {
            (rollback.kind, install_checkpoint(resources, containers, *rollback).await?)
        }
    };
    if kind != RestoreKind::Recover {
        deferred.extend(grow_for_limits(resources, containers));
        memory::store_size(resources).await?;
        deferred.extend(reapply_limits(containers.workload_or_sandbox()));
    }
    let mut processes: Vec<_> = processes.into_iter().map(bind).collect();
    if let Some(resume) = &mut resources.resume {
        processes.extend(resume.held.rebind(&resources.agent, deferred)?);
    }
    let request = Reattach {
        processes,
        sync_millis: containers.sandbox().upper.sync_millis(),
        pod_sync_millis: sync_millis(containers.pod_sync_interval()),
        room_bytes: containers.sandbox().upper.room_bytes(),
        needs_save,
        keeps_network: kind == RestoreKind::Rollback,
        hostname: if kind == RestoreKind::Clone {
            resources.spec.clone_hostname.clone()
        } else {
            String::new()
        },
    };
    Ok(Identity::Rebind { request, must_save })
}

/// Prepares the host's side of a new guest's mounts.
pub async fn prepare_mounts(resources: &mut HostResources, containers: &Containers) -> Result<()> {
    resources.storage.drives.mount_all_at_boot(resources.bind_mounts.len());
    // Two mounts on one path are refused here, before anything is made.
    boot_mounts(resources, containers.sandbox())?;
    let storage = &mut resources.storage;
    storage.disks.prepare_upper(resources.vm_size.upper).await?;
    storage.staged.record_baseline(&mut storage.config, containers.sandbox()).await?;
    start_file_server(resources, containers, shares::Guest::New).await
}

/// Returns the mounts with which the guest creates a container: those of its spec, and its drives.
pub fn boot_mounts(resources: &HostResources, container: &Container) -> Result<Vec<Mount>> {
    let mut mounts = container.boot.container.mounts.clone();
    if resources.spec.is_pod && container.agent.container() == 0 {
        return Ok(mounts);
    }
    for (share, drive) in resources.storage.drives.mounted() {
        spec::storage::insert(&mut mounts, spec::storage::drive_mount(*share, drive))?;
    }
    Ok(mounts)
}

async fn link_template(resources: &HostResources, containers: &Containers) -> Result<()> {
    let image_disk = &containers.sandbox().boot.image_disk;
    let template = template::link(
        &resources.spec.config,
        &resources.vm_size,
        resources.devices(),
        image_disk,
        &resources.host,
    );
    if let Some(template) = template.await? {
        resources.snapshot.set_origin(&template);
    }
    Ok(())
}

async fn install_reset(resources: &mut HostResources, containers: &mut Containers) -> Result<()> {
    // A template may have to be booted, which needs the old VMM's taps.
    resources.successor.await_predecessor(&resources.host).await;
    let container = containers.sandbox_mut();
    resources.agent.hold_streams(container.processes.init().guest_id());
    resources.snapshot.discard().await?;
    resources.spill_file().remove().context("remove the spill file")?;
    container.upper.discard_all().await?;
    resources.storage.disks.discard_upper().await?;
    container.processes.stop_execs_except(&[]).await;
    container.privileges.reset();
    let bind_mounts = container.shares.iter().map(|(_, share)| share.destination.clone()).collect();
    metadata::load(resources, GuestMetadata { bind_mounts, ..GuestMetadata::default() }, String::new());
    prepare_mounts(resources, containers).await?;
    link_template(resources, containers).await
}

/// Returns the processes that go on, each as its ID in the checkpoint's guest and its ID in this task.
async fn install_checkpoint(
    resources: &mut HostResources,
    containers: &mut Containers,
    Rollback { source, kind, workload, shares }: Rollback,
) -> Result<Vec<(u32, u32)>> {
    containers[&workload].shares = shares;
    resources.snapshot.link_from(&source.checkpoint, source.pager.clone()).await?;
    resources.spill_file().install_replacement().context("put the checkpoint's spill file in place")?;
    let storage = &mut resources.storage;
    storage.disks.install_replacements().await?;
    if !storage.staged.paths().is_empty() {
        storage
            .staged
            .inherit_baseline(&mut storage.config, &containers[&workload], &source.checkpoint.files)
            .await?;
        if containers.is_pod() {
            storage.staged.keep_for_pod(&containers[&workload]);
        }
    }
    let CheckpointSource { name, record, manifest, checkpoint, .. } = source;
    drop(checkpoint);

    let vm_size = record.vm_size(&manifest);
    resources.set_vm_size(containers, vm_size);
    // A size that `smolder resize` has stored goes back to the size that the checkpoint had.
    resources
        .storage
        .config
        .update(|config| config.upper_bytes = config.upper_bytes.and(Some(vm_size.upper.size.0)))
        .await?;
    containers[&workload]
        .privileges
        .inherit(record.metadata.security.privileges.clone(), &record.guest.users);
    metadata::load(resources, record.metadata, name);
    resources.rootfs_proxy.reconnect(&resources.agent);

    let sandbox_init = containers.sandbox().processes.init();
    sandbox_init.set_guest_pid(record.guest.init_guest_pid);
    let mut processes = vec![(sandbox_init.guest_id(), sandbox_init.guest_id())];
    processes.extend(rebind_processes(&mut containers[&workload], record.guest, kind).await);
    // A container that has yet to start is a pod's clone, which can be refused.
    let has_run = containers[&workload].processes.init().is_running();
    let guest = if has_run { shares::Guest::RolledBack } else { shares::Guest::Restored };
    start_file_server(resources, containers, guest).await?;
    Ok(processes)
}

/// Matches a container's processes with those of a checkpoint's guest, and stops the execs that this guest lacks.
async fn rebind_processes(container: &mut Container, guest: Guest, kind: RestoreKind) -> Vec<(u32, u32)> {
    let mut processes = Vec::new();
    if let Some(recorded) = guest.pod_container {
        container.agent = container.agent.for_container(recorded.number);
        container.processes.init().set_guest_pid(recorded.init_guest_pid);
        processes.push((recorded.init_process_id, container.processes.init().guest_id()));
    }
    // Another task's execs mean nothing to this task, even if their IDs are the same.
    let kept = if kind == RestoreKind::Rollback { guest.running } else { Vec::new() };
    container.processes.stop_execs_except(&kept).await;
    let running = container.processes.running().map(|process| process.guest_id());
    processes.extend(running.filter(|id| kept.contains(id)).map(|id| (id, id)));
    processes
}

/// If a checkpoint's guest can grow, returns the request that gives it its recorded size, or a larger one that the task's limits need.
///
/// A guest that was paused at its checkpoint may have yet to grow to the recorded size.
fn grow_for_limits(resources: &mut HostResources, containers: &mut Containers) -> Option<Request> {
    let recorded = resources.vm_size;
    let range = recorded.memory_range?;
    let needed =
        memory::size_for_limits(&recorded, memory::total_limits(containers), memory::pod_ceiling(resources));
    let memory_mib = needed.memory_mib.max(recorded.memory_mib);
    resources.set_vm_size(containers, VmSize { memory_mib, ..recorded });
    Some(resources.agent.address(memory::request(range, memory_mib)))
}

/// Returns the requests that give a checkpoint's guest the task's limits and terminal sizes, which are not rolled back.
fn reapply_limits(container: &Container) -> Vec<Request> {
    let processes = container.processes.running().chain([container.processes.init()]);
    let resizes = processes.filter_map(|process| {
        let size = process.spec().terminal.filter(|size| size.columns > 0)?;
        Some(Kind::Resize(Resize { process: process.guest_id(), ..size }))
    });
    let limits = Kind::Update(container.limits.for_restored_guest());
    resizes.chain([limits]).map(|kind| container.agent.address(kind)).collect()
}
