//! The handles: the files and directories that the client has open.

use std::collections::{HashMap, HashSet};
use std::io::IoSlice;
use std::os::fd::OwnedFd;

use rustix::buffer::spare_capacity;
use rustix::fs::{FlockOperation, OFlags, SeekFrom, flock};
use rustix::io::{Errno, ReadWriteFlags, Result, pread, pwritev2};

use crate::nodes::clear_setid;
use crate::wire::{Body, MAX_DATA_BYTES, ReadWriteIn, flag};

/// A file or a directory that the client has open.
pub struct Handle {
    /// The open file. A handle that has lost its file or its locks has the error for every use instead.
    pub file: Result<OwnedFd>,
    /// The ID of the node that was opened.
    pub node: u64,
    pub flags: OFlags,
    /// The kind of `flock` that the handle holds. It is kept here because the kernel does not report it.
    pub flock: i32,
}

impl Handle {
    /// Makes a handle that holds no `flock`.
    pub fn new(file: Result<OwnedFd>, node: u64, flags: OFlags) -> Self {
        Self { file, node, flags, flock: libc::F_UNLCK }
    }

    /// Closes the file, and has every later use of the handle fail with `error`.
    fn fail_with(&mut self, error: Errno) {
        self.file = Err(error);
        self.flock = libc::F_UNLCK;
    }
}

/// The table of handles, by the IDs that the client knows them by. No ID is ever used twice.
#[derive(Default)]
pub struct Handles {
    by_id: HashMap<u64, Handle>,
    /// The number of handles of each node that has any.
    counts: HashMap<u64, usize>,
    last_id: u64,
}

/// Returns those of a client's open flags that the server uses too. `O_APPEND` is not among them, because
/// each write says for itself whether it appends.
pub fn open_flags(flags: u32) -> OFlags {
    OFlags::from_bits_retain(flags) & (OFlags::RWMODE | OFlags::TRUNC | OFlags::NOATIME)
}

/// Returns whether a file that was opened with `flags` can be mapped shared and writable.
pub fn is_read_write(flags: OFlags) -> bool {
    flags & OFlags::RWMODE == OFlags::RDWR
}

impl Handles {
    /// Gives a newly opened file a handle, and returns the handle's ID.
    pub fn add(&mut self, file: OwnedFd, node: u64, flags: OFlags) -> u64 {
        self.last_id += 1;
        self.insert(self.last_id, Handle::new(Ok(file), node, flags));
        self.last_id
    }

    /// Adds a handle under a given ID, as a restore does.
    pub fn insert(&mut self, id: u64, handle: Handle) {
        self.close(id);
        *self.counts.entry(handle.node).or_default() += 1;
        self.by_id.insert(id, handle);
    }

    pub fn close(&mut self, id: u64) {
        let Some(Handle { node, .. }) = self.by_id.remove(&id) else { return };
        if let Some(count @ 2..) = self.counts.remove(&node) {
            self.counts.insert(node, count - 1);
        }
    }

    /// Returns whether the node has a handle.
    pub fn is_open(&self, node: u64) -> bool {
        self.counts.contains_key(&node)
    }

    /// Returns whether the node has a handle that has lost its file or its locks.
    pub fn has_failed(&self, node: u64) -> bool {
        self.is_open(node) && self.by_id.values().any(|handle| handle.node == node && handle.file.is_err())
    }

    /// Returns each handle after its ID.
    pub fn iter(&self) -> impl Iterator<Item = (u64, &Handle)> {
        self.by_id.iter().map(|(&id, handle)| (id, handle))
    }

    /// Returns the highest ID that has been given out.
    pub fn last_id(&self) -> u64 {
        self.last_id
    }

    /// Has new handles get only IDs above `id`.
    pub fn set_last_id(&mut self, id: u64) {
        self.last_id = id;
    }

    /// Returns a handle's open file.
    pub fn file(&self, id: u64) -> Result<&OwnedFd> {
        self.by_id.get(&id).ok_or(Errno::BADF)?.file.as_ref().map_err(|error| *error)
    }

    /// Has every later use of a handle fail with `error`, unless it has failed before. Returns its node.
    pub fn fail(&mut self, id: u64, error: Errno) -> Option<u64> {
        let handle = self.by_id.get_mut(&id).filter(|handle| handle.file.is_ok())?;
        handle.fail_with(error);
        Some(handle.node)
    }

