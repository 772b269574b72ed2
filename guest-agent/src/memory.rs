//! The guest's part in keeping snapshots small: it frees what need not be kept, and the host then leaves
//! the free pages out.

use std::collections::BTreeMap;
use std::{fs, io};

// A cache below these two sizes costs less to keep than to fill again after each wake.
const MAX_UNMAPPED_KIB: u64 = 4 << 10;
const MAX_SLAB_KIB: u64 = 16 << 10;
/// The most page cache that a snapshot keeps. Of the pages that processes have mapped, the most recently
/// used stay.
const MAX_PAGE_CACHE_KIB: u64 = 24 << 10;

const SWAPPINESS: &str = "/proc/sys/vm/swappiness";
const DROP_CACHES: &str = "/proc/sys/vm/drop_caches";
// The values that can be written to `drop_caches`.
const DROP_PAGE_CACHE: &str = "1";
const DROP_PAGE_CACHE_AND_SLAB: &str = "3";
const DO_NOT_LOG_DROPS: &str = "4";

/// Configures the kernel's memory management at boot, and drops what the boot has cached.
pub fn tune() -> io::Result<()> {
    // Pages on a CPU's own free list do not look free to the host, and by default that list grows freely.
    fs::write("/proc/sys/vm/percpu_pagelist_high_fraction", "1000000")?;
    // Always overcommit, as kubelet does. Otherwise a mapping that is larger than a small guest would fail,
    // although it works on a host.
    fs::write("/proc/sys/vm/overcommit_memory", "1")?;
    fs::write(DROP_CACHES, DO_NOT_LOG_DROPS)?;
    drop_all_caches()
}

/// Returns the files from which the host learns how to find the guest's free pages, and which CPU the guest sees, by their paths.
pub fn probe() -> BTreeMap<String, String> {
    let read = |path: &str| Some((path.to_owned(), fs::read_to_string(path).ok()?));
    ["/proc/cpuinfo", "/proc/iomem", "/proc/meminfo", "/sys/kernel/vmcoreinfo"]
        .into_iter()
        .filter_map(read)
        .collect()
}

/// Returns the values of `keys` in `/proc/meminfo`, in KiB. A key includes its colon. A missing key gives 0.
pub fn read_meminfo<const N: usize>(keys: [&str; N]) -> io::Result<[u64; N]> {
    let text = fs::read_to_string("/proc/meminfo")?;
    Ok(keys.map(|key| {
        let value = text.lines().find_map(|line| line.strip_prefix(key)?.split_whitespace().next());
        value.and_then(|value| value.parse().ok()).unwrap_or(0)
    }))
}

/// Returns how much memory is free.
pub fn free_bytes() -> io::Result<u64> {
    read_meminfo(["MemFree:"]).map(|[kib]| kib << 10)
}

/// Returns how much memory is in the balloon.
pub fn balloon_bytes() -> io::Result<u64> {
    let text = fs::read_to_string("/proc/vmstat")?;
    let [inflated, deflated] = ["balloon_inflate ", "balloon_deflate "]
        .map(|key| text.lines().find_map(|line| line.strip_prefix(key)?.parse().ok()).unwrap_or(0_u64));
    Ok(inflated.saturating_sub(deflated) * 4096)
}

/// The sizes of the kernel's caches, and of its free memory.
struct Caches {
    page_cache_kib: u64,
    /// The part of the page cache that processes have mapped.
    mapped_kib: u64,
    /// The cached dentries and inodes.
    slab_kib: u64,
    free_kib: u64,
}

impl Caches {
    fn read() -> io::Result<Self> {
        let [active_kib, inactive_kib, mapped_kib, slab_kib, free_kib] =
            read_meminfo(["Active(file):", "Inactive(file):", "Mapped:", "SReclaimable:", "MemFree:"])?;
        Ok(Self { page_cache_kib: active_kib + inactive_kib, mapped_kib, slab_kib, free_kib })
    }

    fn is_page_cache_large(&self) -> bool {
        self.page_cache_kib > (self.mapped_kib + MAX_UNMAPPED_KIB).min(MAX_PAGE_CACHE_KIB)
    }
}

/// Does the part of [`shrink_caches`] that waits for no process, and is therefore safe while the containers run.
pub fn drop_large_page_cache() -> io::Result<()> {
    if Caches::read()?.is_page_cache_large() { fs::write(DROP_CACHES, DROP_PAGE_CACHE) } else { Ok(()) }
}

/// Shrinks the caches that are too large to keep in a snapshot. Returns how many bytes are then free.
pub fn shrink_caches() -> io::Result<u64> {
    let mut caches = Caches::read()?;
    let is_slab_large = caches.slab_kib > MAX_SLAB_KIB;
    if caches.is_page_cache_large() || is_slab_large {
        fs::write(DROP_CACHES, if is_slab_large { DROP_PAGE_CACHE_AND_SLAB } else { DROP_PAGE_CACHE })?;
        caches = Caches::read()?;
    }
    // Mapped pages survive a drop, so they must be reclaimed.
    if caches.page_cache_kib > MAX_PAGE_CACHE_KIB {
        let excess_kib = caches.page_cache_kib - MAX_PAGE_CACHE_KIB;
        // With a swappiness of 0, only cached files are reclaimed.
        let swappiness = fs::read_to_string(SWAPPINESS)?;
        set_swappiness(0)?;
        // This fails if the kernel reclaims less, as when pages are locked. That is harmless.
        let _ = reclaim(excess_kib << 10);
        fs::write(SWAPPINESS, swappiness)?;
        return free_bytes();
    }
    Ok(caches.free_kib << 10)
}

/// Has the kernel free `bytes` of the coldest memory. Fails if it frees less.
pub fn reclaim(bytes: u64) -> io::Result<()> {
    fs::write("/sys/fs/cgroup/memory.reclaim", bytes.to_string())
}

/// Sets how much the kernel prefers swapping to dropping cached files, from 0 to 200.
pub fn set_swappiness(swappiness: u8) -> io::Result<()> {
    fs::write(SWAPPINESS, swappiness.to_string())
}

/// Drops all cached pages, dentries and inodes that are not in use.
pub fn drop_all_caches() -> io::Result<()> {
    fs::write(DROP_CACHES, DROP_PAGE_CACHE_AND_SLAB)
}
