//! Loads the sandbox's snapshot, binds the frozen guest to the task, and lets it run.

use std::cell::Cell;
use std::rc::Rc;

use smolder_config::{Portion, VmSize};
use smolder_proto::request::Kind;
use smolder_proto::{Flush, Reattach, Request, Start, StreamBinding};
use smolder_vm_snapshot::SnapshotDir;

use super::install::{Identity, boot_mounts};
use crate::agent::Thaw;
use crate::backend::Restored;
use crate::containers::{Containers, SaveIf};
use crate::error::{Context, Error, Result, VmError};
use crate::microvm::resources::HostResources;
use crate::microvm::{changes, drives, gates, memory, saves};
use crate::shares::FileServer;
use crate::storage::verify_image;
use crate::task::{BoxFuture, blocking};
use crate::time::Timings;
use crate::vm::{RestoreOptions, Turn, Vm, VmDisks};

/// Starts the VM. Every error ends the VM again. The error is recoverable if the containers cannot have run yet.
pub async fn run(
    resources: &mut HostResources,
    containers: &Containers,
    identity: Identity,
    deferred: &mut Vec<Request>,
) -> Result<Restored<Vm>, VmError> {
    let mut timings = Timings::start();
    resources.fetch_offloaded().await?;
    let _turn = Turn::wait(&resources.spec.config, &resources.env.cancellation).await;
    timings.end_step("queue");
    let has_host_writes = match identity {
        Identity::Fresh { .. } => false,
        Identity::Same | Identity::Rebind { .. } => check_containers(resources, containers).await?,
    };
    // A rollback's Wake does not need the answer to its Reattach, so the two are sent together.
    let (identity, late_reattach) = match identity {
        Identity::Rebind { request, must_save: false } if request.keeps_network && !has_host_writes => {
            (Identity::Same, Some(request))
        }
        other => (other, None),
    };
    // If the guest cannot be given the host's writes, it is ended and goes back to its snapshot. It must therefore
    // send no packet until it has them.
    if has_host_writes {
        resources.network.set_link_up(false).await?;
    }
    let is_snapshot_spent = Rc::default();
    let frozen =
        load(resources, containers, &identity, has_host_writes, &is_snapshot_spent, &mut timings).await;
    // A failure to set the taps up again is only logged, because the guest may now have the only copy of the host's
    // writes.
    if has_host_writes && let Err(error) = resources.network.set_link_up(true).await {
        tracing::error!("{error}");
    }
    let mut vm =
        frozen.map_err(if is_snapshot_spent.get() { VmError::Fatal } else { VmError::Recoverable })?;
    resources.env.status.update(|status| {
        status.console = Some(vm.console());
        // The guest agent of release 0.1.0 makes no background saves.
        status.upper_sync = containers.sync_interval().filter(|_| resources.agent.speaks_version_6());
    });

    let running = match identity {
        Identity::Fresh { reset } => create_container(resources, containers, &vm, reset).await.map(|()| None),
        Identity::Same | Identity::Rebind { .. } => {
            let deferred = std::mem::take(deferred);
            reattach_and_resume(resources, containers, &vm, late_reattach, deferred, &mut timings).await
        }
    };
    match running {
        Ok(late) => {
            containers.living().for_each(|(_, container)| container.upper.expect_host_writes(false));
            resources.freshness.cover().await;
            vm.start_balloon(&resources.agent);
            Ok(Restored { guest: vm, timings, late })
        }
        Err(error) => {
            vm.end().await;
            Err(VmError::Fatal(error))
        }
    }
}

/// Verifies the containers' images, and returns whether the host has written files that the guest does not have.
async fn check_containers(resources: &HostResources, containers: &Containers) -> Result<bool> {
    let mut has_host_writes = false;
    for (_, container) in containers.living() {
        let disk = resources.snapshot.dir().image_disk(container.agent.container());
        verify_image(&resources.spec.config, &disk, &container.image.disk).await?;
        has_host_writes |= container.upper.has_host_writes().await?;
    }
    Ok(has_host_writes)
}

/// Returns the step that sets `is_spent` and invalidates the snapshot durably. That step must come before a spilled guest
/// runs, because any write to the spill file makes the snapshot stale.
fn spend_snapshot(snapshot: SnapshotDir, is_spent: Rc<Cell<bool>>) -> BoxFuture<Result<()>> {
    Box::pin(async move {
        is_spent.set(true);
        blocking(move || snapshot.invalidate().and_then(|()| snapshot.sync_dir()))
            .await
            .context("mark the snapshot as used")
    })
}

