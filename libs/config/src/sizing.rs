//! Chooses the size of a guest.
//!
//! An annotation overrides its profile. Both override the container's own resource limits, and those
//! override the configured defaults. The result must be within the operator's limits.

use crate::error::{SettingError, check_range};
use crate::memory_range::{MIN_GROWING_MIB, MemoryRange};
use crate::options::{Options, UpperKind, UpperOptions};
use crate::sections::Limits;
use crate::units::{GIB, MIB, Portion, Size};
use crate::vm_size::{MIN_MEMORY, MIN_UPPER_INODES, MIN_UPPER_SIZE, TMPFS_INODE_BYTES, Upper, VmSize};

const DEFAULT_MEMORY: Size = Size(2 * GIB);
const MIN_GROWING_MEMORY: Size = Size(MIN_GROWING_MIB as u64 * MIB);
const DEFAULT_UPPER_SIZE: Size = Size(16 * GIB);

/// What kubelet says of a pod's containers taken together, in whole CPUs and in bytes.
#[derive(Clone, Copy, Debug, Default)]
pub struct PodResources {
    /// The sum of the containers' CPU requests.
    pub cpu_request: u64,
    /// The sum of the CPU limits of those containers that have one.
    pub cpu_limit: Option<u64>,
    /// The sum of the memory limits of those containers that have one.
    pub memory_limit: Option<u64>,
    /// The memory limit of the pod's cgroup on the host. The cgroup has one if every container has a limit.
    pub ceiling: Option<u64>,
}

/// The parts of the configuration that decide a guest's size.
pub(crate) struct SizingPolicy<'a> {
    pub defaults: &'a Options,
    pub limits: &'a Limits,
}

impl SizingPolicy<'_> {
    /// Sizes the guest of a container that asks for `options`, and has these resource limits.
    pub fn for_container(
        &self,
        options: &Options,
        cpu_limit: Option<u64>,
        memory_limit: Option<u64>,
    ) -> Result<VmSize, SettingError> {
        let cpus = self.cpus(options, cpu_limit)?;
        let memory = self.memory(options, memory_limit)?;
        let memory_mib = memory.0.div_ceil(MIB).try_into().expect("limits.memory is at most 512 GiB");
        Ok(VmSize {
            cpus: cpus.try_into().expect("limits.cpus is a u8"),
            memory_mib,
            memory_range: self.memory_range(options, memory_mib)?,
            upper: self.upper(&options.or(self.defaults).upper, memory, memory_limit)?,
        })
    }

    /// Sizes the guest of a pod that asks for `options`.
    pub fn for_pod(&self, options: &Options, pod: PodResources) -> Result<VmSize, SettingError> {
        let mut options = options.clone();
        options.memory = Some(self.pod_memory(&options, pod)?);
        let requested_cpus = pod.cpu_request.min(self.limits.cpus.into());
        let cpus = requested_cpus.max(pod.cpu_limit.or(self.defaults.cpus).unwrap_or(1));
        self.for_container(&options, Some(cpus), pod.ceiling.and(pod.memory_limit))
    }

    /// Checks a guest that has its size already. `options` can only narrow the operator's limits.
    pub fn check(&self, options: &Options, vm_size: &VmSize) -> Result<(), SettingError> {
        let limits = self.limits;
        let max_cpus = options.cpus.unwrap_or(u64::MAX).min(limits.cpus.into());
        check_range("its number of vCPUs", vm_size.cpus.into(), 1, max_cpus)?;

        let memory = vm_size.memory();
        let max_memory = match options.memory {
            Some(asked) => Size(asked.min(limits.memory).0.next_multiple_of(MIB)),
            None => limits.memory,
        };
        check_range("its memory", Size(u64::from(vm_size.first_memory_mib()) * MIB), MIN_MEMORY, max_memory)?;
        if let Some(range) = vm_size.memory_range {
            let default = self.defaults.memory_max.unwrap_or(max_memory).max(max_memory);
            let allowed = options.memory_max.unwrap_or(default).min(limits.memory);
            check_range(
                "its smolder.memory.max",
                Size(u64::from(range.max_mib()) * MIB),
                MIN_MEMORY,
                allowed,
            )?;
        }

        let capacity = if vm_size.upper.is_on_disk { limits.disk_upper_size } else { memory };
        let max_size =
            if vm_size.upper.memory.is_some() { limits.disk_upper_size.max(memory) } else { capacity };
        let max_size = options.upper.size.map_or(max_size, |asked| asked.of(memory).min(max_size));
        check_range("its upper", vm_size.upper.size, MIN_UPPER_SIZE, max_size)?;

        let max_inodes = options.upper.inodes.unwrap_or(u64::MAX).min(capacity.0 / TMPFS_INODE_BYTES);
        check_range("its upper's inodes", vm_size.upper.inodes, MIN_UPPER_INODES, max_inodes)?;
        Ok(())
    }

    fn cpus(&self, options: &Options, cpu_limit: Option<u64>) -> Result<u64, SettingError> {
        let (name, cpus) = match (options.cpus, cpu_limit) {
            (Some(asked), _) => ("smolder.cpus", asked),
            (None, Some(limit)) => ("the number of vCPUs for this CPU limit", limit),
            (None, None) => ("smolder.cpus", self.defaults.cpus.unwrap_or(1)),
        };
        check_range(name, cpus, 1, self.limits.cpus.into())
    }

    fn memory(&self, options: &Options, memory_limit: Option<u64>) -> Result<Size, SettingError> {
        let (name, memory) = match (options.memory, memory_limit) {
            (Some(asked), _) => ("smolder.memory", asked),
            (None, Some(limit)) => ("the guest for this memory limit", self.memory_for_limit(options, limit)),
            (None, None) => ("smolder.memory", self.default_memory()),
        };
        check_range(name, memory, MIN_MEMORY, self.limits.memory)
    }

    /// Returns the sizes of a guest that starts with `memory_mib`. A guest that starts at or above its largest size cannot grow.
    fn memory_range(&self, options: &Options, memory_mib: u32) -> Result<Option<MemoryRange>, SettingError> {
        let Some(max) = self.memory_max(options) else { return Ok(None) };
        let max = check_range("smolder.memory.max", max, MIN_MEMORY, self.limits.memory)?;
        let memory = Size(u64::from(memory_mib) * MIB);
        // A largest size in `[defaults]` is no reason to refuse a guest that is too small to grow.
        if options.memory_max > Some(memory) {
            check_range(
                "the memory of a guest with smolder.memory.max",
                memory,
                MIN_GROWING_MEMORY,
                self.limits.memory,
            )?;
        }
        Ok(MemoryRange::new(memory_mib, (max.0 / MIB).try_into().expect("limits.memory is at most 512 GiB")))
    }

    /// Returns the memory for a container with this limit. If `smolder.memory.max` has room for the limit, the result is large enough
    /// for the guest to grow, and does not exceed that size.
    fn memory_for_limit(&self, options: &Options, limit: u64) -> Size {
        let memory = VmSize::memory_for_limit(limit);
        match self.memory_max(options).filter(|&max| max >= VmSize::least_memory_for_limit(limit)) {
            Some(max) => memory.max(MIN_GROWING_MEMORY).min(max),
            None => memory,
        }
    }

    fn memory_max(&self, options: &Options) -> Option<Size> {
        options.memory_max.or(self.defaults.memory_max)
    }

    fn pod_memory(&self, options: &Options, pod: PodResources) -> Result<Size, SettingError> {
        let asked = options.memory;
        let max_in_cgroup = pod.ceiling.map(|ceiling| first_memory_under(ceiling, self.memory_max(options)));
        let for_limits = pod.memory_limit.map(VmSize::memory_for_limit);
        let memory = match (asked, max_in_cgroup) {
            (Some(asked), Some(max)) => {
                return check_range(
                    "smolder.memory, in a pod with these memory limits,",
                    asked,
                    MIN_MEMORY,
                    max,
                );
            }
            (Some(asked), None) => return Ok(asked),
            (None, Some(max)) => for_limits.unwrap_or(max).min(max),
            // Some container has no limit, and must not be squeezed into the limits of the others.
            (None, None) => for_limits.unwrap_or(Size(0)).max(self.default_memory()),
        };
        let name = "the guest for this pod's memory limits and overhead";
        check_range(name, memory, MIN_MEMORY, self.limits.memory)
    }

    fn default_memory(&self) -> Size {
        self.defaults.memory.unwrap_or(DEFAULT_MEMORY.min(self.limits.memory))
    }

    fn upper(
        &self,
        options: &UpperOptions,
        memory: Size,
        memory_limit: Option<u64>,
    ) -> Result<Upper, SettingError> {
        let max_size = self.limits.disk_upper_size;
        let asked = options.size.map(|size| size.of(memory));
        let default = DEFAULT_UPPER_SIZE.min(max_size);
        if options.kind == Some(UpperKind::Disk) {
            return Upper::on_disk(asked.unwrap_or(default), options.inodes, max_size);
        }
        // A low limit on disk space does not shrink the part of a tmpfs that needs no disk.
        let size = asked.unwrap_or(default.max(Size(memory.0 / 2)));
        let in_memory = options.memory.unwrap_or(Portion::Percent(50));
        if in_memory.of(memory) >= memory && size <= memory {
            return Upper::new(size, options.inodes, memory);
        }
        let in_memory = match in_memory {
            Portion::Bytes(bytes) => bytes.min(memory),
            percent => percent.of(memory_limit.map_or(memory, Size).min(memory)).max(MIN_UPPER_SIZE),
        };
        Upper::spilling(size, options.inodes, in_memory, memory, max_size)
    }
}

