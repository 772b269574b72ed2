//! Decides whether the client may map a file shared and writable.
//!
//! Such a mapping lives in the client's page cache. It shows nobody else's stores, and the client writes it
//! back in whole pages, so only one party may have one. A kernel does not tell its FUSE server of an `mmap`.
//! But the mapping needs a handle that is open for reading and writing, and a kernel refuses `MAP_SHARED` with
//! `ENODEV` on a handle that the server has marked `FOPEN_DIRECT_IO`. Reads, writes, locks and private
//! mappings all work on such a handle.
//!
//! So the first client that opens a file for reading and writing claims it, until it has closed the last such
//! handle, and the handles of all other clients are marked. A claim is a read lock on the file's directory,
//! at an offset that stands for the file. A lock on the file itself would block the programs that lock the
//! whole file, while a directory cannot have the write lock that a read lock would block.
//!
//! The host's processes make no claims. A record lock on the file is taken as a sign that one of them may
//! have it mapped. Where there was no sign, [`PageDigests`] keeps the client from overwriting their changes.

use std::collections::hash_map::Entry;
use std::collections::{BTreeSet, HashMap};
use std::os::fd::OwnedFd;

use rustix::fs::OFlags;
use rustix::io::{Errno, Result};

use crate::handles::Handles;
use crate::nodes::{Identity, Nodes, unless_shortage};
use crate::ofd::{self, OFFSET_MAX};
use crate::page_digests::PageDigests;
use crate::wal_index::Database;
use crate::wire::{FileLock, ReadWriteIn, flag};

/// The most files that a client can claim. Each claim takes a descriptor here and a lock in the host's kernel.
const MAX_CLAIMS: usize = 1 << 16;
/// How often a server tries for a claim while another server is trying for it too.
const CLAIM_ATTEMPTS: usize = 4;

/// The files that the client has open for reading and writing.
#[derive(Default)]
pub struct Mappings {
    by_node: HashMap<u64, OpenFile>,
    /// The number of files in `by_node` that have a claim.
    claim_count: usize,
    digests: PageDigests,
}

struct OpenFile {
    /// The handles that are open for reading and writing.
    handles: BTreeSet<u64>,
    /// The first handle decides this for all later ones. If some handles could be mapped and others bypassed
    /// the page cache, the client's own processes would not see each other's writes.
    claim: Option<Claim>,
}

/// The right to map a file.
struct Claim {
    /// The directory that has the lock, unless the file needs no lock or none can be taken.
    _directory: Option<OwnedFd>,
}

/// What is known of the other parties when a handle is added.
#[derive(Clone, Copy, PartialEq)]
pub enum Others {
    /// Only a claim would show that there is another party.
    Unknown,
    /// Another party has a record lock on the file.
    HaveLock,
    /// The handle is being restored, and the client had no claim when it was saved.
    HadClaim,
}

impl Mappings {
    /// Adds a handle that is open for reading and writing, and returns whether the client may map it.
    pub fn add(&mut self, nodes: &Nodes, node: u64, handle: u64, others: Others) -> Result<bool> {
        let file = match self.by_node.entry(node) {
            Entry::Occupied(file) => file.into_mut(),
            Entry::Vacant(vacant) => {
                let has_room = self.claim_count < MAX_CLAIMS;
                let claim = if has_room { Claim::take(nodes, node, others)? } else { None };
                self.claim_count += usize::from(claim.is_some());
                vacant.insert(OpenFile { handles: BTreeSet::new(), claim })
            }
        };
        file.handles.insert(handle);
        Ok(file.claim.is_some())
    }

    /// Removes a handle that is closed or has failed. The claim ends with the last handle of its file.
    pub fn remove(&mut self, node: u64, handle: u64) {
        let Some(file) = self.by_node.get_mut(&node) else { return };
        file.handles.remove(&handle);
        if file.handles.is_empty() {
            self.claim_count -= usize::from(file.claim.is_some());
            self.by_node.remove(&node);
            self.digests.forget_from(node, 0);
        }
    }

    /// Returns whether the client has the file open for reading and writing, but may not map it.
    pub fn is_refused(&self, node: u64) -> bool {
        self.by_node.get(&node).is_some_and(|file| file.claim.is_none())
    }