/// Returns a VM whose guest is bound to the task and is still frozen. If this sets `is_snapshot_spent`, the guest
/// cannot go back to its snapshot after a failure.
async fn load(
    resources: &mut HostResources,
    containers: &Containers,
    identity: &Identity,
    has_host_writes: bool,
    is_snapshot_spent: &Rc<Cell<bool>>,
    timings: &mut Timings,
) -> Result<Vm> {
    check_helpers(resources)?;
    let config = &resources.spec.config;
    let largest_upper =
        config.resize_upper(&resources.vm_size, Portion::Bytes(config.limits.disk_upper_size));
    resources.host.limit_for(&resources.vm_size, largest_upper.unwrap_or(resources.vm_size.upper)).await?;
    let spill = resources.spill_file();
    if let Some(bytes) = resources.spill_bytes() {
        spill.extend(bytes).context("make the spill file")?;
    }
    let spend = spill
        .is_used()
        .then(|| spend_snapshot(resources.snapshot.dir().clone(), Rc::clone(is_snapshot_spent)));
    let disks = VmDisks { writable: resources.storage.disks.paths(), spill };
    let options = RestoreOptions {
        rates: resources.spec.rates,
        before_running: spend,
        successor: Some(&mut resources.successor),
    };
    let vm =
        Vm::restore(&resources.snapshot, &disks, options, &resources.host, &resources.agent, timings).await?;
    let bound = async {
        check_helpers(resources)?;
        if let Identity::Rebind { request, must_save } = identity {
            reattach(resources, request.clone()).await?;
            if *must_save {
                saves::save_all(resources, containers, SaveIf::Always).await?;
            }
            timings.end_step("adopt");
        }
        if has_host_writes {
            import_host_writes(resources, containers, is_snapshot_spent.get()).await
        } else {
            Ok(())
        }
    };
    match bound.await {
        Ok(()) => Ok(vm),
        Err(error) => {
            vm.end().await;
            Err(error)
        }
    }
}

/// Fails if the placeholder process or the file server has died. The task is about to be ended then, and only a guest
/// that stays suspended keeps its snapshot.
fn check_helpers(resources: &HostResources) -> Result<()> {
    if resources.host.placeholder.is_alive() && resources.file_server.iter().all(FileServer::is_alive) {
        return Ok(());
    }
    Err(Error::Guest("one of its processes was killed on the host".into()))
}

async fn reattach(resources: &mut HostResources, request: Reattach) -> Result<()> {
    let keeps_network = request.keeps_network;
    resources.agent.execute(Kind::Reattach(request)).await?;
    if keeps_network { Ok(()) } else { rejoin_network(resources).await }
}

async fn rejoin_network(resources: &mut HostResources) -> Result<()> {
    let network = resources.network.rejoin().await?;
    resources.configure_guest_network(network).await
}

/// Gives the guest the files that were copied into its containers while it was suspended.
async fn import_host_writes(
    resources: &mut HostResources,
    containers: &Containers,
    is_snapshot_spent: bool,
) -> Result<()> {
    for (_, container) in containers.living() {
        if !container.upper.has_host_writes().await? {
            continue;
        }
        let is_on_disk = container.upper.size().is_on_disk;
        if is_on_disk {
            give_up_snapshot_for_disks(resources).await?;
        }
        match container.upper.import_host_writes(&container.agent).await {
            // The guest cannot go back to its snapshot, so it runs on. The files wait for its next start.
            Err(error) if is_on_disk || is_snapshot_spent => tracing::error!("{error}"),
            imported => imported?,
        }
        // The snapshot lacks the files, so no later task may continue it.
        resources.snapshot.invalidate()?;
    }
    Ok(())
}

/// Invalidates the snapshot durably, because the guest is about to write to its disks and the snapshot's memory would
/// then no longer fit them.
async fn give_up_snapshot_for_disks(resources: &mut HostResources) -> Result<()> {
    if resources.storage.disks.count() > 0 {
        resources.snapshot.invalidate()?;
        resources.snapshot.wait_for_invalidation().await?;
        resources.storage.disks.mark_own_volumes_used().await?;
        resources.storage.disks.keep_upper().await?;
    }
    Ok(())
}

/// Does what [`resume`] does, after sending `reattach`. The guest agent refuses to thaw if that request has failed.
async fn reattach_and_resume(
    resources: &mut HostResources,
    containers: &Containers,
    vm: &Vm,
    reattach: Option<Reattach>,
    deferred: Vec<Request>,
    timings: &mut Timings,
) -> Result<Option<Error>> {
    let Some(reattach) = reattach else { return resume(resources, containers, vm, deferred, timings).await };
    let reattached = resources.agent.execute(Kind::Reattach(reattach));
    // The guest agent of release 0.1.0 would thaw anyway.
    if !resources.agent.speaks_version_6() {
        reattached.await?;
        return resume(resources, containers, vm, deferred, timings).await;
    }
    let resumed = resume(resources, containers, vm, deferred, timings).await;
    reattached.await.and(resumed)
}