    /// Has every later use of the handles of some nodes fail with `error`. Returns each such handle's ID and
    /// its node's.
    pub fn revoke(&mut self, nodes: &HashSet<u64>, error: Errno) -> Vec<(u64, u64)> {
        let mut revoked = Vec::new();
        for (&id, handle) in self.by_id.iter_mut().filter(|(_, handle)| nodes.contains(&handle.node)) {
            handle.fail_with(error);
            revoked.push((id, handle.node));
        }
        revoked
    }

    /// Fails if the handle belongs to another node than `node`. Gates and locks go by the node that a request
    /// names, so a client must not pair that node with another's handle.
    pub fn check_node(&self, id: u64, node: u64) -> Result<()> {
        match self.by_id.get(&id) {
            Some(handle) if handle.node != node => Err(Errno::BADF),
            _ => Ok(()),
        }
    }

    /// Fails if the handle has lost its file or its locks. This is for a request that names a handle but is
    /// carried out on the node, so a handle that does not exist is no error.
    pub fn check_usable(&self, id: u64) -> Result<()> {
        if self.by_id.contains_key(&id) { self.file(id).map(drop) } else { Ok(()) }
    }

    /// Takes, changes or releases a handle's `flock`, without ever waiting.
    pub fn flock(&mut self, id: u64, kind: i32) -> Result<()> {
        let (operation, kind) = match kind {
            libc::F_RDLCK => (FlockOperation::NonBlockingLockShared, kind),
            libc::F_WRLCK => (FlockOperation::NonBlockingLockExclusive, kind),
            _ => (FlockOperation::Unlock, libc::F_UNLCK),
        };
        let result = flock(self.file(id)?, operation);
        self.by_id.entry(id).and_modify(|handle| match result {
            Ok(()) => handle.flock = kind,
            // Linux releases the old lock before it tries for the new one.
            Err(Errno::AGAIN) => handle.flock = libc::F_UNLCK,
            Err(_) => {}
        });
        result
    }

    /// Answers a `READ`.
    pub fn read(&self, request: &ReadWriteIn) -> Result<Vec<u8>> {
        read(self.file(request.handle)?, request)
    }

    /// Carries out a `WRITE`, and returns how many bytes were written.
    pub fn write(&self, request: &ReadWriteIn, bytes: &[u8]) -> Result<usize> {
        write(self.file(request.handle)?, request, bytes)
    }
}

/// Answers a `READ` from `file`.
pub fn read(file: &OwnedFd, request: &ReadWriteIn) -> Result<Vec<u8>> {
    let max_bytes = (request.size as usize).min(MAX_DATA_BYTES);
    // rustix asserts that the buffer has some spare capacity.
    let mut bytes = Vec::with_capacity(max_bytes.max(1));
    pread(file, spare_capacity(&mut bytes), request.offset)?;
    bytes.truncate(max_bytes);
    Ok(bytes)
}

/// Carries out a `WRITE` to `file`, and returns how many bytes were written.
pub fn write(file: &OwnedFd, request: &ReadWriteIn, bytes: &[u8]) -> Result<usize> {
    if request.fuse_flags & flag::WRITE_KILL_SUIDGID != 0 {
        clear_setid(file)?;
    }
    // An append ignores the client's offset, which is out of date if someone else has appended meanwhile.
    // A write from the client's page cache always belongs at its offset.
    let is_from_cache = request.fuse_flags & flag::WRITE_CACHE != 0;
    let appends = !is_from_cache && OFlags::from_bits_retain(request.flags).contains(OFlags::APPEND);
    let flags = if appends { ReadWriteFlags::APPEND } else { ReadWriteFlags::empty() };
    pwritev2(file, &[IoSlice::new(bytes)], request.offset, flags)
}

/// Answers an `LSEEK` for data or for a hole. The client carries out every other kind of seek by itself.
pub fn seek(file: &OwnedFd, mut arguments: Body) -> Result<u64> {
    let offset = arguments.take()?;
    let position = match arguments.take()? {
        libc::SEEK_DATA => SeekFrom::Data(offset),
        libc::SEEK_HOLE => SeekFrom::Hole(offset),
        _ => return Err(Errno::INVAL),
    };
    rustix::fs::seek(file, position)
}
