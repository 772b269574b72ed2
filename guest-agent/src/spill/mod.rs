//! Lets the uppers spill: their cold pages go to the host's spill file, as swap.
//!
//! The kernel cannot swap the pages of a tmpfs and keep those of processes. So a container may swap freely, which
//! keeps its files from ever causing an OOM kill. When its processes alone exceed its memory limit, the agent takes
//! the swap away, and the kernel's OOM killer then acts as it does without swap.

mod areas;
mod limits;

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;

use anyhow::{Context, Result};
use smolder_proto::Root;

use self::areas::Areas;
use crate::cgroup::{self, read_key};
use crate::container_table::ContainerTable;
use crate::memory;

/// The most that one round moves out of memory for `smolder.upper.memory`. The agent does nothing else meanwhile.
const MAX_RECLAIM_BYTES: u64 = 16 << 20;
/// The swap first grows when this much of it is in use. After that, it grows whenever half of it is in use.
const FIRST_GROWTH_AT_BYTES: u64 = 16 << 20;
/// While the uppers are small, the kernel drops cached files before it swaps anything.
const SMALL_UPPER_SWAPPINESS: u8 = 1;
/// Large uppers are swapped out before the programs' code is dropped.
const LARGE_UPPER_SWAPPINESS: u8 = 150;

/// The spill file of a guest that has one.
pub struct Spill {
    areas: Areas,
    /// The size of the first area.
    first_bytes: u64,
    /// The length of the spill file.
    capacity: u64,
    /// The value of `smolder.upper.memory`.
    upper_memory_bytes: u64,
    /// The size of the compressed swap, of which processes may use all.
    zram_bytes: u64,
    swappiness: u8,
    /// Whether the last round found any swap in use.
    has_swapped: bool,
    /// The `memory.events` of all containers together.
    memory_events: File,
}

impl Spill {
    /// Turns on the first `bytes` of the disk with this number as swap.
    pub fn enable(disk: u32, bytes: u64) -> Result<Self> {
        memory::set_swappiness(SMALL_UPPER_SWAPPINESS)?;
        Ok(Self {
            areas: Areas::enable(disk, bytes).context("cannot turn on the swap to which the upper spills")?,
            first_bytes: bytes,
            capacity: bytes,
            upper_memory_bytes: u64::MAX,
            zram_bytes: 0,
            swappiness: SMALL_UPPER_SWAPPINESS,
            has_swapped: false,
            memory_events: File::open(Path::new(cgroup::CONTAINERS).join("memory.events"))?,
        })
    }

    /// Takes the settings from a request that mounts or resizes an upper. A size of 0 changes nothing.
    pub fn configure(&mut self, root: &Root) {
        self.capacity = self.capacity.max(root.spill_bytes);
        self.zram_bytes = self.zram_bytes.max(root.swap_bytes);
        if root.upper_memory_bytes > 0 {
            self.upper_memory_bytes = root.upper_memory_bytes;
        }
    }

    /// Returns a file that is ready for `POLLPRI` when a container has reached a memory limit.
    pub fn memory_events(&self) -> BorrowedFd<'_> {
        self.memory_events.as_fd()
    }

    /// Moves all spilled pages to `offset` of the spill file.
    pub fn move_to(&mut self, offset: u64) -> Result<()> {
        self.areas.move_to(offset)
    }

    /// Brings the swap into line with the containers' present use of memory.
    pub fn balance(&mut self, containers: &ContainerTable) -> Result<()> {
        // Reading the file rearms `poll` for it.
        read_key(&self.memory_events, "max")?;
        let mut upper_bytes = 0;
        let [total_kib, free_kib, shmem_kib] = memory::read_meminfo(["SwapTotal:", "SwapFree:", "Shmem:"])?;
        let swapped_bytes = total_kib.saturating_sub(free_kib) << 10;
        // This runs once more after the swap has emptied, so that a container that was forbidden to swap may swap again.
        let is_policing = std::mem::replace(&mut self.has_swapped, swapped_bytes > 0) || swapped_bytes > 0;
        for (_, container) in containers.iter() {
            let (bytes, _) = container.rootfs().upper_usage()?;
            upper_bytes += bytes;
            if is_policing {
                let cgroup = container.cgroup();
                let allowed_swap = cgroup.swap_limit().min(self.zram_bytes);
                limits::police_swap(cgroup.path(), bytes, allowed_swap, || cgroup.pids())?;
            }
        }
        if is_policing {
            limits::police_swap(cgroup::CONTAINERS.as_ref(), upper_bytes, self.zram_bytes, || {
                containers.iter().flat_map(|(_, container)| container.cgroup().pids()).collect()
            })?;
        }
        self.adjust_swappiness(upper_bytes)?;

        // Restored files are charged to no container, so the guest can run out of memory without any cgroup event.
        // The swap therefore grows ahead of time if the first area might not hold those files.
        let most_uncharged = self.first_bytes / 2;
        let has_uncharged_files = upper_bytes > most_uncharged
            && (shmem_kib << 10).saturating_sub(limits::shmem_bytes(cgroup::CONTAINERS.as_ref())?)
                > most_uncharged;
        let is_first = self.areas.bytes() <= self.first_bytes;
        let threshold = if is_first { FIRST_GROWTH_AT_BYTES } else { self.areas.bytes() / 2 };
        if swapped_bytes > threshold || (is_first && has_uncharged_files) {
            self.areas.grow(self.capacity)?;
        }

        let excess = upper_bytes
            .saturating_sub(swapped_bytes)
            .min(shmem_kib << 10)
            .saturating_sub(self.upper_memory_bytes);
        if excess > 0 {
            // The kernel may free less, and a later round then tries again.
            let _ = memory::reclaim(excess.min(MAX_RECLAIM_BYTES));
        }
        Ok(())
    }

    fn adjust_swappiness(&mut self, upper_bytes: u64) -> Result<()> {
        let is_large = upper_bytes > self.upper_memory_bytes / 2 || self.zram_bytes > 0;
        let swappiness = if is_large { LARGE_UPPER_SWAPPINESS } else { SMALL_UPPER_SWAPPINESS };
        if std::mem::replace(&mut self.swappiness, swappiness) != swappiness {
            memory::set_swappiness(swappiness)?;
        }
        Ok(())
    }
}