/// Lets a guest that has run before go on. Returns the error of a guest that is late to answer.
///
/// From here the containers may run and have effects outside the VM, so this task cannot go back to the snapshot.
/// The next task still can if the guest dies before it has answered, so the snapshot is invalidated only
/// afterwards.
async fn resume(
    resources: &mut HostResources,
    containers: &Containers,
    vm: &Vm,
    deferred: Vec<Request>,
    timings: &mut Timings,
) -> Result<Option<Error>> {
    resources.network.release_traffic().await;
    timings.end_step("network");
    let late = match thaw(resources, containers, deferred).await {
        Ok(()) => None,
        Err(error @ Error::Timeout(..)) => Some(error),
        Err(error) => return Err(error),
    };
    resources.snapshot.invalidate()?;
    timings.end_step("thaw");
    if let Err(error) = grow_filesystems(resources, vm).await {
        tracing::error!("{error}");
    }
    Ok(late)
}

async fn thaw(
    resources: &mut HostResources,
    containers: &Containers,
    mut deferred: Vec<Request>,
) -> Result<()> {
    give_up_snapshot_for_disks(resources).await?;
    if !resources.storage.is_reconciled() {
        let reconciled = async {
            resources.agent.wake(std::mem::take(&mut deferred), Thaw::Later).await?;
            drives::reconcile(resources, containers).await
        };
        // A timeout is fatal here like any other error, because the guest must never run without its gates.
        reconciled.await.map_err(|error| Error::Guest(error.to_string()))?;
    }
    if resources.storage.staged.has_applied(&resources.agent) {
        resources.agent.wake(std::mem::take(&mut deferred), Thaw::Later).await?;
        release_applied(resources).await;
    }
    resources.agent.wake(deferred, Thaw::Now).await
}

/// A failure is only logged. The applied files then stay the sandbox's own for now, which loses nothing.
async fn release_applied(resources: &HostResources) {
    if let Err(error) = changes::release_applied(resources).await {
        tracing::warn!("{error}");
    }
}

/// Creates the sandbox container in a template's guest. After a reset, the init process is also started.
async fn create_container(
    resources: &mut HostResources,
    containers: &Containers,
    vm: &Vm,
    reset: Option<StreamBinding>,
) -> Result<()> {
    resources.agent.wake(Vec::new(), Thaw::Now).await?;
    let VmSize { memory_mib, memory_range, .. } = resources.vm_size;
    if let Some(range) = memory_range.filter(|range| memory_mib > range.min_mib()) {
        resources.with_file_timeout(&resources.agent).execute(memory::request(range, memory_mib)).await?;
    }
    rejoin_network(resources).await?;
    resources.network.release_traffic().await;
    let container = containers.sandbox();
    container.mount_root().await?;
    resources.storage.staged.mount(container).await?;
    container.create_in_guest(boot_mounts(resources, container)?).await?;
    keep_new_upper(resources, containers).await?;
    release_applied(resources).await;
    if !containers.is_pod() && !resources.storage.config.get().gates.is_empty() {
        gates::apply(resources, containers).await?;
    }
    grow_filesystems(resources, vm).await?;
    let Some(streams) = reset else { return Ok(()) };
    resources.agent.execute(Kind::BindStreams(streams)).await?;
    resources.agent.release_streams();
    resources.rootfs_proxy.reconnect(&resources.agent);
    resources.agent.execute(Kind::Start(Start {})).await
}

/// Keeps a new upper disk, once the saved files that it was given are durable on it.
async fn keep_new_upper(resources: &HostResources, containers: &Containers) -> Result<()> {
    let upper = &containers.sandbox().upper;
    if upper.size().is_on_disk && upper.has_been_saved() && !upper.is_kept_on_disk() {
        resources.with_file_timeout(&resources.agent).execute(Kind::Flush(Flush {})).await?;
        resources.agent.wake(Vec::new(), Thaw::Now).await?;
    }
    resources.storage.disks.keep_upper().await
}

/// Has the guest use all the space that Firecracker knows its disks to have.
pub async fn grow_filesystems(resources: &mut HostResources, vm: &Vm) -> Result<()> {
    let agent = resources.with_file_timeout(&resources.agent);
    resources.storage.disks.grow_filesystems(&agent, vm.writable_disk_bytes()).await
}
