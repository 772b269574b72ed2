//! Changes a container's resource limits and the size of its upper, and has a guest that can grow follow those limits.

use oci_spec::runtime::LinuxResources;
use smolder_config::{MIB, Size, VmSize};
use smolder_proto::Root;
use smolder_proto::request::Kind;

use super::memory;
use super::pod::apply_host_limits;
use super::resources::HostResources;
use super::restore::run::grow_filesystems;
use crate::backend::{GuestRef, Resized};
use crate::containers::{Container, Containers};
use crate::error::{Error, Result};
use crate::id::ContainerId;
use crate::request::NewSizes;
use crate::spec::{self, Resources, scratch};
use crate::vm::{Vm, spill_bytes};

pub async fn update(
    resources: &mut HostResources,
    containers: &mut Containers,
    id: &ContainerId,
    mut guest: GuestRef<'_, HostResources>,
    requested: &LinuxResources,
) -> Result<Resized> {
    let mut update = spec::resources(requested, containers[id].limits.bandwidth())?;
    if *id != ContainerId::Sandbox {
        update = update.for_pod_container();
    }
    // nerdctl sends unchanged limits again with each update, so only a different value is refused.
    if update.disk_rates.has_limit() && update.disk_rates != resources.spec.rates.disks {
        return Err(Error::Unsupported("changing the block I/O limits of a task that exists".into()));
    }
    let pending_ceiling = resources.pending_ceiling.after(
        memory::pod_ceiling(resources),
        containers[id].limits.memory(),
        update.memory,
    );
    let ceiling = pending_ceiling.get();
    let mut vm_size = size_after(&resources.vm_size, containers, id, &update, ceiling);
    if guest.running().is_none() {
        vm_size.memory_mib = vm_size.memory_mib.max(resources.vm_size.memory_mib);
    }
    check_fits(&vm_size, containers, id, &update)?;
    if lowers_limit(containers, id, &update) {
        check_ceiling(resources, &vm_size, ceiling)?;
    }
    follow_limits(resources, containers, &mut guest, vm_size, ceiling).await?;
    containers[id].limits.update_host(&update);
    if *id == ContainerId::Sandbox {
        resources.host.cleanup.cgroup.limit(&update.host)?;
    } else {
        let living = containers.living_pod_containers().map(|(_, container)| container).collect();
        apply_host_limits(resources, living, guest.running().map(|vm| &*vm))?;
    }
    guest.execute(&containers[id].agent, Kind::Update(update.guest.clone())).await?;
    containers[id].limits.update_guest(&update);
    resources.pending_ceiling = pending_ceiling;
    Ok(if guest.running().is_some_and(|vm| vm.has_shrunk()) { Resized::NeedsRestore } else { Resized::Done })
}

fn lowers_limit(containers: &Containers, id: &ContainerId, update: &Resources) -> bool {
    containers[id].limits.memory().zip(update.memory).is_some_and(|(old, new)| new < old)
}

/// Returns the size that the guest is to have after the update. A higher limit never shrinks it, and a lower limit never grows it.
fn size_after(
    present: &VmSize,
    containers: &Containers,
    id: &ContainerId,
    update: &Resources,
    ceiling: Option<u64>,
) -> VmSize {
    let old = containers[id].limits.memory();
    let Some(new) = update.memory.filter(|&new| Some(new) != old) else { return *present };
    let limits = memory::total_limits(containers).saturating_sub(old.unwrap_or(0)).saturating_add(new);
    let needed = memory::size_for_limits(present, limits, ceiling);
    let is_smaller = needed.memory_mib < present.memory_mib;
    if is_smaller == lowers_limit(containers, id, update) { needed } else { *present }
}

/// Gives the guest the size for its new limits. A guest that has too much in use to shrink keeps its size, unless it would then exceed
/// the `ceiling` of its pod.
async fn follow_limits(
    resources: &mut HostResources,
    containers: &mut Containers,
    guest: &mut GuestRef<'_, HostResources>,
    vm_size: VmSize,
    ceiling: Option<u64>,
) -> Result<()> {
    if vm_size == resources.vm_size {
        return Ok(());
    }
    match memory::set_size(resources, containers, guest, vm_size.memory_mib).await {
        Err(error @ Error::Invalid(_)) if ceiling.is_none() => tracing::warn!("{error}"),
        resized => resized?,
    }
    memory::store_size(resources).await
}

/// A limit that grows must fit the guest by itself, and together with the limits of the pod's other containers.
fn check_fits(vm_size: &VmSize, containers: &Containers, id: &ContainerId, update: &Resources) -> Result<()> {
    let present = &containers[id].limits;
    let if_grown = |new: Option<u64>, old: Option<u64>| new.filter(|_| old.is_none() || new > old);
    let millicpus = if_grown(update.bandwidth.millicpus(), present.bandwidth().millicpus());
    let memory = if_grown(update.memory, present.memory());
    let others = || {
        let others = containers
            .living_pod_containers()
            .filter(|(other, _)| *id != ContainerId::Sandbox && *other != id);
        others.map(|(_, other)| &other.limits)
    };
    let all_millicpus = millicpus
        .map(|own| others().filter_map(|other| other.bandwidth().millicpus()).fold(own, u64::saturating_add));
    let all_memory =
        memory.map(|own| others().filter_map(|other| other.memory()).fold(own, u64::saturating_add));
    // A pod's guest that can grow does so by as much as its limits, so only their sum is checked.
    let follows_limits = vm_size.memory_range.is_some() && *id != ContainerId::Sandbox;
    // The sum is compared with all of the guest's memory, and not only with the part that is meant for containers.
    // A pod's guest is sized for that sum, but leaves less for its kernel than the guest of a single container
    // does.
    if all_millicpus > Some(u64::from(vm_size.cpus) * 1000)
        || (!follows_limits && memory.map(Size) > Some(vm_size.container_memory()))
        || all_memory > Some(u64::from(vm_size.memory_mib) * MIB)
    {
        return Err(Error::Invalid(format!(
            "this guest has room for {} CPUs and {}, and cannot grow beyond that; \
             create the container with smolder.cpus or smolder.memory.max to leave room",
            vm_size.cpus,
            vm_size.container_memory()
        )));
    }
    Ok(())
}