    /// Answers a `READ`.
    pub fn read(&mut self, handles: &Handles, node: u64, request: &ReadWriteIn) -> Result<Vec<u8>> {
        let bytes = handles.read(request)?;
        // Only a read that bypasses the page cache names a lock owner.
        let fills_cache = request.fuse_flags & flag::READ_LOCKOWNER == 0;
        if fills_cache && self.claimed_file(handles, node).is_some() {
            self.digests.note_read(node, request.offset, request.size.into(), &bytes);
        }
        Ok(bytes)
    }

    /// Carries out a `WRITE`, and returns how many bytes were written.
    ///
    /// Mapped pages are refused with `EIO` if they would overwrite another party's changes, or if the client
    /// has no claim, as when it is a clone that inherited the mapping. The client's kernel reports that error
    /// at the next `msync`, `fsync` or `close`.
    pub fn write(
        &mut self,
        handles: &Handles,
        node: u64,
        request: &ReadWriteIn,
        bytes: &[u8],
    ) -> Result<usize> {
        let is_mapped = request.fuse_flags & flag::WRITE_CACHE != 0;
        let write = || handles.write(request, bytes);
        match self.claimed_file(handles, node) {
            Some(file) if is_mapped => self.digests.write_back(file, node, request.offset, bytes, write),
            Some(file) => self.digests.write_through(file, node, request.offset, bytes, write),
            None if is_mapped && self.is_refused(node) => Err(Errno::IO),
            None => write(),
        }
    }

    /// Notes that the client has itself changed the file from `offset` on, other than by a `WRITE`.
    pub fn note_change(&mut self, node: u64, offset: u64) {
        self.digests.forget_from(node, offset);
    }

    /// Returns a readable descriptor of the node's file, if the client has claimed that file.
    fn claimed_file<'a>(&self, handles: &'a Handles, node: u64) -> Option<&'a OwnedFd> {
        let file = self.by_node.get(&node).filter(|file| file.claim.is_some())?;
        handles.file(*file.handles.first()?).ok()
    }
}

impl Claim {
    /// Claims a file. Returns `None` if another party may have it mapped.
    fn take(nodes: &Nodes, node: u64, others: Others) -> Result<Option<Self>> {
        let path = nodes.path(node);
        // A wal-index is kept to one party by its own lock, which the party that comes second can wait for.
        let database = path.as_deref().and_then(Database::of_wal_index);
        if database.is_some_and(|database| nodes.open_path(&database.wal, OFlags::PATH).is_ok()) {
            return Ok(Some(Self { _directory: None }));
        }
        if others != Others::Unknown {
            return Ok(None);
        }
        let Some(path) = path else { return Ok(Some(Self { _directory: None })) };
        Ok(match unless_shortage(lock_directory(nodes, &path, nodes.get(node)?.identity))? {
            Some(None) => None,
            locked => Some(Self { _directory: locked.flatten() }),
        })
    }
}

/// Locks the byte that stands for a file in the directory of `path`, and returns that directory. Returns
/// `None` if another server has locked the byte.
fn lock_directory(nodes: &Nodes, path: &[u8], file: Identity) -> Result<Option<OwnedFd>> {
    let parent = path.iter().rposition(|&byte| byte == b'/').map_or(&b"."[..], |slash| &path[..slash]);
    let directory = nodes.open_path(parent, OFlags::RDONLY | OFlags::DIRECTORY)?;
    let (major, minor) = file.device;
    let offset = (file.inode ^ (u64::from(major) << 52) ^ (u64::from(minor) << 32)) & OFFSET_MAX;
    let set_lock = |kind| ofd::set_lock(&directory, FileLock { start: offset, end: offset, kind, pid: 0 });
    // Read locks do not exclude each other, so a server has the claim only if its lock turns out to be alone.
    for _ in 0..CLAIM_ATTEMPTS {
        set_lock(libc::F_RDLCK)?;
        if !ofd::is_locked(&directory, offset, offset)? {
            return Ok(Some(directory));
        }
        set_lock(libc::F_UNLCK)?;
    }
    Ok(None)
}
