//! The client's file locks, taken for real, so that they hold against the host and other sandboxes.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::os::fd::{AsRawFd, OwnedFd};

use rustix::fs::OFlags;
use rustix::io::{Errno, Result};

use crate::files::Files;
use crate::nodes::Nodes;
use crate::wire::{Lock, Range};

const MAX_WAITERS: usize = 1024;
/// For all owners and nodes together. Each takes memory here and in the host's kernel.
const MAX_RANGES: usize = 1 << 16;
const TO_THE_END: u64 = i64::MAX.cast_unsigned();

/// One owner's record locks on one node. They all hang on one open file, and go when the owner closes
/// any handle of the node, or when the handle that it first used is released.
pub struct Held {
    file: OwnedFd,
    /// Those through which it has locked, in the order of their first use.
    pub handles: Vec<u64>,
    /// A copy of the kernel's list, which cannot be read back.
    pub ranges: Vec<Range>,
}

#[derive(Default)]
pub struct Locks {
    /// By node, then by owner.
    owners: HashMap<u64, HashMap<u64, Held>>,
    /// How many ranges they hold.
    ranges: usize,
    /// Requests that wait for a lock: their numbers, their nodes and what they want.
    pub waiters: Vec<(u64, u64, Lock)>,
}

#[expect(unsafe_code, reason = "rustix has no locks on open files")]
fn control(file: &OwnedFd, command: i32, range: Range) -> Result<Range> {
    let number = |value: u64| i64::try_from(value).or(Err(Errno::INVAL));
    let length = range.end.checked_sub(range.start).ok_or(Errno::INVAL)?;
    let mut lock = libc::flock {
        l_type: range.kind.try_into().or(Err(Errno::INVAL))?,
        l_whence: 0,
        l_start: number(range.start)?,
        l_len: if range.end >= TO_THE_END { 0 } else { number(length + 1)? },
        l_pid: 0,
    };
    // SAFETY: these commands read and write one `flock`.
    if unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut lock) } < 0 {
        return Err(Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO));
    }
    let (start, length) = (lock.l_start.cast_unsigned(), lock.l_len.cast_unsigned());
    let end = if length == 0 { TO_THE_END } else { start + length - 1 };
    Ok(Range { start, end, kind: lock.l_type.into(), pid: 0 })
}

impl Held {
    /// Changes nothing if that would leave it with more than `most` ranges.
    fn set(&mut self, range: Range, most: usize) -> Result<()> {
        let mut ranges = Vec::with_capacity(self.ranges.len() + 2);
        let mut new = Range { end: range.end.min(TO_THE_END), pid: 0, ..range };
        for &old in &self.ranges {
            if old.kind == new.kind && old.start <= new.end + 1 && new.start <= old.end + 1 {
                (new.start, new.end) = (new.start.min(old.start), new.end.max(old.end));
                continue;
            }
            if old.start < new.start {
                ranges.push(Range { end: old.end.min(new.start - 1), ..old });
            }
            if old.end > new.end {
                ranges.push(Range { start: old.start.max(new.end + 1), ..old });
            }
        }
        ranges.extend((new.kind != libc::F_UNLCK).then_some(new));
        if ranges.len() > most {
            return Err(Errno::NOLCK);
        }
        control(&self.file, libc::F_OFD_SETLK, range)?;
        // Room that is left over would not be counted.
        ranges.shrink_to_fit();
        self.ranges = ranges;
        Ok(())
    }
}

impl Locks {
    /// With their nodes and their owners.
    pub fn all(&self) -> impl Iterator<Item = (u64, u64, &Held)> {
        let all = self.owners.iter();
        all.flat_map(|(&node, owners)| owners.iter().map(move |(&owner, held)| (node, owner, held)))
    }

    pub fn has_waiters(&self) -> bool {
        !self.waiters.is_empty()
    }

    pub fn wait(&mut self, unique: u64, node: u64, lock: Lock) -> Result<()> {
        if self.waiters.len() == MAX_WAITERS {
            return Err(Errno::NOLCK);
        }
        self.waiters.push((unique, node, lock));
        Ok(())
    }

    /// The lock that stands in the way, if any.
    pub fn test(&self, files: &Files, node: u64, lock: &Lock) -> Result<Range> {
        let own = self.owners.get(&node).and_then(|owners| owners.get(&lock.owner));
        let handle = files.get(lock.handle)?;
        control(own.map_or(handle, |held| &held.file), libc::F_OFD_GETLK, lock.range)
    }

    /// Never waits.
    pub fn set(&mut self, nodes: &Nodes, files: &mut Files, node: u64, lock: &Lock) -> Result<()> {
        files.get(lock.handle)?;
        if lock.is_flock & 1 != 0 {
            return files.flock(lock.handle, lock.range.kind);
        }
        let Some(held) = self.owners.get_mut(&node).and_then(|owners| owners.get_mut(&lock.owner)) else {
            return self.take_first(nodes, node, lock.owner, &[lock.handle], &[lock.range]);
        };
        let others = self.ranges - held.ranges.len();
        held.set(lock.range, MAX_RANGES - others)?;
        self.ranges = others + held.ranges.len();
        if !held.handles.contains(&lock.handle) {
            held.handles.push(lock.handle);
        }
        Ok(())
    }

    /// For an owner that has no lock on `node`. It gets all of `ranges` or none.
    pub fn take_first(
        &mut self,
        nodes: &Nodes,
        node: u64,
        owner: u64,
        handles: &[u64],
        ranges: &[Range],
    ) -> Result<()> {
        let inode = nodes.get(node)?;
        let file = inode.open(OFlags::RDWR).or_else(|_| inode.open(OFlags::RDONLY))?;
        let mut held = Held { file, handles: handles.into(), ranges: Vec::new() };
        ranges.iter().try_for_each(|&range| held.set(range, MAX_RANGES - self.ranges))?;
        self.ranges += held.ranges.len();
        // Only a forged state names an owner twice.
        let replaced = self.owners.entry(node).or_default().insert(owner, held);
        self.ranges -= replaced.map_or(0, |held| held.ranges.len());
        Ok(())
    }

    /// `owner` has closed a descriptor of `node`.
    pub fn flush(&mut self, node: u64, owner: u64) {
        self.retain(node, |&other, _| other != owner);
    }

    pub fn release(&mut self, node: u64, handle: u64) {
        self.retain(node, |_, held| {
            let stays = held.handles.first() != Some(&handle);
            held.handles.retain(|&other| other != handle);
            stays
        });
    }

    fn retain(&mut self, node: u64, mut stays: impl FnMut(&u64, &mut Held) -> bool) {
        if let Entry::Occupied(mut owners) = self.owners.entry(node) {
            let gone = owners.get_mut().extract_if(|owner, held| !stays(owner, held));
            self.ranges -= gone.map(|(_, held)| held.ranges.len()).sum::<usize>();
            if owners.get().is_empty() {
                owners.remove();
            }
        }
    }
}
