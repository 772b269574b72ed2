//! The inodes that the client knows, each held by `O_PATH`, and their attributes.

use std::collections::{HashMap, HashSet};
use std::ffi::CStr;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use rustix::fs::{
    AtFlags, CWD, FileType, Gid, Mode, OFlags, PROC_SUPER_MAGIC, Statx, StatxFlags, Timespec, Timestamps,
    UTIME_NOW, UTIME_OMIT, Uid, chmod, chownat, fstatfs, ftruncate, open, openat, statx, utimensat,
};
use rustix::io::{Errno, Result};

use crate::numbers::{Device, Numbers};
use crate::wire::{Attributes, AttributesOut, Change, EntryOut, ROOT};

/// How long a client may remember a directory, which spares it a round trip for each step of a
/// path. It remembers nothing of any other file.
const DIRECTORY_SECONDS: u64 = 1;

/// One inode is two nodes if it is on a read-only and a writable mount.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Identity {
    mount: u64,
    pub device: Device,
    pub inode: u64,
}

pub struct Node {
    pub fd: OwnedFd,
    pub kind: FileType,
    pub identity: Identity,
    pub lookups: u64,
}

#[derive(Default)]
pub struct Nodes {
    nodes: HashMap<u64, Node>,
    ids: HashMap<Identity, u64>,
    pub last_id: u64,
}

impl Identity {
    pub fn of(status: &Statx) -> Self {
        let device = (status.stx_dev_major, status.stx_dev_minor);
        Self { mount: status.stx_mnt_id, device, inode: status.stx_ino }
    }
}

fn status(fd: impl AsFd) -> Result<Statx> {
    statx(fd, c"", AtFlags::EMPTY_PATH, StatxFlags::BASIC_STATS | StatxFlags::MNT_ID)
}

/// Names the inode itself, even if that is a symbolic link.
pub fn path_of(fd: impl AsFd) -> String {
    fd.as_fd().as_raw_fd().to_string()
}

/// What a write or a truncation does, unless its author may keep those bits.
pub fn clear_setid(fd: impl AsFd) -> Result<()> {
    let mode = u32::from(status(&fd)?.stx_mode);
    let cleared = mode & !0o4000 & if mode & 0o010 == 0 { !0 } else { !0o2000 };
    let applies = cleared != mode && FileType::from_raw_mode(mode).is_file();
    if applies { chmod(path_of(fd), Mode::from_raw_mode(cleared)) } else { Ok(()) }
}

impl Node {
    pub fn new(fd: OwnedFd) -> Result<(Self, Statx)> {
        let status = status(&fd)?;
        // There `self` is the server, whose memory and descriptors the client would get.
        if status.stx_dev_major == 0 && fstatfs(&fd)?.f_type == PROC_SUPER_MAGIC {
            return Err(Errno::ACCESS);
        }
        let kind = FileType::from_raw_mode(status.stx_mode.into());
        Ok((Self { fd, kind, identity: Identity::of(&status), lookups: 1 }, status))
    }

    /// Opening a device or a FIFO would act on the server's side.
    pub fn open(&self, flags: OFlags) -> Result<OwnedFd> {
        if !self.kind.is_file() && !self.kind.is_dir() {
            return Err(Errno::PERM);
        }
        open(path_of(&self.fd), flags | OFlags::CLOEXEC | OFlags::NONBLOCK, Mode::empty())
    }

    pub fn change(&self, change: &Change) -> Result<()> {
        let (asks, path) = (|bit: u32| change.valid & (1 << bit) != 0, path_of(&self.fd));
        if asks(1) || asks(2) {
            let uid = asks(1).then_some(change.uid).map(Uid::from_raw_unchecked);
            let gid = asks(2).then_some(change.gid).map(Gid::from_raw_unchecked);
            chownat(&self.fd, c"", uid, gid, AtFlags::EMPTY_PATH)?;
        }
        if asks(0) {
            chmod(&path, Mode::from_raw_mode(change.mode))?;
        }
        if asks(3) {
            ftruncate(self.open(OFlags::WRONLY)?, change.size)?;
        }
        if asks(11) {
            clear_setid(&self.fd)?;
        }
        if asks(4) || asks(5) {
            let time = |which: usize, given, now| match (asks(given), asks(now)) {
                (false, _) => Timespec { tv_sec: 0, tv_nsec: UTIME_OMIT },
                (true, true) => Timespec { tv_sec: 0, tv_nsec: UTIME_NOW },
                (true, false) => {
                    Timespec { tv_sec: change.seconds[which], tv_nsec: change.nanos[which].into() }
                }
            };
            let times = Timestamps { last_access: time(0, 4, 7), last_modification: time(1, 5, 8) };
            utimensat(CWD, &path, &times, AtFlags::empty())?;
        }
        Ok(())
    }
}

