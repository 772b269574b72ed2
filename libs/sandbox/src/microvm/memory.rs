//! Changes the size of a guest that has `smolder.memory.max`.
//!
//! The host keeps the pages of the memory that a guest has taken offline. A guest that has shrunk is therefore suspended and woken, which
//! leaves those pages behind.

use smolder_config::{MEMORY_BLOCK_MIB, MIB, MemoryRange, Size, VmSize};
use smolder_proto::SetOfflineMemory;
use smolder_proto::request::Kind;

use super::resources::HostResources;
use crate::backend::{GuestRef, Resized};
use crate::containers::Containers;
use crate::error::{Error, Result};
use crate::spec::scratch;

/// Returns the request that gives a guest of this range the size `memory_mib`.
pub fn request(range: MemoryRange, memory_mib: u32) -> Kind {
    Kind::SetOfflineMemory(SetOfflineMemory { blocks: range.offline_blocks(memory_mib) })
}

/// Returns the size that `smolder resize --memory` asks for with `text`, rounded up to one that the guest can have.
pub fn parse_size(resources: &HostResources, text: &str) -> Result<u32> {
    let size: Size = text.parse().map_err(Error::Invalid)?;
    if resources.spec.is_pod {
        return Err(Error::Unsupported(
            "resizing a pod's memory; change its containers' limits instead".into(),
        ));
    }
    let Some(range) = resources.vm_size.memory_range else {
        return Err(Error::Invalid(
            "its memory is fixed, because it was created without a larger smolder.memory.max".into(),
        ));
    };
    let [min, max] = [range.min_mib(), range.max_mib()].map(|mib| Size(u64::from(mib) * MIB));
    range.round_up(size).filter(|_| size >= min).ok_or_else(|| {
        Error::Invalid(format!("its memory can be from {min} to {max}, in steps of {MEMORY_BLOCK_MIB} MiB"))
    })
}

/// Returns the size in which containers can reach memory limits of `limits` in all, or else the largest size. `ceiling` is the limit of
/// a pod's cgroup on the host, which the guest must not outgrow.
pub fn size_for_limits(vm_size: &VmSize, limits: u64, ceiling: Option<u64>) -> VmSize {
    let mut best = VmSize { memory_mib: vm_size.first_memory_mib(), ..*vm_size };
    for memory_mib in vm_size.memory_range.into_iter().flat_map(MemoryRange::sizes) {
        let next = VmSize { memory_mib, ..*vm_size };
        if best.container_memory().0 >= limits || ceiling.is_some_and(|ceiling| next.min_ceiling() > ceiling)
        {
            break;
        }
        best = next;
    }
    best
}

/// Returns the memory limit of the pod's cgroup on the host, if the sandbox is a pod and the cgroup has one.
pub fn pod_ceiling(resources: &HostResources) -> Option<u64> {
    resources.spec.is_pod.then(|| resources.host.cleanup.cgroup.memory_ceiling()).flatten()
}

/// Returns the sum of the memory limits of the containers that run.
pub fn total_limits(containers: &Containers) -> u64 {
    containers.living().filter_map(|(_, container)| container.limits.memory()).fold(0, u64::saturating_add)
}

/// Gives the guest the size `memory_mib`, which must be one that it can have. Only a running guest can shrink.
pub async fn set_size(
    resources: &mut HostResources,
    containers: &mut Containers,
    guest: &mut GuestRef<'_, HostResources>,
    memory_mib: u32,
) -> Result<Resized> {
    let before = resources.vm_size;
    let after = VmSize { memory_mib, ..before };
    let Some(range) = before.memory_range.filter(|_| after != before) else { return Ok(Resized::Done) };
    let agent = resources.with_file_timeout(&resources.agent);
    let resized = if memory_mib > before.memory_mib {
        guest.execute(&agent, request(range, memory_mib)).await?;
        Resized::Done
    } else {
        check_scratch(resources, &after)?;
        // A running process could keep a page locked while it waits for a bind mount, which the guest agent cannot serve meanwhile.
        let shrunk = resources.agent.while_frozen(async { agent.execute(request(range, memory_mib)).await });
        shrunk.await.map_err(|error| match error {
            Error::Guest(cause) => {
                Error::Invalid(format!("this guest cannot shrink to {memory_mib} MiB: {cause}"))
            }
            error => error,
        })?;
        Resized::NeedsRestore
    };
    tracing::info!(from_mib = before.memory_mib, to_mib = memory_mib, "resized the guest's memory");
    resources.set_vm_size(containers, after);
    Ok(resized)
}

/// Stores the guest's size, so that the container's later tasks start with it.
pub async fn store_size(resources: &mut HostResources) -> Result<()> {
    let VmSize { memory_mib, memory_range, .. } = resources.vm_size;
    let grown_mib = memory_range.filter(|range| memory_mib > range.min_mib()).map(|_| memory_mib);
    resources.storage.config.update(|config| config.memory_mib = grown_mib).await
}

/// Refuses a size that is too small for an upper which was resized while the guest was larger.
fn check_scratch(resources: &HostResources, after: &VmSize) -> Result<()> {
    let excess = |size| scratch::excess(resources.spec.scratch_bytes, size);
    let was_resized = resources.storage.config.get().upper_bytes.is_some();
    match excess(after).filter(|_| was_resized && excess(&resources.vm_size).is_none()) {
        Some(excess) => Err(Error::Invalid(excess)),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use smolder_config::{Config, Settings};

    use super::*;

    #[test]
    fn a_guest_is_as_small_as_its_limits_allow_and_never_outgrows_its_cgroup() {
        let fixed = Config::default().vm_size(&Settings::default(), None, None).unwrap();
        let elastic = VmSize { memory_mib: 768, memory_range: MemoryRange::new(512, 1024), ..fixed };
        let size = |vm_size, limits_mib: u64, ceiling_mib: Option<u64>| {
            size_for_limits(vm_size, limits_mib * MIB, ceiling_mib.map(|mib| mib * MIB)).memory_mib
        };
        assert_eq!(
            [0, 400, 401, 896, 5000].map(|limits| size(&elastic, limits, None)),
            [512, 512, 640, 1024, 1024]
        );
        assert_eq!([100, 786, 787].map(|ceiling| size(&elastic, 896, Some(ceiling))), [512, 640, 768]);
        assert_eq!(size(&fixed, 64, Some(100)), fixed.memory_mib);
    }
}
