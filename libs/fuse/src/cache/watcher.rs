//! Learns from the kernel's `inotify` what happens to the nodes.

use std::collections::HashMap;
use std::ffi::CString;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::fs::fstatfs;
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};

use crate::create::as_user;
use crate::nodes::{Node, fd_path};

const MASK: WatchFlags = WatchFlags::MODIFY
    .union(WatchFlags::ATTRIB)
    .union(WatchFlags::CLOSE_WRITE)
    .union(WatchFlags::CREATE)
    .union(WatchFlags::DELETE)
    .union(WatchFlags::MOVE)
    .union(WatchFlags::MOVE_SELF)
    .union(WatchFlags::EXCL_UNLINK);
/// One read ends after this many events, so that a busy writer cannot keep the server from its requests. The kernel's
/// queue holds no more by default.
const MAX_EVENTS_PER_READ: usize = 16384;

const ZFS_MAGIC: i64 = 0x2fc1_2fc1;
const BCACHEFS_MAGIC: i64 = 0xca45_1a4e;
const EROFS_MAGIC: i64 = 0xe0f5_e1e2;

/// How much of a node the client may cache, which depends on the node's filesystem.
#[derive(Clone, Copy, PartialEq)]
pub enum Coverage {
    /// Only names and attributes may be cached. On such a filesystem, a store to a mapping may never change the file's
    /// time, or a position in a listing holds only while the directory stays open.
    Metadata,
    /// Pages and listings may be cached too.
    Contents,
}

/// Something that has happened to a node, or to the entry `name` of a node.
pub struct Change {
    pub node: u64,
    pub name: Option<CString>,
    pub flags: ReadFlags,
    /// The two halves of a rename have the same cookie.
    pub cookie: u32,
}

/// The watches on a server's nodes.
#[derive(Default)]
pub struct Watcher {
    /// The user whose quota of watches is used, so that neither other sandboxes nor the host's daemons run out.
    uid: u32,
    /// The first watch creates this.
    inotify: Option<OwnedFd>,
    /// The nodes of each watch. An inode on two mounts is two nodes, but has one watch.
    nodes: HashMap<i32, Vec<u64>>,
    watches: HashMap<u64, (i32, Coverage)>,
}

impl Watcher {
    pub fn new(uid: u32) -> Self {
        Self { uid, ..Self::default() }
    }

    /// Returns the descriptor that is readable when there are changes, if any node has ever been watched.
    pub fn fd(&self) -> Option<BorrowedFd<'_>> {
        self.inotify.as_ref().map(AsFd::as_fd)
    }

    /// Returns what may be cached of a node, or `None` if the node is not watched.
    pub fn coverage(&self, id: u64) -> Option<Coverage> {
        self.watches.get(&id).map(|&(_, coverage)| coverage)
    }

    /// Begins to watch a node. Returns `None` if its filesystem can change unseen, or if the kernel has no watch left.
    pub fn add(&mut self, id: u64, node: &Node) -> Option<Coverage> {
        let coverage = match fstatfs(&node.fd).ok()?.f_type {
            libc::EXT4_SUPER_MAGIC | libc::XFS_SUPER_MAGIC | libc::BTRFS_SUPER_MAGIC => Coverage::Contents,
            libc::F2FS_SUPER_MAGIC | ZFS_MAGIC | BCACHEFS_MAGIC | EROFS_MAGIC => Coverage::Contents,
            libc::TMPFS_MAGIC | libc::OVERLAYFS_SUPER_MAGIC => Coverage::Metadata,
            _ => return None,
        };
        if self.inotify.is_none() {
            let init = || inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK);
            self.inotify = as_user(self.uid, self.uid, init).ok();
        }
        let watch = inotify::add_watch(self.inotify.as_ref()?, fd_path(&node.fd), MASK).ok()?;
        self.nodes.entry(watch).or_default().push(id);
        self.watches.insert(id, (watch, coverage));
        Some(coverage)
    }

    pub fn remove(&mut self, id: u64) {
        let (Some((watch, _)), Some(inotify)) = (self.watches.remove(&id), &self.inotify) else { return };
        let nodes = self.nodes.entry(watch).or_default();
        nodes.retain(|&other| other != id);
        if nodes.is_empty() {
            self.nodes.remove(&watch);
            // This fails only if the kernel has ended the watch already.
            let _ = inotify::remove_watch(inotify, watch);
        }
    }

    /// Returns the changes since the last call, and whether the kernel has dropped any.
    pub fn read(&mut self) -> (Vec<Change>, bool) {
        let mut changes = Vec::new();
        let mut has_lost_some = false;
        let Some(inotify) = &self.inotify else { return (changes, has_lost_some) };
        let mut buffer = [MaybeUninit::uninit(); 16 << 10];
        let mut reader = inotify::Reader::new(inotify, &mut buffer);
        let mut count = 0;
        while (count < MAX_EVENTS_PER_READ || !reader.is_buffer_empty())
            && let Ok(event) = reader.next()
        {
            count += 1;
            let (flags, cookie) = (event.events(), event.cookie());
            has_lost_some |= flags.contains(ReadFlags::QUEUE_OVERFLOW);
            for &node in self.nodes.get(&event.wd()).into_iter().flatten() {
                changes.push(Change { node, name: event.file_name().map(Into::into), flags, cookie });
            }
        }
        (changes, has_lost_some)
    }
}
