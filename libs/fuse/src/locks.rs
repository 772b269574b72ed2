//! The client's file locks, taken for real, so that they hold against the host and other sandboxes.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::os::fd::{AsRawFd, OwnedFd};

use rustix::fs::{FlockOperation, OFlags, flock};
use rustix::io::{Errno, Result};

use crate::files::Files;
use crate::nodes::Nodes;
use crate::wire::{Lock, Range};

const MOST_WAITERS: usize = 1024;
const TO_THE_END: u64 = i64::MAX.cast_unsigned();

#[derive(Default)]
pub struct Locks {
    /// By node, then by owner. An owner's record locks all hang on one open file, and go when it
    /// closes any handle of the node, or when the handle that it first used is released.
    owners: HashMap<u64, HashMap<u64, (u64, OwnedFd)>>,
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

impl Locks {
    pub fn has_waiters(&self) -> bool {
        !self.waiters.is_empty()
    }

    pub fn wait(&mut self, unique: u64, node: u64, lock: Lock) -> Result<()> {
        if self.waiters.len() == MOST_WAITERS {
            return Err(Errno::NOLCK);
        }
        self.waiters.push((unique, node, lock));
        Ok(())
    }

    /// The lock that stands in the way, if any.
    pub fn test(&self, files: &Files, node: u64, lock: &Lock) -> Result<Range> {
        let own = self.owners.get(&node).and_then(|owners| owners.get(&lock.owner));
        control(own.map_or(files.get(lock.handle), |(_, file)| Ok(file))?, libc::F_OFD_GETLK, lock.range)
    }

    /// Never waits.
    pub fn set(&mut self, nodes: &Nodes, files: &Files, node: u64, lock: &Lock) -> Result<()> {
        let (handle, inode) = (files.get(lock.handle)?, nodes.get(node)?);
        if lock.is_flock & 1 != 0 {
            return flock(
                handle,
                match lock.range.kind {
                    libc::F_RDLCK => FlockOperation::NonBlockingLockShared,
                    libc::F_WRLCK => FlockOperation::NonBlockingLockExclusive,
                    _ => FlockOperation::Unlock,
                },
            );
        }
        if let Some((_, file)) = self.owners.get(&node).and_then(|owners| owners.get(&lock.owner)) {
            return control(file, libc::F_OFD_SETLK, lock.range).map(drop);
        }
        let file = inode.open(OFlags::RDWR).or_else(|_| inode.open(OFlags::RDONLY))?;
        control(&file, libc::F_OFD_SETLK, lock.range)?;
        self.owners.entry(node).or_default().insert(lock.owner, (lock.handle, file));
        Ok(())
    }

    /// Gives up the record locks on `node` of each owner and handle for which `goes` holds.
    pub fn release(&mut self, node: u64, goes: impl Fn(u64, u64) -> bool) {
        if let Entry::Occupied(mut owners) = self.owners.entry(node) {
            owners.get_mut().retain(|&owner, &mut (handle, _)| !goes(owner, handle));
            if owners.get().is_empty() {
                owners.remove();
            }
        }
    }
}
