//! The nodes: the inodes that the client has looked up, each held by an `O_PATH` descriptor.

use std::collections::{HashMap, HashSet};
use std::ffi::CStr;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use rustix::fs::{
    AtFlags, CWD, FileType, Gid, Mode, OFlags, PROC_SUPER_MAGIC, ResolveFlags, Statx, StatxFlags, Timespec,
    Timestamps, UTIME_NOW, UTIME_OMIT, Uid, chmod, chownat, fstatfs, fstatvfs, ftruncate, open, openat,
    openat2, readlinkat, statx, utimensat,
};
use rustix::io::{Errno, Result};

use crate::inode_numbers::{Device, InodeNumbers};
use crate::wire::{Attr, AttrOut, EntryOut, ROOT, SetattrIn, StatfsOut, fattr};

/// For how long a client may cache a directory that is not [watched](crate::cache), which spares it a round trip for
/// each component of a path. It may cache nothing about any other kind of file that is not watched.
const DIRECTORY_CACHE_SECONDS: u64 = 1;
/// The block size that files report. Programs size their buffers by it, and each write is a round trip.
const REPORTED_BLOCK_BYTES: u32 = 64 << 10;
/// What the kernel appends to the path of an open file that has been removed or replaced.
const DELETED_SUFFIX: &[u8] = b" (deleted)";

/// What tells one node from another. It includes the mount, so an inode that is on both a read-only and a
/// writable mount is two nodes.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Identity {
    pub mount: u64,
    pub device: Device,
    pub inode: u64,
}

/// An inode that the client knows.
pub struct Node {
    pub fd: OwnedFd,
    pub kind: FileType,
    pub identity: Identity,
    /// The number of lookups that the client has not forgotten yet.
    pub lookups: u64,
    /// If the inode is a restored copy of a deleted file, this is the path from the root that the deleted file had.
    pub former_path: Option<Box<[u8]>>,
}

/// The table of nodes, by the IDs that the client knows them by. No ID is ever used twice.
#[derive(Default)]
pub struct Nodes {
    by_id: HashMap<u64, Node>,
    ids: HashMap<Identity, u64>,
    last_id: u64,
}

impl Identity {
    pub fn of(metadata: &Statx) -> Self {
        let device = (metadata.stx_dev_major, metadata.stx_dev_minor);
        Self { mount: metadata.stx_mnt_id, device, inode: metadata.stx_ino }
    }
}

pub fn metadata(fd: impl AsFd) -> Result<Statx> {
    statx(fd, c"", AtFlags::EMPTY_PATH, StatxFlags::BASIC_STATS | StatxFlags::MNT_ID)
}

/// Returns a path to the inode of `fd` itself, even if that is a symbolic link. The path is relative to
/// `/proc/self/fd`, which is the server's working directory.
pub fn fd_path(fd: impl AsFd) -> String {
    fd.as_fd().as_raw_fd().to_string()
}

/// Returns the absolute path that the file of `fd` has at present. The kernel keeps that path up to date
/// through every rename.
pub fn current_path(fd: impl AsFd) -> Result<Vec<u8>> {
    Ok(readlinkat(CWD, fd_path(fd), [])?.into_bytes())
}

/// Returns what a path from [`current_path`] may mean. If it ends in ` (deleted)`, the kernel may have
/// appended that, or it may be part of the file's name.
pub fn possible_paths(path: &[u8]) -> impl Iterator<Item = &[u8]> {
    [path].into_iter().chain(path.strip_suffix(DELETED_SUFFIX))
}

/// Turns a failure into `None`, unless it is a shortage of descriptors or memory. A shortage says nothing
/// about the file, and another attempt may get past it.
pub fn unless_shortage<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error @ (Errno::MFILE | Errno::NFILE | Errno::NOMEM)) => Err(error),
        result => Ok(result.ok()),
    }
}

/// Clears a regular file's set-ID bits, as a write or a truncation by an unprivileged caller does.
pub fn clear_setid(fd: impl AsFd) -> Result<()> {
    let mode = u32::from(metadata(&fd)?.stx_mode);
    let mut cleared = mode & !libc::S_ISUID;
    // Unless the group may execute the file, its set-group-ID bit grants nothing.
    if mode & libc::S_IXGRP != 0 {
        cleared &= !libc::S_ISGID;
    }
    if cleared != mode && FileType::from_raw_mode(mode).is_file() {
        chmod(fd_path(fd), Mode::from_raw_mode(cleared))?;
    }
    Ok(())
}

impl Node {
    /// Makes a node of an `O_PATH` descriptor, and returns the inode's metadata with it.
    pub fn new(fd: OwnedFd) -> Result<(Self, Statx)> {
        let metadata = metadata(&fd)?;
        // In a procfs, `self` is the server, and the client would get the server's memory and descriptors.
        if metadata.stx_dev_major == 0 && fstatfs(&fd)?.f_type == PROC_SUPER_MAGIC {
            return Err(Errno::ACCESS);
        }
        Ok((Self::with_metadata(fd, &metadata), metadata))
    }