/// The memory that a guest's processes on the host need, apart from the 1/128 of their cgroup that page tables take.
const HOST_OVERHEAD: u64 = 12 * MIB;

impl VmSize {
    /// Returns the lowest limit of a cgroup on the host in which this guest can use all of its memory.
    pub fn min_ceiling(&self) -> u64 {
        let growth_overhead = self.memory_range.map_or(0, |range| range.overhead_mib(self.memory_mib));
        ((self.memory().0 + u64::from(growth_overhead) * MIB + HOST_OVERHEAD) * 128 / 127)
            .next_multiple_of(4096)
    }
}

/// Returns the largest size with which a guest that may grow to `max` can start in a cgroup with the limit `ceiling`.
///
/// Added memory needs page structures in the guest and page tables on the host, which come to 1/42 of it. Room for those is set aside
/// from the start, so that the guest can later grow by as much as the cgroup's limit does.
fn first_memory_under(ceiling: u64, max: Option<Size>) -> Size {
    let fixed = max_memory_under(ceiling);
    let reserve = max.map_or(0, |max| max.0.saturating_sub(fixed.0) / 42);
    max_memory_under(ceiling.saturating_sub(reserve)).max(fixed.min(MIN_GROWING_MEMORY))
}

/// Returns the largest guest that can use all of its memory in a cgroup with the limit `ceiling`, without
/// the host killing Firecracker. The rest is for Firecracker, the file server, and two sets of page tables.
fn max_memory_under(ceiling: u64) -> Size {
    const STEP: u64 = 16 * MIB;
    let available = (ceiling - ceiling / 128).saturating_sub(HOST_OVERHEAD);
    Size(available / STEP * STEP)
}
