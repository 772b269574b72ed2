//! Overwrites the freed memory that the host cannot tell from memory in use.
//!
//! The kernel keeps freed pages at hand on each CPU, and freed objects among living ones, and has no call
//! that clears them. `init_on_free` would, but writes all of a guest's memory as it boots. The kernel hands those
//! out first, though, and zeroes what it hands out. So more of each kind are taken than there are.

use std::fs::{self, File};
use std::ops::RangeInclusive;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use anyhow::Result;
use rustix::net::netlink::{SocketAddrNetlink, USERSOCK};
use rustix::net::{self, AddressFamily, SendFlags, SocketFlags, SocketType, sockopt};
use rustix::process::{WaitId, WaitIdOptions, waitid};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::{cgroup, sys};

/// What a socket adds to a message, at the most.
const OVERHEAD: usize = 400;
/// More than a CPU keeps at hand of its pages.
const AT_HAND: usize = 2 << 20;

pub fn overwrite_freed() -> Result<()> {
    fs::write("/proc/sys/vm/drop_caches", "3")?;
    // Some of that is freed only after a grace period of the kernel's.
    std::thread::sleep(Duration::from_millis(100));
    let all = sched_getaffinity(None)?;
    for cpu in (0..CpuSet::MAX_CPU).filter(|&cpu| all.is_set(cpu)) {
        let mut one = CpuSet::new();
        one.set(cpu);
        sched_setaffinity(None, &one)?;
        drop(std::hint::black_box(vec![1_u8; 2 * AT_HAND]));
        take_tasks(free_objects("task_struct", 0..=usize::MAX)? + 32)?;
        [512, 1 << 10, 2 << 10, 4 << 10, 8 << 10, 16 << 10].into_iter().try_for_each(take_buffers)?;
    }
    Ok(sched_setaffinity(None, &all)?)
}

/// In the kernel's caches of these sizes whose names begin so, but for the few that a CPU has at hand.
fn free_objects(name: &str, sizes: RangeInclusive<usize>) -> Result<usize> {
    let free = |line: &str| {
        let mut figures = line.split_whitespace().skip(1).map(str::parse::<usize>).map_while(Result::ok);
        let (used, all, size) = (figures.next()?, figures.next()?, figures.next()?);
        (line.starts_with(name) && sizes.contains(&size)).then(|| all.saturating_sub(used))
    };
    Ok(fs::read_to_string("/proc/slabinfo")?.lines().filter_map(free).sum())
}

/// The record of a process that has ended still has its registers, and so the last bytes that it copied.
fn take_tasks(count: usize) -> Result<()> {
    let cgroup = File::open(cgroup::ROOT)?;
    let fork = |_| Ok(sys::fork(cgroup.as_fd(), 0)?.unwrap_or_else(|| sys::exit_now(0)).1);
    let ended = (0..count).map(fork).collect::<Result<Vec<OwnedFd>>>()?;
    ended
        .iter()
        .try_for_each(|child| Ok(waitid(WaitId::PidFd(child.as_fd()), WaitIdOptions::EXITED).map(drop)?))
}

/// Unread messages lie in the kernel's general caches: a Unix socket's in those that are charged to
/// a cgroup, and a netlink socket's in the others, as did all that came from the shim.
fn take_buffers(size: usize) -> Result<()> {
    let count = free_objects("", size / 2 + 1..=size.max(1 << 10))? + AT_HAND / size.max(4 << 10);
    let (unix, _receiver) =
        net::socketpair(AddressFamily::UNIX, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
    let netlink =
        net::socket_with(AddressFamily::NETLINK, SocketType::DGRAM, SocketFlags::CLOEXEC, Some(USERSOCK))?;
    net::bind(&netlink, &SocketAddrNetlink::new(0, 0))?;
    net::connect(&netlink, &net::getsockname(&netlink)?)?;
    sockopt::set_socket_send_buffer_size_force(&unix, 1 << 29)?;
    sockopt::set_socket_recv_buffer_size_force(&netlink, 1 << 29)?;
    let zeros = vec![0; size - OVERHEAD];
    (0..count).try_for_each(|_| {
        [&unix, &netlink]
            .into_iter()
            .try_for_each(|socket| Ok(net::send(socket, &zeros, SendFlags::DONTWAIT).map(drop)?))
    })
}
