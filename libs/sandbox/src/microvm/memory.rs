//! Changes the size of a guest that has `smolder.memory.max`.
//!
//! The host keeps the pages of the memory that a guest has taken offline. A guest that has shrunk is therefore suspended and woken,
//! because a snapshot omits offline memory.

use smolder_config::{MEMORY_BLOCK_MIB, MIB, MemoryRange, Size, VmSize};
use smolder_proto::SetOfflineMemory;
use smolder_proto::request::Kind;

use super::resources::HostResources;
use crate::backend::GuestRef;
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
            "its memory is fixed, because it has no larger smolder.memory.max".into(),
        ));
    };
    let [min, max] = [range.min_mib(), range.max_mib()].map(|mib| Size(u64::from(mib) * MIB));
    range.round_up(size).filter(|_| size >= min).ok_or_else(|| {
        Error::Invalid(format!("its memory can be from {min} to {max}, in steps of {MEMORY_BLOCK_MIB} MiB"))
    })
}

/// Returns the smallest size that holds memory limits of `limits` in all. If none does, returns the largest size. Either way, the guest
/// grows only as far as fits under `ceiling`, which is the limit of a pod's cgroup on the host.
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

/// Follows the limit that kubelet is going to give a pod's cgroup.
///
/// Kubelet raises that limit before it raises the containers' limits, but lowers it only after it has lowered all of theirs.
#[derive(Default)]
pub struct PendingCeiling {
    /// The cgroup's limit at the last update.
    seen: Option<u64>,
    /// By how much the containers' limits have fallen while the cgroup has had that limit.
    decrease: u64,
}

impl PendingCeiling {
    /// Returns the state after a container's limit has changed from `old` to `new`, while the cgroup has the limit `ceiling`.
    pub fn after(&self, ceiling: Option<u64>, old: Option<u64>, new: Option<u64>) -> Self {
        let earlier = if ceiling == self.seen { self.decrease } else { 0 };
        let decrease =
            old.zip(new).map_or(earlier, |(old, new)| earlier.saturating_add(old).saturating_sub(new));
        Self { seen: ceiling, decrease }
    }

    pub fn get(&self) -> Option<u64> {
        self.seen.map(|ceiling| ceiling.saturating_sub(self.decrease))
    }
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
) -> Result<()> {
    let before = resources.vm_size;
    let after = VmSize { memory_mib, ..before };
    let Some(range) = before.memory_range.filter(|_| after != before) else { return Ok(()) };
    let agent = resources.with_file_timeout(&resources.agent);
    if memory_mib > before.memory_mib {
        guest.execute(&agent, request(range, memory_mib)).await?;
    } else {
        check_scratch(resources, &after)?;
        let vm = guest.running().ok_or_else(Error::finished)?;
        // The guest would move the balloon's pages one at a time, each with two calls to Firecracker.
        let _hold = vm.hold_balloon().await?;
        // A running process could keep a page locked while it waits for a bind mount, which the guest agent cannot serve meanwhile.
        let shrunk = resources.agent.while_frozen(async { agent.execute(request(range, memory_mib)).await });
        shrunk.await.map_err(|error| match error {
            Error::Guest(cause) => {
                Error::Invalid(format!("this guest cannot shrink to {memory_mib} MiB: {cause}"))
            }
            error => error,
        })?;
        vm.note_shrink();
    }
    tracing::info!(from_mib = before.memory_mib, to_mib = memory_mib, "resized the guest's memory");
    resources.set_vm_size(containers, after);
    Ok(())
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
    fn the_decreases_of_several_containers_add_up_until_kubelet_has_lowered_the_ceiling() {
        let both = PendingCeiling::default().after(Some(1000), Some(400), Some(300)).after(
            Some(1000),
            Some(500),
            Some(200),
        );
        assert_eq!(both.get(), Some(600));
        assert_eq!(both.after(Some(600), Some(300), Some(250)).get(), Some(550));
        assert_eq!(both.after(Some(1000), Some(100), Some(600)).get(), Some(1000));
    }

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
        assert_eq!([100, 790, 791].map(|ceiling| size(&elastic, 896, Some(ceiling))), [512, 640, 768]);
        assert_eq!(size(&fixed, 64, Some(100)), fixed.memory_mib);
    }
}
