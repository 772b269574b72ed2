//! The client's record locks. The server takes each on the real file, so that it also holds against the
//! host's processes and against other sandboxes.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::os::fd::OwnedFd;

use nix::fcntl::{FcntlArg, fcntl};
use rustix::fs::OFlags;
use rustix::io::{Errno, Result};

use crate::handles::Handles;
use crate::nodes::Nodes;
use crate::wire::{FileLock, LockIn, flag};

const MAX_WAITERS: usize = 1024;
/// The most locked ranges of all owners and nodes together. Each takes memory here and in the host's kernel.
const MAX_RANGES: usize = 1 << 16;
/// The last byte of a range that reaches to the end of its file, however long the file grows.
const OFFSET_MAX: u64 = i64::MAX.cast_unsigned();

/// The record locks that one owner has on one node.
///
/// They are all open file description locks on one file. They are released when the owner closes any handle
/// of the node, or when the handle through which it first locked is released.
pub struct OwnerLocks {
    file: OwnedFd,
    /// The handles through which the owner has locked, in the order of their first use.
    pub handles: Vec<u64>,
    /// The locked ranges. This is a copy of the kernel's list, which cannot be read back.
    pub ranges: Vec<FileLock>,
}

/// A `SETLKW` request that has no reply yet.
struct Waiter {
    unique: u64,
    node: u64,
    lock: LockIn,
}

/// All record locks of the client, and its requests that wait for a lock.
#[derive(Default)]
pub struct Locks {
    /// The locks by node, and then by owner.
    by_node: HashMap<u64, HashMap<u64, OwnerLocks>>,
    /// The number of ranges in `by_node`.
    range_count: usize,
    waiters: Vec<Waiter>,
}

fn to_flock(range: FileLock) -> Result<libc::flock> {
    let to_offset = |value: u64| i64::try_from(value).or(Err(Errno::INVAL));
    let last_offset = range.end.checked_sub(range.start).ok_or(Errno::INVAL)?;
    Ok(libc::flock {
        l_type: range.kind.try_into().or(Err(Errno::INVAL))?,
        l_whence: 0,
        l_start: to_offset(range.start)?,
        l_len: if range.end >= OFFSET_MAX { 0 } else { to_offset(last_offset + 1)? },
        l_pid: 0,
    })
}

fn from_flock(lock: &libc::flock) -> FileLock {
    let start = lock.l_start.cast_unsigned();
    let end = if lock.l_len == 0 { OFFSET_MAX } else { start + lock.l_len.cast_unsigned() - 1 };
    FileLock { start, end, kind: lock.l_type.into(), pid: 0 }
}

fn lock_fcntl(file: &OwnedFd, command: FcntlArg) -> Result<()> {
    fcntl(file, command).map(drop).map_err(|errno| Errno::from_raw_os_error(errno as i32))
}

/// Returns the ranges that an owner has after it locks or unlocks `change`. As in the kernel, ranges of one
/// kind that touch are joined, and a range of another kind is cut back or split.
fn apply(ranges: &[FileLock], change: FileLock) -> Vec<FileLock> {
    let mut result = Vec::with_capacity(ranges.len() + 2);
    let mut new = FileLock { end: change.end.min(OFFSET_MAX), pid: 0, ..change };
    for &old in ranges {
        if old.kind == new.kind && old.start <= new.end + 1 && new.start <= old.end + 1 {
            new.start = new.start.min(old.start);
            new.end = new.end.max(old.end);
            continue;
        }
        if old.start < new.start {
            result.push(FileLock { end: old.end.min(new.start - 1), ..old });
        }
        if old.end > new.end {
            result.push(FileLock { start: old.start.max(new.end + 1), ..old });
        }
    }
    if new.kind != libc::F_UNLCK {
        result.push(new);
    }
    result
}

impl OwnerLocks {
    /// Locks or unlocks a range. Nothing changes if that would leave the owner with over `max_ranges`.
    fn set(&mut self, change: FileLock, max_ranges: usize) -> Result<()> {
        let mut ranges = apply(&self.ranges, change);
        if ranges.len() > max_ranges {
            return Err(Errno::NOLCK);
        }
        lock_fcntl(&self.file, FcntlArg::F_OFD_SETLK(&to_flock(change)?))?;
        // Spare capacity would be memory that `MAX_RANGES` does not bound.
        ranges.shrink_to_fit();
        self.ranges = ranges;
        Ok(())
    }
}

impl Locks {
    /// Returns each owner's locks on each node, after the node's ID and the owner's.
    pub fn iter(&self) -> impl Iterator<Item = (u64, u64, &OwnerLocks)> {
        self.by_node
            .iter()
            .flat_map(|(&node, owners)| owners.iter().map(move |(&owner, locks)| (node, owner, locks)))
    }

