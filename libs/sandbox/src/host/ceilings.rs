//! The most that a sandbox's processes on the host may use.

use smolder_config::{MIB, VmSize};

/// Room for Firecracker's own memory, and for the kernel's records of the files that the file server has open.
const FIXED_MEMORY: u64 = 512 * MIB;
/// Firecracker's device thread and the file server can each keep one CPU busy.
const HELPER_CPUS: u64 = 2;
/// Room for the threads other than vCPUs, of which there are about ten.
const HELPER_TASKS: u64 = 64;
/// Room for the shim's own memory, and for a parser process that converts a layer at the default limits.
const FIXED_SHIM_MEMORY: u64 = 2048 * MIB;
/// The memory that a save needs for each inode of an upper on disk.
const INODE_BYTES: u64 = 1024;
/// The async runtime has up to 512 threads for blocking work. The rest is room for hooks and loggers.
const SHIM_TASKS: u64 = 1024;

/// The limits of a sandbox's cgroup, or of its shim's. They are far enough above what the guest can need that only a fault reaches them.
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
            memory_bytes: 3 * u64::from(size.installed_mib()) * MIB + FIXED_MEMORY,
            cpus: u64::from(size.cpus) + HELPER_CPUS,
            tasks: 3 * u64::from(size.cpus) + HELPER_TASKS,
        }
    }

    /// The records of a tmpfs upper fit in the guest's memory, and take up to twice as much in the shim. Most of the shim's work is on
    /// one thread, and the second CPU is for saves and merges.
    pub(super) fn of_shim(size: &VmSize) -> Self {
        let disk_inodes = if size.upper.is_on_disk { size.upper.inodes } else { 0 };
        Self {
            memory_bytes: 2 * u64::from(size.installed_mib()) * MIB
                + disk_inodes * INODE_BYTES
                + FIXED_SHIM_MEMORY,
            cpus: 2,
            tasks: SHIM_TASKS,
        }
    }
}
