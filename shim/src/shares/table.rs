//! The shares that come and go: a pod's, with its containers, and drives. The server cannot mount, so the shim
//! does that for it.
//!
//! Containers that bind the same source get the same share. The guest then sees one inode for each
//! file, and so sockets, FIFOs and shared mappings in a volume work between them.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::CWD;
use rustix::mount::{MountAttrFlags, MountPropagationFlags, OpenTreeFlags, open_tree};

use super::{Share, process};
use crate::error::{Context, Result};
use crate::host::{enter_mount_namespace, on_own_thread, set_mount_attributes};

pub struct ShareTable {
    namespace: File,
    /// By their numbers, which are never used twice.
    entries: BTreeMap<usize, Entry>,
    next: usize,
}

struct Entry {
    /// With no destination.
    share: Share,
    /// The source's device and inode, since its path may come to name another.
    identity: (u64, u64),
    users: Vec<u32>,
}

impl ShareTable {
    /// For a server that is ready, and that started with this many shares.
    pub fn new(server: u32, shares: usize) -> io::Result<Self> {
        Ok(Self {
            namespace: File::open(format!("/proc/{server}/ns/mnt"))?,
            entries: BTreeMap::new(),
            next: shares,
        })
    }

    /// For a server that started with this share of `user` in its place.
    pub fn enter(&mut self, number: usize, share: &Share, user: u32) -> io::Result<()> {
        let identity = share.source.metadata().map(|status| (status.dev(), status.ino()))?;
        let share = Share { destination: PathBuf::new(), ..share.clone() };
        self.entries.insert(number, Entry { share, identity, users: vec![user] });
        self.next = self.next.max(number + 1);
        Ok(())
    }

    /// `work` has the server's root, and as its working directory a way to write to that.
    async fn inside(&self, work: impl FnOnce() -> io::Result<()> + Send + 'static) -> io::Result<()> {
        let namespace = self.namespace.try_clone()?;
        on_own_thread(move || {
            enter_mount_namespace(namespace.as_fd())?;
            let root =
                open_tree(CWD, "/", OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC)?;
            let writable = [MountAttrFlags::empty(), MountAttrFlags::MOUNT_ATTR_RDONLY];
            set_mount_attributes(root.as_fd(), writable, MountPropagationFlags::empty())?;
            rustix::process::fchdir(&root)?;
            work()
        })
        .await
    }

    /// Returns the share's number.
    pub async fn add(&mut self, share: &Share, user: u32) -> Result<usize> {
        let added = async {
            let share = Share { destination: PathBuf::new(), ..share.clone() };
            let tree = process::take(&share)?;
            let identity = tree.metadata().map(|status| (status.dev(), status.ino()))?;
            let mut entries = self.entries.iter_mut();
            if let Some((&number, entry)) = entries.find(|(_, e)| e.share == share && e.identity == identity)
            {
                entry.users.push(user);
                return Ok(number);
            }
            let (number, name) = (self.next, PathBuf::from(self.next.to_string()));
            self.next += 1;
            self.inside(move || process::attach(&tree, &Path::new("/").join(&name), &name)).await?;
            self.entries.insert(number, Entry { share, identity, users: vec![user] });
            io::Result::Ok(number)
        };
        added.await.context(format_args!("share {:?}", share.source))
    }

    /// Takes `user` off one share, or off all.
    pub async fn release(&mut self, user: u32, only: Option<usize>) -> Result<()> {
        let unused = self.entries.extract_if(.., |&number, entry| {
            entry.users.retain(|&other| other != user || only.is_some_and(|only| only != number));
            entry.users.is_empty()
        });
        let names: Vec<_> = unused.map(|(number, _)| number.to_string()).collect();
        let remove = |name: String| {
            rustix::mount::unmount(format!("/{name}"), rustix::mount::UnmountFlags::DETACH)?;
            if Path::new(&name).is_dir() { fs::remove_dir(name) } else { fs::remove_file(name) }
        };
        self.inside(move || names.into_iter().try_for_each(remove)).await.context("withdraw a share")
    }
}