    /// Makes a node of an `O_PATH` descriptor whose metadata is known, and which cannot be in a procfs.
    pub fn with_metadata(fd: OwnedFd, metadata: &Statx) -> Self {
        Self {
            fd,
            kind: FileType::from_raw_mode(metadata.stx_mode.into()),
            identity: Identity::of(metadata),
            lookups: 1,
            former_path: None,
        }
    }

    /// Opens a regular file or a directory. Opening a device or a FIFO would act on the server's side of the
    /// stream, and is refused.
    pub fn open(&self, flags: OFlags) -> Result<OwnedFd> {
        if !self.kind.is_file() && !self.kind.is_dir() {
            return Err(Errno::PERM);
        }
        open(fd_path(&self.fd), flags | OFlags::CLOEXEC | OFlags::NONBLOCK, Mode::empty())
    }

    /// Carries out a `SETATTR`.
    pub fn set_attributes(&self, change: &SetattrIn) -> Result<()> {
        let asks = |bits: u32| change.valid & bits != 0;
        let path = fd_path(&self.fd);
        if asks(fattr::UID | fattr::GID) {
            let uid = asks(fattr::UID).then_some(change.uid).map(Uid::from_raw_unchecked);
            let gid = asks(fattr::GID).then_some(change.gid).map(Gid::from_raw_unchecked);
            chownat(&self.fd, c"", uid, gid, AtFlags::EMPTY_PATH)?;
        }
        if asks(fattr::MODE) {
            chmod(&path, Mode::from_raw_mode(change.mode))?;
        }
        if asks(fattr::SIZE) {
            ftruncate(self.open(OFlags::WRONLY)?, change.size)?;
        }
        if asks(fattr::KILL_SUIDGID) {
            clear_setid(&self.fd)?;
        }
        if asks(fattr::ATIME | fattr::MTIME) {
            let time = |index: usize, set_bit, now_bit| match (asks(set_bit), asks(now_bit)) {
                (false, _) => Timespec { tv_sec: 0, tv_nsec: UTIME_OMIT },
                (true, true) => Timespec { tv_sec: 0, tv_nsec: UTIME_NOW },
                (true, false) => {
                    Timespec { tv_sec: change.seconds[index], tv_nsec: change.nanos[index].into() }
                }
            };
            let times = Timestamps {
                last_access: time(0, fattr::ATIME, fattr::ATIME_NOW),
                last_modification: time(1, fattr::MTIME, fattr::MTIME_NOW),
            };
            utimensat(CWD, &path, &times, AtFlags::empty())?;
        }
        Ok(())
    }

    /// Answers a `GETATTR`.
    pub fn attributes(&self, numbers: &mut InodeNumbers) -> Result<AttrOut> {
        Ok(to_attributes(numbers, &metadata(&self.fd)?))
    }

    /// Answers a `STATFS`, for the filesystem that the node is on.
    pub fn statfs(&self) -> Result<StatfsOut> {
        let filesystem = fstatvfs(&self.fd)?;
        let to_u32 = |value: u64| u32::try_from(value).or(Err(Errno::OVERFLOW));
        Ok(StatfsOut {
            blocks: filesystem.f_blocks,
            free_blocks: filesystem.f_bfree,
            available_blocks: filesystem.f_bavail,
            inodes: filesystem.f_files,
            free_inodes: filesystem.f_ffree,
            block_size: to_u32(filesystem.f_bsize)?,
            max_name_length: to_u32(filesystem.f_namemax)?,
            fragment_size: to_u32(filesystem.f_frsize)?,
            ..StatfsOut::default()
        })
    }
}

impl Nodes {
    pub fn get(&self, id: u64) -> Result<&Node> {
        self.by_id.get(&id).ok_or(Errno::STALE)
    }

    /// Returns each node after its ID.
    pub fn iter(&self) -> impl Iterator<Item = (u64, &Node)> {
        self.by_id.iter().map(|(&id, node)| (id, node))
    }

    /// Returns the path from the root that the kernel reports for a node, if it reports one.
    pub fn path(&self, id: u64) -> Option<Vec<u8>> {
        let root = current_path(&self.get(ROOT).ok()?.fd).ok()?;
        let absolute = current_path(&self.get(id).ok()?.fd).ok()?;
        let below_root = absolute.strip_prefix(root.strip_suffix(b"/").unwrap_or(&root))?;
        below_root.strip_prefix(b"/").map(Vec::from)
    }

    /// Does what [`Self::path`] does, but returns the path that a removed directory had.
    pub fn last_path(&self, id: u64) -> Option<Vec<u8>> {
        let path = self.path(id)?;
        let is_removed = || metadata(&self.get(id).ok()?.fd).ok().filter(|metadata| metadata.stx_nlink == 0);
        Some(path.strip_suffix(DELETED_SUFFIX).filter(|_| is_removed().is_some()).unwrap_or(&path).into())
    }