/// Fails if the host would kill a guest of this size once kubelet has lowered the limit of the pod's cgroup to `ceiling`.
fn check_ceiling(resources: &HostResources, vm_size: &VmSize, ceiling: Option<u64>) -> Result<()> {
    if ceiling.is_some_and(|ceiling| ceiling < needed_ceiling(resources, vm_size)) {
        return Err(Error::Invalid(format!(
            "this pod's guest cannot shrink below {}, so the lower memory limit needs a new pod",
            Size(u64::from(vm_size.memory_mib) * MIB)
        )));
    }
    Ok(())
}

/// Makes the guest and the pod's cgroup fit each other before `new` joins the pod. Kubelet changes the cgroup's limit without asking when
/// it restarts a container to resize it.
///
/// The guest grows if it can. If the cgroup's limit has become too low for the guest, it is raised again, and the container's new limit
/// holds only in the guest.
pub async fn fit_new_container(
    resources: &mut HostResources,
    containers: &mut Containers,
    vm: &mut Vm,
    new: &Container,
) -> Result<()> {
    let ceiling = memory::pod_ceiling(resources);
    let limits = memory::total_limits(containers).saturating_add(new.limits.memory().unwrap_or(0));
    let needed_mib = memory::size_for_limits(&resources.vm_size, limits, ceiling).memory_mib;
    if needed_mib > resources.vm_size.memory_mib {
        memory::set_size(resources, containers, &mut GuestRef::Running(vm), needed_mib).await?;
    }
    let needed = needed_ceiling(resources, &resources.vm_size);
    if ceiling.is_some_and(|ceiling| ceiling < needed) {
        tracing::warn!(
            "the guest keeps its size, so the pod's cgroup keeps a memory limit of {needed} bytes"
        );
        resources.host.cleanup.cgroup.set_memory_ceiling(needed).await?;
    }
    Ok(())
}

/// Returns the memory limit that the pod's cgroup must keep. Unless the guest has grown, that is never more than kubelet first gave it.
fn needed_ceiling(resources: &HostResources, vm_size: &VmSize) -> u64 {
    let has_grown = vm_size.memory_mib > vm_size.first_memory_mib();
    vm_size.min_ceiling().min(resources.spec.first_memory_ceiling.filter(|_| !has_grown).unwrap_or(u64::MAX))
}

/// Gives the memory and the upper their new sizes, and has the guest use the space of disks that have grown.
pub async fn resize(
    resources: &mut HostResources,
    containers: &mut Containers,
    vm: &mut Vm,
    sizes: &NewSizes,
) -> Result<Resized> {
    if !sizes.memory.is_empty() {
        let memory_mib = memory::parse_size(resources, &sizes.memory)?;
        check_holds_limit(containers, &resources.vm_size, memory_mib)?;
        memory::set_size(resources, containers, &mut GuestRef::Running(vm), memory_mib).await?;
        memory::store_size(resources).await?;
    }
    if !sizes.upper.is_empty() {
        resize_upper(resources, containers, &sizes.upper).await?;
    }
    if vm.has_shrunk()
        || resources.storage.disks.file_sizes()? != vm.writable_disk_bytes()
        || resources.spill_bytes() > vm.spill_bytes()
    {
        return Ok(Resized::NeedsRestore);
    }
    grow_filesystems(resources, vm).await.map(|()| Resized::Done)
}

/// Refuses to shrink a guest so far that its container could no longer reach its memory limit.
fn check_holds_limit(containers: &Containers, present: &VmSize, memory_mib: u32) -> Result<()> {
    let limit = Size(memory::total_limits(containers));
    if memory_mib < present.memory_mib && (VmSize { memory_mib, ..*present }).container_memory() < limit {
        return Err(Error::Invalid(format!(
            "a guest of {memory_mib} MiB has no room for its memory limit of {limit}"
        )));
    }
    Ok(())
}

async fn resize_upper(resources: &mut HostResources, containers: &mut Containers, size: &str) -> Result<()> {
    let before = resources.vm_size.upper.size;
    let requested = size.parse().map_err(Error::Invalid)?;
    let upper = resources.spec.config.resize_upper(&resources.vm_size, requested).map_err(Error::invalid)?;
    let vm_size = VmSize { upper, ..resources.vm_size };
    if upper.is_on_disk {
        if upper.size < before {
            return Err(Error::Invalid(format!("its upper has {before} on disk, where it never shrinks")));
        }
        resources.storage.disks.extend_upper(upper.size.0)?;
    } else {
        if let Some(excess) = scratch::excess(resources.spec.scratch_bytes, &vm_size)
            .filter(|_| upper.size_in_memory() > resources.vm_size.upper.size_in_memory())
        {
            return Err(Error::Invalid(excess));
        }
        let root = Root {
            upper_bytes: upper.size.0,
            upper_inodes: upper.inodes,
            spill_bytes: spill_bytes(&vm_size, resources.spec.is_pod).unwrap_or(0),
            ..Root::default()
        };
        containers.workload()?.1.agent.execute(Kind::ResizeUpper(root)).await?;
    }
    resources.set_vm_size(containers, vm_size);
    resources.storage.config.update(|config| config.upper_bytes = Some(upper.size.0)).await
}
