//! The files and directories that the client has open.

use std::collections::HashMap;
use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;

use rustix::buffer::spare_capacity;
use rustix::fs::{FileType, FlockOperation, OFlags, RawDir, SeekFrom, flock, seek};
use rustix::io::{Errno, ReadWriteFlags, Result, pread, pwritev2};
use zerocopy::IntoBytes;

use crate::nodes::clear_setid;
use crate::wire::{DirectoryEntry, MAX_DATA_BYTES, OpenOut, Transfer};

pub struct Handle {
    /// Or the answer to each use of it, if a restore could not get back its file or its locks.
    pub file: Result<OwnedFd>,
    pub node: u64,
    pub flags: OFlags,
    /// The kind of `flock` that it holds, which the kernel would not tell.
    pub flock: i32,
}

#[derive(Default)]
pub struct Files {
    open: HashMap<u64, Handle>,
    pub last_handle: u64,
}

/// Those of a client's flags that mean the same here. Each write says for itself whether it appends.
pub fn open_flags(flags: u32) -> OFlags {
    OFlags::from_bits_retain(flags) & (OFlags::RWMODE | OFlags::TRUNC | OFlags::NOATIME)
}

fn room(transfer: &Transfer) -> usize {
    (transfer.size as usize).min(MAX_DATA_BYTES)
}

impl Files {
    pub fn add(&mut self, file: OwnedFd, node: u64, flags: OFlags) -> OpenOut {
        self.last_handle += 1;
        self.insert(self.last_handle, Handle { file: Ok(file), node, flags, flock: libc::F_UNLCK });
        OpenOut { handle: self.last_handle, unused: 0 }
    }

    pub fn insert(&mut self, id: u64, handle: Handle) {
        self.open.insert(id, handle);
    }

    pub fn all(&self) -> impl Iterator<Item = (u64, &Handle)> {
        self.open.iter().map(|(&id, handle)| (id, handle))
    }

    pub fn get(&self, handle: u64) -> Result<&OwnedFd> {
        self.open.get(&handle).ok_or(Errno::BADF)?.file.as_ref().map_err(|error| *error)
    }

    /// Its holder counts on a lock that it no longer has, and must not go on as if it did.
    pub fn lose(&mut self, handle: u64) {
        if let Some(handle) = self.open.get_mut(&handle).filter(|handle| handle.file.is_ok()) {
            (handle.file, handle.flock) = (Err(Errno::IO), libc::F_UNLCK);
        }
    }

    /// Closes the files of these nodes, and returns their handles with their nodes.
    pub fn revoke(&mut self, is_gone: impl Fn(u64) -> bool) -> Vec<(u64, u64)> {
        let revoke = |(&id, handle): (&u64, &mut Handle)| {
            (handle.file, handle.flock) = (Err(Errno::STALE), libc::F_UNLCK);
            (id, handle.node)
        };
        self.open.iter_mut().filter(|(_, handle)| is_gone(handle.node)).map(revoke).collect()
    }

    /// Gates and locks go by a request's node, so its handle must not be another's.
    pub fn check_node(&self, handle: u64, node: u64) -> Result<()> {
        if self.open.get(&handle).is_some_and(|open| open.node != node) { Err(Errno::BADF) } else { Ok(()) }
    }

    /// For a request that names a handle but is carried out on its node.
    pub fn check(&self, handle: u64) -> Result<()> {
        if self.open.contains_key(&handle) { self.get(handle).map(drop) } else { Ok(()) }
    }

    /// Never waits.
    pub fn flock(&mut self, handle: u64, kind: i32) -> Result<()> {
        let (operation, kind) = match kind {
            libc::F_RDLCK => (FlockOperation::NonBlockingLockShared, kind),
            libc::F_WRLCK => (FlockOperation::NonBlockingLockExclusive, kind),
            _ => (FlockOperation::Unlock, libc::F_UNLCK),
        };
        let taken = flock(self.get(handle)?, operation);
        self.open.entry(handle).and_modify(|handle| match taken {
            Ok(()) => handle.flock = kind,
            // Linux gives up the old lock before it tries for the new.
            Err(Errno::AGAIN) => handle.flock = libc::F_UNLCK,
            Err(_) => {}
        });
        taken
    }

    pub fn close(&mut self, handle: u64) {
        self.open.remove(&handle);
    }

    pub fn read(&self, transfer: &Transfer) -> Result<Vec<u8>> {
        // rustix asserts that there is some room.
        let mut bytes = Vec::with_capacity(room(transfer).max(1));
        pread(self.get(transfer.handle)?, spare_capacity(&mut bytes), transfer.offset)?;
        bytes.truncate(room(transfer));
        Ok(bytes)
    }

    pub fn write(&self, transfer: &Transfer, bytes: &[u8]) -> Result<usize> {
        let (from_cache, clears_setid) = (transfer.own_flags & 1 != 0, transfer.own_flags & 4 != 0);
        let file = self.get(transfer.handle)?;
        if clears_setid {
            clear_setid(file)?;
        }
        // The client's idea of the end is out of date if someone else has appended meanwhile.
        let appends = !from_cache && OFlags::from_bits_retain(transfer.flags).contains(OFlags::APPEND);
        let flags = if appends { ReadWriteFlags::APPEND } else { ReadWriteFlags::empty() };
        pwritev2(file, &[IoSlice::new(bytes)], transfer.offset, flags)
    }

    pub fn list(&self, transfer: &Transfer, mut number: impl FnMut(u64) -> u64) -> Result<Vec<u8>> {
        let (directory, mut listed) = (self.get(transfer.handle)?, Vec::new());
        seek(directory, SeekFrom::Start(transfer.offset))?;
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut entries = RawDir::new(directory, &mut buffer);
        while let Some(entry) = entries.next().transpose()? {
            let name = entry.file_name().to_bytes();
            let end = (listed.len() + size_of::<DirectoryEntry>() + name.len()).next_multiple_of(8);
            if end > room(transfer) {
                break;
            }
            let kind = Some(entry.file_type()).filter(|&kind| kind != FileType::Unknown);
            let header = DirectoryEntry {
                inode: number(entry.ino()),
                next: entry.next_entry_cookie(),
                length: name.len().try_into().or(Err(Errno::NAMETOOLONG))?,
                kind: kind.map_or(0, |kind| kind.as_raw_mode() >> 12),
            };
            listed.extend([header.as_bytes(), name].concat());
            listed.resize(end, 0);
        }
        Ok(listed)
    }
}
