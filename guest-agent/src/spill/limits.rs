//! Holds a cgroup's processes to its memory limit, although the cgroup may swap for its upper's sake.

use std::fs;
use std::path::Path;

use anyhow::Result;

/// Forbids swapping while the memory of `cgroup`, without its uppers, exceeds its limit.
///
/// The uppers hold `upper_bytes`, and the processes may have `allowed_swap` beyond the limit. `pids` lists the
/// processes.
pub fn police_swap(
    cgroup: &Path,
    upper_bytes: u64,
    allowed_swap: u64,
    pids: impl FnOnce() -> Vec<u32>,
) -> Result<()> {
    let read = |name| fs::read_to_string(cgroup.join(name));
    let number = |name| read(name).map(|text| text.trim().parse().unwrap_or(u64::MAX));
    let limit = number("memory.max")?.saturating_add(allowed_swap);
    let stat = read("memory.stat")?;
    let [anonymous, shmem, swap_cached] =
        ["anon ", "shmem ", "swapcached "].map(|key| value_after(&stat, key));
    let swapped = number("memory.swap.current")?.saturating_sub(swap_cached);

    // The kernel does not say which swapped pages are the uppers'. Each of these two sums is therefore a lower bound.
    // `without_uppers` is too low after a restart, because it subtracts restored files that were never charged here.
    let without_uppers = (anonymous + shmem + swapped).saturating_sub(upper_bytes);
    let with_largest_process = || anonymous + pids().into_iter().map(swapped_bytes_of).max().unwrap_or(0);
    let is_over = without_uppers > limit || (anonymous + swapped > limit && with_largest_process() > limit);

    if is_over != (number("memory.swap.max")? == 0) {
        fs::write(cgroup.join("memory.swap.max"), if is_over { "0" } else { "max" })?;
    }
    Ok(())
}

/// Returns the memory of the tmpfs files that are charged to `cgroup`.
pub fn shmem_bytes(cgroup: &Path) -> Result<u64> {
    Ok(value_after(&fs::read_to_string(cgroup.join("memory.stat"))?, "shmem "))
}

/// Returns how much of a process's own memory is swapped out. Files in a tmpfs do not count, even if they are mapped.
fn swapped_bytes_of(pid: u32) -> u64 {
    let status = fs::read(format!("/proc/{pid}/status")).unwrap_or_default();
    value_after(&String::from_utf8_lossy(&status), "VmSwap:") << 10
}

fn value_after(text: &str, key: &str) -> u64 {
    text.lines().find_map(|line| line.strip_prefix(key)?.split_whitespace().next()?.parse().ok()).unwrap_or(0)
}
