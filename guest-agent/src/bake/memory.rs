//! Overwrites the freed memory that the host cannot tell from memory in use.
//!
//! The kernel keeps freed pages on per-CPU lists, and freed objects in slabs beside living objects. It has
//! no call that clears them. `init_on_free` would, but it writes all of a guest's memory at boot.
//!
//! However, the kernel reuses that memory first, and zeroes or overwrites what it hands out. So this module
//! allocates more of each kind of memory than is free.

use std::fs::{self, File};
use std::ops::RangeInclusive;
use std::os::fd::AsFd;
use std::time::Duration;

use anyhow::Result;
use nix::sched::CloneFlags;
use rustix::net::netlink::{SocketAddrNetlink, USERSOCK};
use rustix::net::{self, AddressFamily, SendFlags, SocketFlags, SocketType, sockopt};
use rustix::process::{WaitId, WaitIdOptions, waitid};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::{cgroup, memory, sys};

/// The most that the kernel adds to a socket's message when it allocates a buffer.
const MAX_MESSAGE_OVERHEAD_BYTES: usize = 400;
/// An upper bound on the free memory that one CPU keeps for itself.
const MAX_PER_CPU_BYTES: usize = 2 << 20;
/// An allowance for the free `task_struct`s that one CPU keeps for itself.
const PER_CPU_TASKS: usize = 32;
/// The object sizes of the `kmalloc` caches to overwrite.
const KMALLOC_SIZES: [usize; 6] = [512, 1 << 10, 2 << 10, 4 << 10, 8 << 10, 16 << 10];
/// A socket buffer size that is large enough for all messages.
const SOCKET_BUFFER_BYTES: usize = 1 << 29;
/// How long to wait for an RCU grace period, after which the kernel frees the rest of its dropped caches.
const RCU_GRACE_PERIOD: Duration = Duration::from_millis(100);

/// Overwrites the kernel's freed pages and objects, on each CPU in turn.
pub fn overwrite_freed_memory() -> Result<()> {
    memory::drop_all_caches()?;
    std::thread::sleep(RCU_GRACE_PERIOD);
    let all_cpus = sched_getaffinity(None)?;
    for cpu in (0..CpuSet::MAX_CPU).filter(|&cpu| all_cpus.is_set(cpu)) {
        let mut this_cpu = CpuSet::new();
        this_cpu.set(cpu);
        sched_setaffinity(None, &this_cpu)?;
        overwrite_pages();
        overwrite_tasks()?;
        for size in KMALLOC_SIZES {
            overwrite_kmalloc_cache(size)?;
        }
    }
    Ok(sched_setaffinity(None, &all_cpus)?)
}

/// Overwrites the pages on the current CPU's free list.
fn overwrite_pages() {
    drop(std::hint::black_box(vec![1_u8; 2 * MAX_PER_CPU_BYTES]));
}

/// Overwrites the freed `task_struct`s by forking children that exit at once. The `task_struct` of an exited
/// process still holds its registers, and so the last bytes that the process copied.
fn overwrite_tasks() -> Result<()> {
    let count = count_free_objects("task_struct", 0..=usize::MAX)? + PER_CPU_TASKS;
    let cgroup = File::open(cgroup::ROOT)?;
    let mut children = Vec::new();
    for _ in 0..count {
        match sys::fork(cgroup.as_fd(), CloneFlags::empty())? {
            Some(child) => children.push(child),
            None => sys::exit_immediately(0),
        }
    }
    // No child is reaped before all exist, or the next fork would reuse its `task_struct`.
    for child in &children {
        waitid(WaitId::PidFd(child.pidfd.as_fd()), WaitIdOptions::EXITED)?;
    }
    Ok(())
}

/// Overwrites the freed `kmalloc` objects of one size by queueing messages of zeros that nobody reads.
///
/// A Unix socket's messages come from the caches that are charged to a cgroup. A netlink socket's messages
/// come from the uncharged caches, which also held everything that the shim sent.
fn overwrite_kmalloc_cache(size: usize) -> Result<()> {
    let free_objects = count_free_objects("", size / 2 + 1..=size.max(1 << 10))?;
    let count = free_objects + MAX_PER_CPU_BYTES / size.max(4 << 10);

    let (unix, _receiver) =
        net::socketpair(AddressFamily::UNIX, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
    let netlink =
        net::socket_with(AddressFamily::NETLINK, SocketType::DGRAM, SocketFlags::CLOEXEC, Some(USERSOCK))?;
    net::bind(&netlink, &SocketAddrNetlink::new(0, 0))?;
    net::connect(&netlink, &net::getsockname(&netlink)?)?;
    sockopt::set_socket_send_buffer_size_force(&unix, SOCKET_BUFFER_BYTES)?;
    sockopt::set_socket_recv_buffer_size_force(&netlink, SOCKET_BUFFER_BYTES)?;

    let zeros = vec![0; size - MAX_MESSAGE_OVERHEAD_BYTES];
    for _ in 0..count {
        net::send(&unix, &zeros, SendFlags::DONTWAIT)?;
        net::send(&netlink, &zeros, SendFlags::DONTWAIT)?;
    }
    Ok(())
}

/// Counts the free objects in the slab caches whose name starts with `prefix` and whose object size is in
/// `sizes`. The count misses the few objects that each CPU keeps for itself.
fn count_free_objects(prefix: &str, sizes: RangeInclusive<usize>) -> Result<usize> {
    let free_in_cache = |line: &str| {
        let mut numbers = line.split_whitespace().skip(1).map(str::parse::<usize>).map_while(Result::ok);
        let active = numbers.next()?;
        let total = numbers.next()?;
        let size = numbers.next()?;
        (line.starts_with(prefix) && sizes.contains(&size)).then(|| total.saturating_sub(active))
    };
    Ok(fs::read_to_string("/proc/slabinfo")?.lines().filter_map(free_in_cache).sum())
}
