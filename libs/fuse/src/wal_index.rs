//! Keeps each SQLite database in WAL mode to one party at a time.
//!
//! All connections to such a database map its wal-index, the file `NAME-shm`, and rely on seeing each other's
//! stores at once. The client's processes do, because they share a page cache. A process of the host or of
//! another client does not, and would overwrite their commits.
//!
//! Before SQLite maps a wal-index, it takes a shared lock on the byte that it calls the deadman switch (DMS),
//! and it keeps that lock until it has unmapped the file. So for as long as any of the client's processes has
//! a lock on that byte, the server has an exclusive lock on the real byte, and decides among those processes
//! by itself. Whoever comes second is told that the byte is locked. SQLite tries again for ten seconds, and
//! then fails with `SQLITE_PROTOCOL`.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::os::fd::OwnedFd;

use rustix::fs::OFlags;
use rustix::io::{Errno, Result};

use crate::nodes::Nodes;
use crate::ofd;
use crate::wire::FileLock;

/// The first of the bytes that SQLite locks in a wal-index: `UNIX_SHM_BASE`.
const FIRST_LOCK_BYTE: u64 = 120;
/// The last of those bytes: `UNIX_SHM_DMS`.
const DMS_BYTE: u64 = 128;

/// Returns a lock of the given kind on the DMS byte.
pub fn dms_lock(kind: i32) -> FileLock {
    FileLock { start: DMS_BYTE, end: DMS_BYTE, kind, pid: 0 }
}

/// Returns whether `range` includes the DMS byte.
pub fn covers_dms(range: FileLock) -> bool {
    (range.start..=range.end).contains(&DMS_BYTE)
}

/// Returns whether `range` is a lock on the DMS byte, which may have been joined with SQLite's other locks.
pub fn ends_with_dms(range: FileLock) -> bool {
    (FIRST_LOCK_BYTE..=DMS_BYTE).contains(&range.start) && range.end == DMS_BYTE
}

/// The paths of the files that a wal-index describes.
pub struct Database {
    pub main: Vec<u8>,
    pub wal: Vec<u8>,
}

impl Database {
    /// Returns the database that `path` belongs to, if that path is named like a wal-index.
    pub fn of_wal_index(path: &[u8]) -> Option<Self> {
        let main = path.strip_suffix(b"-shm")?;
        Some(Self { main: main.into(), wal: [main, b"-wal"].concat() })
    }

    /// Returns the database that a node belongs to, if that node is named like a wal-index.
    pub fn of_node(nodes: &Nodes, node: u64) -> Option<Self> {
        Self::of_wal_index(&nodes.path(node)?)
    }
}

/// The client's locks on the DMS bytes, by the node of the wal-index.
#[derive(Default)]
pub struct DmsLocks(HashMap<u64, Holders>);

/// The owners that have locked one DMS byte.
struct Holders {
    /// The file that has the exclusive lock on the real byte.
    _file: OwnedFd,
    owners: HashSet<u64>,
    /// The kind of lock that all of the owners have.
    kind: i32,
}

impl DmsLocks {
    /// Returns whether `range` asks for a lock on the DMS byte of a wal-index, and on nothing else.
    pub fn applies_to(&self, nodes: &Nodes, node: u64, range: FileLock) -> bool {
        (range.start, range.end) == (DMS_BYTE, DMS_BYTE)
            && matches!(range.kind, libc::F_RDLCK | libc::F_WRLCK)
            && (self.is_held(node) || Database::of_node(nodes, node).is_some())
    }

    /// Returns whether any of the client's owners has locked the DMS byte of `node`.
    pub fn is_held(&self, node: u64) -> bool {
        self.0.contains_key(&node)
    }

    /// Returns the nodes whose DMS bytes are locked.
    pub fn nodes(&self) -> impl Iterator<Item = u64> {
        self.0.keys().copied()
    }

    /// Returns the lock that `owner` has on the DMS byte of `node`.
    pub fn get(&self, node: u64, owner: u64) -> Option<FileLock> {
        let holders = self.0.get(&node).filter(|holders| holders.owners.contains(&owner))?;
        Some(dms_lock(holders.kind))
    }

    /// Returns the lock of another of the client's owners that keeps `owner` from a lock of this kind.
    pub fn find_conflict(&self, node: u64, owner: u64, kind: i32) -> Option<FileLock> {
        let holders = self.0.get(&node)?;
        let has_others = holders.owners.len() > usize::from(holders.owners.contains(&owner));
        let is_exclusive = kind == libc::F_WRLCK || holders.kind == libc::F_WRLCK;
        (has_others && is_exclusive).then(|| dms_lock(holders.kind))
    }

    /// Locks the DMS byte for `owner`. A conflict is `EAGAIN`, and so is any lock that another party has.
    pub fn lock(&mut self, nodes: &Nodes, node: u64, owner: u64, kind: i32) -> Result<()> {
        if self.find_conflict(node, owner, kind).is_some() {
            return Err(Errno::AGAIN);
        }
        let holders = match self.0.entry(node) {
            Entry::Occupied(holders) => holders.into_mut(),
            Entry::Vacant(vacant) => {
                let file = nodes.get(node)?.open(OFlags::RDWR).map_err(conflict_if_read_only)?;
                ofd::set_lock(&file, dms_lock(libc::F_WRLCK))?;
                vacant.insert(Holders { _file: file, owners: HashSet::new(), kind })
            }
        };
        holders.owners.insert(owner);
        holders.kind = kind;
        Ok(())
    }

    /// Releases the lock of `owner`, if it has one. The real byte is released with the last owner.
    pub fn unlock(&mut self, node: u64, owner: u64) {
        let Entry::Occupied(mut holders) = self.0.entry(node) else { return };
        holders.get_mut().owners.remove(&owner);
        if holders.get().owners.is_empty() {
            holders.remove();
        }
    }
}

/// SQLite locks the DMS byte of a read-only wal-index only to join another party that has it locked.
fn conflict_if_read_only(error: Errno) -> Errno {
    if error == Errno::ROFS { Errno::AGAIN } else { error }
}