impl Nodes {
    pub fn get(&self, id: u64) -> Result<&Node> {
        self.nodes.get(&id).ok_or(Errno::STALE)
    }

    pub fn all(&self) -> impl Iterator<Item = (u64, &Node)> {
        self.nodes.iter().map(|(&id, node)| (id, node))
    }

    pub fn look_up(&mut self, numbers: &mut Numbers, parent: u64, name: &CStr) -> Result<EntryOut> {
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        self.add(numbers, openat(&self.get(parent)?.fd, name, flags, Mode::empty())?)
    }

    /// The first to be added is the root.
    pub fn add(&mut self, numbers: &mut Numbers, fd: OwnedFd) -> Result<EntryOut> {
        let (mut node, status) = Node::new(fd)?;
        let id = *self.ids.entry(node.identity).or_insert_with(|| {
            self.last_id += 1;
            self.last_id
        });
        node.lookups = self.nodes.get(&id).map_or(1, |known| known.lookups.saturating_add(1));
        // The new descriptor replaces the old, whose name for the inode may be gone by a save.
        self.nodes.insert(id, node);
        let AttributesOut { valid, attributes, .. } = describe(numbers, &status);
        Ok(EntryOut { node: id, valid: [valid; 2], attributes, ..EntryOut::default() })
    }

    /// Two restored nodes are one inode if their paths have been linked. Lookups then find the first.
    pub fn insert(&mut self, id: u64, node: Node) {
        self.ids.entry(node.identity).or_insert(id);
        self.nodes.insert(id, node);
    }

    pub fn forget(&mut self, id: u64, lookups: u64) {
        if let Some(node) = self.nodes.get_mut(&id).filter(|_| id != ROOT) {
            node.lookups = node.lookups.saturating_sub(lookups);
            if node.lookups == 0 {
                if self.ids.get(&node.identity) == Some(&id) {
                    self.ids.remove(&node.identity);
                }
                self.nodes.remove(&id);
            }
        }
    }

    /// Removes the nodes on the same mount as `inode`, and returns their IDs.
    pub fn remove_beside(&mut self, inode: OwnedFd) -> Result<HashSet<u64>> {
        let mount = Identity::of(&status(inode)?).mount;
        self.ids.retain(|identity, _| identity.mount != mount);
        Ok(self.nodes.extract_if(|_, node| node.identity.mount == mount).map(|(id, _)| id).collect())
    }

    pub fn attributes(&self, numbers: &mut Numbers, id: u64) -> Result<AttributesOut> {
        Ok(describe(numbers, &status(&self.get(id)?.fd)?))
    }
}

fn describe(numbers: &mut Numbers, status: &Statx) -> AttributesOut {
    let times = [status.stx_atime, status.stx_mtime, status.stx_ctime];
    let (major, minor) = (status.stx_rdev_major, status.stx_rdev_minor);
    let attributes = Attributes {
        inode: numbers.shown((status.stx_dev_major, status.stx_dev_minor), status.stx_ino),
        size: status.stx_size,
        blocks: status.stx_blocks,
        seconds: times.map(|time| time.tv_sec),
        nanos: times.map(|time| time.tv_nsec),
        mode: status.stx_mode.into(),
        links: status.stx_nlink,
        uid: status.stx_uid,
        gid: status.stx_gid,
        device: (minor & 0xff) | major << 8 | (minor & !0xff) << 12,
        // Programs size their buffers by this, and each write is a round trip.
        block_size: 64 << 10,
        unused: 0,
    };
    let valid = if FileType::from_raw_mode(attributes.mode).is_dir() { DIRECTORY_SECONDS } else { 0 };
    AttributesOut { valid, unused: 0, attributes }
}
