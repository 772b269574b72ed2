//! The guest's part in a thin snapshot: it frees what need not be kept, and the host leaves free pages out.

use std::collections::BTreeMap;
use std::{fs, io};

use rustix::net::{AddressFamily, SendFlags, SocketFlags, SocketType, send, socketpair};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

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

/// In KiB: the pages of files, how many of those are mapped, and the cached names and inodes.
fn caches() -> io::Result<[u64; 3]> {
    let text = fs::read_to_string("/proc/meminfo")?;
    let figure = |name: &str| {
        let value = text.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next());
        value.and_then(|value| value.parse::<u64>().ok()).unwrap_or(0)
    };
    Ok([figure("Active(file):") + figure("Inactive(file):"), figure("Mapped:"), figure("SReclaimable:")])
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

/// Leaves what has been freed either zeroed or marked as free.
///
/// Each CPU keeps freed pages and small objects at hand that do not look free, and Linux has no call
/// that gives them up. It hands those out first, though, so they are taken and filled with zeros.
pub fn scrub() -> io::Result<()> {
    fs::write("/proc/sys/vm/drop_caches", "3")?;
    // Some of that is freed only after a grace period of the kernel's.
    std::thread::sleep(std::time::Duration::from_millis(100));
    let all = sched_getaffinity(None)?;
    for cpu in (0..CpuSet::MAX_CPU).filter(|&cpu| all.is_set(cpu)) {
        let mut one = CpuSet::new();
        one.set(cpu);
        sched_setaffinity(None, &one)?;
        drop(std::hint::black_box(vec![1_u8; 4 << 20]));
        // The kernel's own memory is kept apart from a process's, and by size. Unread messages lie in it.
        (6..=14).try_for_each(|power| fill_socket(1 << power))?;
    }
    Ok(sched_setaffinity(None, &all)?)
}

fn fill_socket(size: usize) -> io::Result<()> {
    let (sender, _receiver) = socketpair(AddressFamily::UNIX, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
    rustix::net::sockopt::set_socket_send_buffer_size_force(&sender, 16 << 20)?;
    let zeros = vec![0; size];
    (0..((2 << 20) / size).min(512))
        .try_for_each(|_| Ok(send(&sender, &zeros, SendFlags::DONTWAIT).map(drop)?))
}
