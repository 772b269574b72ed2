//! The guest's part in a thin snapshot: it frees what need not be kept, and the host leaves free pages out.

use std::collections::BTreeMap;
use std::{fs, io};

/// Caches below these sizes, in KiB, cost less to keep than to fill again after each wake.
const KEPT_UNMAPPED: u64 = 4 << 10;
const KEPT_SLAB: u64 = 16 << 10;
/// Of the image's pages that processes have mapped, the most recently used stay.
const KEPT_MAPPED: u64 = 24 << 10;

pub fn tune() -> io::Result<()> {
    // Pages on a CPU's own free list do not look free, and by default that list can grow without end.
    fs::write("/proc/sys/vm/percpu_pagelist_high_fraction", "1000000")?;
    // As kubelet sets it. A mapping larger than a small guest would else fail, where on a host it works.
    fs::write("/proc/sys/vm/overcommit_memory", "1")?;
    // This keeps later drops out of the log.
    fs::write("/proc/sys/vm/drop_caches", "4")?;
    fs::write("/proc/sys/vm/drop_caches", "3")
}

pub fn survey() -> BTreeMap<String, String> {
    let read = |path: &str| Some((path.to_owned(), fs::read_to_string(path).ok()?));
    ["/proc/iomem", "/proc/meminfo", "/sys/kernel/vmcoreinfo"].into_iter().filter_map(read).collect()
}

/// From `/proc/meminfo`, in KiB.
pub fn figures<const N: usize>(names: [&str; N]) -> io::Result<[u64; N]> {
    let text = fs::read_to_string("/proc/meminfo")?;
    Ok(names.map(|name| {
        let value = text.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next());
        value.and_then(|value| value.parse().ok()).unwrap_or(0)
    }))
}

/// In KiB: the pages of files, how many of those are mapped, and the cached names and inodes.
fn caches() -> io::Result<[u64; 3]> {
    let [active, inactive, mapped, slab] =
        figures(["Active(file):", "Inactive(file):", "Mapped:", "SReclaimable:"])?;
    Ok([active + inactive, mapped, slab])
}

pub fn shed_caches() -> io::Result<()> {
    let [mut files, mapped, slab] = caches()?;
    if files > (mapped + KEPT_UNMAPPED).min(KEPT_MAPPED) || slab > KEPT_SLAB {
        fs::write("/proc/sys/vm/drop_caches", if slab > KEPT_SLAB { "3" } else { "1" })?;
        [files, ..] = caches()?;
    }
    if files > KEPT_MAPPED {
        // It fails if it falls short, as when the pages are locked.
        let _ = fs::write("/sys/fs/cgroup/memory.reclaim", format!("{}K", files - KEPT_MAPPED));
    }
    Ok(())
}