    /// Answers a `GETLK`: returns a lock that conflicts with `lock`, or one of the kind `F_UNLCK`.
    pub fn find_conflict(&self, handles: &Handles, node: u64, lock: &LockIn) -> Result<FileLock> {
        let handle_file = handles.file(lock.handle)?;
        // An owner's own locks are no conflict, so the question must go through the file that holds them.
        let own = self.by_node.get(&node).and_then(|owners| owners.get(&lock.owner));
        let file = own.map_or(handle_file, |own| &own.file);
        let mut found = to_flock(lock.range)?;
        lock_fcntl(file, FcntlArg::F_OFD_GETLK(&mut found))?;
        Ok(from_flock(&found))
    }

    /// Takes or releases a record lock or an `flock`, without ever waiting. A conflict is `EAGAIN`.
    pub fn set(&mut self, nodes: &Nodes, handles: &mut Handles, node: u64, lock: &LockIn) -> Result<()> {
        handles.file(lock.handle)?;
        if lock.flags & flag::LK_FLOCK != 0 {
            return handles.flock(lock.handle, lock.range.kind);
        }
        let Some(own) = self.by_node.get_mut(&node).and_then(|owners| owners.get_mut(&lock.owner)) else {
            return self.add_owner(nodes, node, lock.owner, &[lock.handle], &[lock.range]);
        };
        let other_ranges = self.range_count - own.ranges.len();
        own.set(lock.range, MAX_RANGES - other_ranges)?;
        self.range_count = other_ranges + own.ranges.len();
        if !own.handles.contains(&lock.handle) {
            own.handles.push(lock.handle);
        }
        Ok(())
    }

    /// Locks `ranges` for an owner that has no lock on `node` yet. The owner gets all of them or none.
    pub fn add_owner(
        &mut self,
        nodes: &Nodes,
        node: u64,
        owner: u64,
        handles: &[u64],
        ranges: &[FileLock],
    ) -> Result<()> {
        let inode = nodes.get(node)?;
        let file = inode.open(OFlags::RDWR).or_else(|_| inode.open(OFlags::RDONLY))?;
        let mut locks = OwnerLocks { file, handles: handles.into(), ranges: Vec::new() };
        for &range in ranges {
            locks.set(range, MAX_RANGES - self.range_count)?;
        }
        self.range_count += locks.ranges.len();
        // An owner is replaced only if a forged state names it twice.
        if let Some(replaced) = self.by_node.entry(node).or_default().insert(owner, locks) {
            self.range_count -= replaced.ranges.len();
        }
        Ok(())
    }

    /// Releases the locks of `owner` on `node`, because that owner has closed a descriptor of the node.
    pub fn flush(&mut self, node: u64, owner: u64) {
        self.retain(node, |other_owner, _| other_owner != owner);
    }

    /// Releases the locks of each owner that first locked `node` through `handle`, which is being closed.
    pub fn release(&mut self, node: u64, handle: u64) {
        self.retain(node, |_, locks| {
            let stays = locks.handles.first() != Some(&handle);
            locks.handles.retain(|&other| other != handle);
            stays
        });
    }

    pub fn has_waiters(&self) -> bool {
        !self.waiters.is_empty()
    }

    /// Has the request `unique` wait for a lock.
    pub fn add_waiter(&mut self, unique: u64, node: u64, lock: LockIn) -> Result<()> {
        if self.waiters.len() == MAX_WAITERS {
            return Err(Errno::NOLCK);
        }
        self.waiters.push(Waiter { unique, node, lock });
        Ok(())
    }

    /// Ends the wait of each request that has the ID `unique`, and returns how many there were.
    pub fn remove_waiters(&mut self, unique: u64) -> usize {
        self.waiters.extract_if(.., |waiter| waiter.unique == unique).count()
    }

    /// Tries again for each lock that is waited for. `finish` gets the ID and the result of each request
    /// whose wait is over.
    pub fn retry_waiters(
        &mut self,
        nodes: &Nodes,
        handles: &mut Handles,
        mut finish: impl FnMut(u64, Result<()>),
    ) {
        for waiter in std::mem::take(&mut self.waiters) {
            match self.set(nodes, handles, waiter.node, &waiter.lock) {
                Err(Errno::AGAIN) => self.waiters.push(waiter),
                result => finish(waiter.unique, result),
            }
        }
    }

    /// Releases the locks on `node` of each owner for which `stays` returns false.
    fn retain(&mut self, node: u64, mut stays: impl FnMut(u64, &mut OwnerLocks) -> bool) {
        let Entry::Occupied(mut owners) = self.by_node.entry(node) else { return };
        for (_, released) in owners.get_mut().extract_if(|&owner, locks| !stays(owner, locks)) {
            self.range_count -= released.ranges.len();
        }
        if owners.get().is_empty() {
            owners.remove();
        }
    }
}