    /// Opens a path from the root. The path cannot lead out of the root, or through a symbolic link.
    pub fn open_path(&self, path: &[u8], flags: OFlags) -> Result<OwnedFd> {
        let flags = flags | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
        openat2(&self.get(ROOT)?.fd, path, flags, Mode::empty(), resolve)
    }

    /// Returns the highest ID that has been given out.
    pub fn last_id(&self) -> u64 {
        self.last_id
    }

    /// Has new nodes get only IDs above `id`.
    pub fn set_last_id(&mut self, id: u64) {
        self.last_id = id;
    }

    /// Looks up one entry of a directory, without following it if it is a symbolic link.
    pub fn look_up(&mut self, numbers: &mut InodeNumbers, parent: u64, name: &CStr) -> Result<EntryOut> {
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        self.add(numbers, openat(&self.get(parent)?.fd, name, flags, Mode::empty())?)
    }

    /// Does what [`Self::look_up`] does, but fails for a mount point, whose filesystem may be one that hangs.
    pub fn look_up_on_same_mount(
        &mut self,
        numbers: &mut InodeNumbers,
        parent: u64,
        name: &CStr,
    ) -> Result<EntryOut> {
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        self.add(numbers, openat2(&self.get(parent)?.fd, name, flags, Mode::empty(), ResolveFlags::NO_XDEV)?)
    }

    /// Counts a further lookup of a node.
    pub fn count_lookup(&mut self, id: u64) {
        self.by_id.entry(id).and_modify(|node| node.lookups = node.lookups.saturating_add(1));
    }

    /// Counts a lookup of the inode of `fd`, which gets a node unless it has one. The first node is the root.
    pub fn add(&mut self, numbers: &mut InodeNumbers, fd: OwnedFd) -> Result<EntryOut> {
        let (mut node, metadata) = Node::new(fd)?;
        let id = *self.ids.entry(node.identity).or_insert_with(|| {
            self.last_id += 1;
            self.last_id
        });
        node.lookups = self.by_id.get(&id).map_or(1, |known| known.lookups.saturating_add(1));
        // The new descriptor replaces the old one, whose name for the inode is likelier to be gone at a save.
        self.by_id.insert(id, node);
        let AttrOut { valid_seconds, attr, .. } = to_attributes(numbers, &metadata);
        Ok(EntryOut { node: id, valid_seconds: [valid_seconds; 2], attr, ..EntryOut::default() })
    }

    /// Adds a restored node under its old ID. Two such nodes are one inode if their paths have become hard
    /// links to each other, and lookups then find the first.
    pub fn insert(&mut self, id: u64, node: Node) {
        self.ids.entry(node.identity).or_insert(id);
        self.by_id.insert(id, node);
    }

    /// Takes back some of a node's lookups, and removes the node when none is left. The root always stays.
    pub fn forget(&mut self, id: u64, lookups: u64) {
        let Some(node) = self.by_id.get_mut(&id).filter(|_| id != ROOT) else { return };
        node.lookups = node.lookups.saturating_sub(lookups);
        if node.lookups == 0 {
            if self.ids.get(&node.identity) == Some(&id) {
                self.ids.remove(&node.identity);
            }
            self.by_id.remove(&id);
        }
    }

    /// Removes every node that is on the same mount as `fd`, and returns their IDs.
    pub fn remove_mount(&mut self, fd: OwnedFd) -> Result<HashSet<u64>> {
        let mount = Identity::of(&metadata(fd)?).mount;
        self.ids.retain(|identity, _| identity.mount != mount);
        Ok(self.by_id.extract_if(|_, node| node.identity.mount == mount).map(|(id, _)| id).collect())
    }
}

fn to_attributes(numbers: &mut InodeNumbers, metadata: &Statx) -> AttrOut {
    let Identity { device, inode, .. } = Identity::of(metadata);
    let attr = to_attr(numbers.client_number(device, inode), metadata);
    let valid_seconds = if FileType::from_raw_mode(attr.mode).is_dir() { DIRECTORY_CACHE_SECONDS } else { 0 };
    AttrOut { valid_seconds, unused: 0, attr }
}

/// Returns the attributes that the client is to see, with `inode` as the inode number.
pub fn to_attr(inode: u64, metadata: &Statx) -> Attr {
    let times = [metadata.stx_atime, metadata.stx_mtime, metadata.stx_ctime];
    Attr {
        inode,
        size: metadata.stx_size,
        blocks: metadata.stx_blocks,
        seconds: times.map(|time| time.tv_sec),
        nanos: times.map(|time| time.tv_nsec),
        mode: metadata.stx_mode.into(),
        nlink: metadata.stx_nlink,
        uid: metadata.stx_uid,
        gid: metadata.stx_gid,
        rdev: encode_device(metadata.stx_rdev_major, metadata.stx_rdev_minor),
        block_size: REPORTED_BLOCK_BYTES,
        unused: 0,
    }
}

/// Packs a device number into 32 bits, as the kernel's `new_encode_dev` does.
fn encode_device(major: u32, minor: u32) -> u32 {
    (minor & 0xff) | (major << 8) | ((minor & !0xff) << 12)
}
