//! Changes a container's resource limits and the size of its upper, within the guest that it has.

use oci_spec::runtime::LinuxResources;
use smolder_config::{MIB, Size, VmSize};
use smolder_proto::Root;
use smolder_proto::request::Kind;

use super::pod::apply_host_limits;
use super::resources::HostResources;
use super::restore::run::grow_filesystems;
use crate::backend::{GuestRef, Resized};
use crate::containers::Containers;
use crate::error::{Error, Result};
use crate::id::ContainerId;
use crate::spec::{self, Resources, scratch};
use crate::vm::{Vm, spill_bytes};

pub async fn update(
    resources: &HostResources,
    containers: &mut Containers,
    id: &ContainerId,
    mut guest: GuestRef<'_, HostResources>,
    requested: &LinuxResources,
) -> Result<()> {
    let mut update = spec::resources(requested, containers[id].limits.bandwidth())?;
    if *id != ContainerId::Sandbox {
        update = update.for_pod_container();
    }
    // nerdctl sends unchanged limits again with each update, so only a different value is refused.
    if update.disk_rates.has_limit() && update.disk_rates != resources.spec.rates.disks {
        return Err(Error::Unsupported("changing the block I/O limits of a task that exists".into()));
    }
    check_fits(&resources.vm_size, containers, id, &update)?;
    check_ceiling(resources, containers, id, &update)?;
    containers[id].limits.update_host(&update);
    if *id == ContainerId::Sandbox {
        resources.host.cleanup.cgroup.limit(&update.host)?;
    } else {
        let living = containers.living_pod_containers().map(|(_, container)| container).collect();
        apply_host_limits(resources, living, guest.running().map(|vm| &*vm))?;
    }
    guest.execute(&containers[id].agent, Kind::Update(update.guest.clone())).await?;
    containers[id].limits.update_guest(&update);
    Ok(())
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
    // The sum is compared with all of the guest's memory, and not only with the part that is meant for containers.
    // A pod's guest is sized for that sum, but leaves less for its kernel than the guest of a single container
    // does.
    if all_millicpus > Some(u64::from(vm_size.cpus) * 1000)
        || memory.map(Size) > Some(vm_size.container_memory())
        || all_memory > Some(u64::from(vm_size.memory_mib) * MIB)
    {
        return Err(Error::Invalid(format!(
            "this guest has room for {} CPUs and {}, and cannot grow; \
             create the container with smolder.cpus or smolder.memory to leave room",
            vm_size.cpus,
            vm_size.container_memory()
        )));
    }
    Ok(())
}

/// Once a pod container's memory limit has been lowered, kubelet lowers the limit of the pod's cgroup by as much. The
/// guest keeps its size, so the host would kill the VM if that no longer fitted.
fn check_ceiling(
    resources: &HostResources,
    containers: &Containers,
    id: &ContainerId,
    update: &Resources,
) -> Result<()> {
    let limits = containers[id].limits.memory().zip(update.memory).filter(|_| *id != ContainerId::Sandbox);
    let decrease = limits.map_or(0, |(old, new)| old.saturating_sub(new));
    let ceiling = resources.host.cleanup.cgroup.memory_ceiling().filter(|_| decrease > 0);
    if ceiling.is_some_and(|ceiling| ceiling.saturating_sub(decrease) < needed_ceiling(resources)) {
        return Err(Error::Invalid(format!(
            "this pod's guest has {} and cannot shrink, so the lower memory limit needs a new pod",
            Size(u64::from(resources.vm_size.memory_mib) * MIB)
        )));
    }
    Ok(())
}

/// Raises the limit of the pod's cgroup again if kubelet has lowered it too far for the guest. Kubelet does that without
/// asking when it restarts a container to resize it. The container's new limit still holds in the guest.
pub async fn restore_ceiling(resources: &HostResources) -> Result<()> {
    let cgroup = &resources.host.cleanup.cgroup;
    let needed = needed_ceiling(resources);
    if cgroup.memory_ceiling().is_some_and(|ceiling| ceiling < needed) {
        tracing::warn!("the guest cannot shrink, so the pod's cgroup keeps a memory limit of {needed} bytes");
        cgroup.set_memory_ceiling(needed).await?;
    }
    Ok(())
}

/// Returns the memory limit that the pod's cgroup must keep, which is never more than kubelet first gave it.
fn needed_ceiling(resources: &HostResources) -> u64 {
    resources.vm_size.min_ceiling().min(resources.spec.first_memory_ceiling.unwrap_or(u64::MAX))
}

/// Gives the upper a new size, unless `size` is empty, and has the guest use the space of disks that have grown.
pub async fn resize(
    resources: &mut HostResources,
    containers: &mut Containers,
    vm: &Vm,
    size: &str,
) -> Result<Resized> {
    if !size.is_empty() {
        resize_upper(resources, containers, size).await?;
    }
    if resources.storage.disks.file_sizes()? != vm.writable_disk_bytes()
        || resources.spill_bytes() > vm.spill_bytes()
    {
        return Ok(Resized::NeedsRestore);
    }
    grow_filesystems(resources, vm).await.map(|()| Resized::Done)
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
