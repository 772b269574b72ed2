//! The most that a sandbox's Firecracker process and file server may use of the host.

use smolder_config::{MIB, VmSize};

/// Room for Firecracker's own memory, and for the kernel's records of the files that the file server has open.
const FIXED_MEMORY: u64 = 512 * MIB;
/// Firecracker's device thread and the file server can each keep one CPU busy.
const HELPER_CPUS: u64 = 2;
/// Room for the threads other than vCPUs, of which there are about ten.
const HELPER_TASKS: u64 = 64;

/// The limits of a sandbox's cgroup. They are far enough above what its guest can need that only a fault reaches them.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Ceilings {
    pub memory_bytes: u64,
    pub cpus: u64,
    pub tasks: u64,
}

impl Ceilings {
    /// The guest's memory counts three times, because the cgroup is also charged for the cached pages of the snapshot that the guest
    /// runs from, and for those of the snapshot that is being written. Three threads for each vCPU leave room for two inspection VMs.
    pub(super) fn of(size: &VmSize) -> Self {
        Self {
            memory_bytes: 3 * u64::from(size.memory_mib) * MIB + FIXED_MEMORY,
            cpus: u64::from(size.cpus) + HELPER_CPUS,
            tasks: 3 * u64::from(size.cpus) + HELPER_TASKS,
        }
    }
}
