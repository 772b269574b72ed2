//! The client's record locks. The server takes each on the real file, so that it also holds against the
//! host's processes and against other sandboxes.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::os::fd::OwnedFd;

use rustix::fs::OFlags;
use rustix::io::{Errno, Result};

use crate::handles::Handles;
use crate::nodes::Nodes;
use crate::ofd::{self, OFFSET_MAX};
use crate::wal_index::{self, DmsLocks};
use crate::wire::{FileLock, LockIn, flag};

const MAX_WAITERS: usize = 1024;
/// The most locked ranges of all owners and nodes together. Each takes memory here and in the host's kernel.
const MAX_RANGES: usize = 1 << 16;

/// The record locks that one owner has on one node.
///
/// They are all open file description locks on one file. They are released when the owner closes any handle
/// of the node, or when the handle through which it first locked is released.
pub struct OwnerLocks {
    file: OwnedFd,
    /// The handles through which the owner has locked, in the order of their first use.
    pub handles: Vec<u64>,
    /// The locked ranges. This is a copy of the kernel's list, which cannot be read back.
    ranges: Vec<FileLock>,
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
    /// The locks that are not taken on the real file as they are. Each of their owners is in `by_node` too.
    dms: DmsLocks,
    waiters: Vec<Waiter>,
}

/// Returns the ranges that an owner has after it locks or unlocks `change`. As in the kernel, ranges of one
/// kind that touch are joined, and a range of another kind is cut back or split.
fn apply(ranges: &[FileLock], change: FileLock) -> Vec<FileLock> {
    let mut result = Vec::with_capacity(ranges.len() + 2);
    let mut new = FileLock { end: change.end.min(OFFSET_MAX), pid: 0, ..change };
    for &old in ranges {
        if old.kind == new.kind && old.start <= new.end + 1 && new.start <= old.end.saturating_add(1) {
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
        ofd::set_lock(&self.file, change)?;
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

    /// Returns all ranges that `owner` has locked on `node`.
    pub fn ranges(&self, node: u64, owner: u64) -> Vec<FileLock> {
        let own = self.by_node.get(&node).and_then(|owners| owners.get(&owner));
        own.iter().flat_map(|own| &own.ranges).copied().chain(self.dms.get(node, owner)).collect()
    }

    /// Returns the nodes that the client is using as the wal-indexes of SQLite databases.
    pub fn wal_indexes(&self) -> impl Iterator<Item = u64> {
        self.dms.nodes()
    }

    /// Returns whether another party is known to have a record lock on `node`, of which `file` is open. That
    /// cannot be known once the client has locked the node too.
    pub fn is_locked_by_others(&self, node: u64, file: &OwnedFd) -> bool {
        !self.by_node.contains_key(&node) && ofd::is_locked(file, 0, OFFSET_MAX) == Ok(true)
    }

    /// Answers a `GETLK`: returns a lock that conflicts with `lock`, or one of the kind `F_UNLCK`.
    pub fn find_conflict(
        &self,
        nodes: &Nodes,
        handles: &Handles,
        node: u64,
        lock: &LockIn,
    ) -> Result<FileLock> {
        let handle_file = handles.file(lock.handle)?;
        if self.dms.is_held(node) && self.dms.applies_to(nodes, node, lock.range) {
            let conflict = self.dms.find_conflict(node, lock.owner, lock.range.kind);
            return Ok(conflict.unwrap_or(wal_index::dms_lock(libc::F_UNLCK)));
        }
        // An owner's own locks are no conflict, so the question must go through the file that holds them.
        let own = self.by_node.get(&node).and_then(|owners| owners.get(&lock.owner));
        ofd::find_conflict(own.map_or(handle_file, |own| &own.file), lock.range)
    }

    /// Takes or releases a record lock or an `flock`, without ever waiting. A conflict is `EAGAIN`.
    pub fn set(&mut self, nodes: &Nodes, handles: &mut Handles, node: u64, lock: &LockIn) -> Result<()> {
        handles.file(lock.handle)?;
        if lock.flags & flag::LK_FLOCK != 0 {
            return handles.flock(lock.handle, lock.range.kind);
        }
        let is_dms = self.dms.applies_to(nodes, node, lock.range);
        let Some(own) = self.by_node.get_mut(&node).and_then(|owners| owners.get_mut(&lock.owner)) else {
            return self.add_owner(nodes, node, lock.owner, &[lock.handle], &[lock.range], is_dms);
        };
        if is_dms {
            self.dms.lock(nodes, node, lock.owner, lock.range.kind)?;
        } else {
            let other_ranges = self.range_count - own.ranges.len();
            own.set(lock.range, MAX_RANGES - other_ranges)?;
            self.range_count = other_ranges + own.ranges.len();
            if wal_index::covers_dms(lock.range) {
                self.dms.unlock(node, lock.owner);
            }
        }
        if !own.handles.contains(&lock.handle) {
            own.handles.push(lock.handle);
        }
        Ok(())
    }

    /// Locks `ranges` for an owner that has no lock on `node` yet. The owner gets all of them or none.
    /// `has_dms` says that the node is a wal-index, and that the ranges include its DMS byte.
    pub fn add_owner(
        &mut self,
        nodes: &Nodes,
        node: u64,
        owner: u64,
        handles: &[u64],
        ranges: &[FileLock],
        has_dms: bool,
    ) -> Result<()> {
        let inode = nodes.get(node)?;
        let file = inode.open(OFlags::RDWR).or_else(|_| inode.open(OFlags::RDONLY))?;
        let mut locks = OwnerLocks { file, handles: handles.into(), ranges: Vec::new() };
        let dms = ranges.iter().find(|&&range| has_dms && wal_index::covers_dms(range));
        let without_dms = dms.map(|_| apply(ranges, wal_index::dms_lock(libc::F_UNLCK)));
        for &range in without_dms.as_deref().unwrap_or(ranges) {
            locks.set(range, MAX_RANGES - self.range_count)?;
        }
        if let Some(dms) = dms {
            self.dms.lock(nodes, node, owner, dms.kind)?;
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

    /// Releases the locks of all owners on `node`.
    pub fn release_all(&mut self, node: u64) {
        self.retain(node, |_, _| false);
    }

    pub fn is_locked(&self, node: u64) -> bool {
        self.by_node.contains_key(&node)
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

    /// Tries again for each lock that is waited for. `finish` gets the ID, the node and the result of each
    /// request whose wait is over.
    pub fn retry_waiters(
        &mut self,
        nodes: &Nodes,
        handles: &mut Handles,
        mut finish: impl FnMut(u64, u64, Result<()>),
    ) {
        for waiter in std::mem::take(&mut self.waiters) {
            match self.set(nodes, handles, waiter.node, &waiter.lock) {
                Err(Errno::AGAIN) => self.waiters.push(waiter),
                result => finish(waiter.unique, waiter.node, result),
            }
        }
    }

    /// Releases the locks on `node` of each owner for which `stays` returns false.
    fn retain(&mut self, node: u64, mut stays: impl FnMut(u64, &mut OwnerLocks) -> bool) {
        let Entry::Occupied(mut owners) = self.by_node.entry(node) else { return };
        for (owner, released) in owners.get_mut().extract_if(|&owner, locks| !stays(owner, locks)) {
            self.range_count -= released.ranges.len();
            self.dms.unlock(node, owner);
        }
        if owners.get().is_empty() {
            owners.remove();
        }
    }
}
