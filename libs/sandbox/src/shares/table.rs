//! The shares that are added to and removed from a running file server: drives, and the bind mounts of a pod's
//! containers. The server is not allowed to mount, so the sandbox mounts them in the server's mount namespace.
//!
//! Containers that bind the same source get the same share. The guest then sees one inode for each file, so
//! sockets, FIFOs and shared mappings in a Kubernetes volume work between those containers.

use std::collections::BTreeMap;
use std::fs::{self, File, Metadata};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::CWD;
use rustix::mount::{MountAttrFlags, MountPropagationFlags, OpenTreeFlags, UnmountFlags, open_tree, unmount};

use super::process;
use crate::host::{enter_mount_namespace, on_own_thread, set_mount_attributes};
use crate::spec::Share;
use crate::task::blocking;

pub(super) struct ShareTable {
    mount_namespace: File,
    /// The shares by their numbers. A number is never used twice.
    entries: BTreeMap<usize, Entry>,
    next_number: usize,
}

struct Entry {
    key: ShareKey,
    /// The numbers of the containers that use the share.
    users: Vec<u32>,
}

/// Two bind mounts with equal keys get the same share.
#[derive(PartialEq)]
struct ShareKey {
    /// The share without its destination, which each container chooses for itself.
    share: Share,
    /// The source's device and inode numbers. They are compared because the path may come to name another file.
    inode: (u64, u64),
}

impl ShareKey {
    fn new(share: &Share, source: &Metadata) -> Self {
        Self {
            share: Share { destination: PathBuf::new(), ..share.clone() },
            inode: (source.dev(), source.ino()),
        }
    }
}

impl ShareTable {
    /// Makes an empty table for a server that is ready, and whose numbers below `next_number` are taken.
    pub fn new(server_pid: u32, next_number: usize) -> io::Result<Self> {
        Ok(Self {
            mount_namespace: File::open(format!("/proc/{server_pid}/ns/mnt"))?,
            entries: BTreeMap::new(),
            next_number,
        })
    }

    /// Records a share that the server mounted by itself when it started.
    pub async fn register(&mut self, number: usize, share: &Share, user: u32) -> io::Result<()> {
        let source = share.source.clone();
        let key = ShareKey::new(share, &blocking(move || source.metadata()).await?);
        self.entries.entry(number).or_insert(Entry { key, users: Vec::new() }).users.push(user);
        self.next_number = self.next_number.max(number + 1);
        Ok(())
    }

    /// Gives `user` a share, which is mounted unless an equal one is, and returns the share's number.
    pub async fn add(&mut self, share: &Share, user: u32) -> io::Result<usize> {
        let (key, mount) = open(share).await?;
        if let Some((&number, entry)) = self.entries.iter_mut().find(|(_, entry)| entry.key == key) {
            entry.users.push(user);
            return Ok(number);
        }
        let number = self.next_number;
        self.next_number += 1;
        self.attach(number, Entry { key, users: vec![user] }, mount).await.map(|()| number)
    }

    /// Gives `user` a share under a number that is taken. This fails if another share is mounted under that number.
    pub async fn add_as(&mut self, number: usize, share: &Share, user: u32) -> io::Result<()> {
        let (key, mount) = open(share).await?;
        match self.entries.get_mut(&number) {
            Some(entry) if entry.key == key => entry.users.push(user),
            Some(_) => return Err(io::Error::other("the last pod had one volume where this pod has two")),
            None => self.attach(number, Entry { key, users: vec![user] }, mount).await?,
        }
        Ok(())
    }

    pub fn next_number(&self) -> usize {
        self.next_number
    }

    async fn attach(&mut self, number: usize, entry: Entry, mount: File) -> io::Result<()> {
        let name = PathBuf::from(number.to_string());
        self.in_server_namespace(move || process::attach_mount(&mount, &Path::new("/").join(&name), &name))
            .await?;
        self.entries.insert(number, entry);
        Ok(())
    }

    /// Takes one share away from `user`, or all of its shares, and unmounts those that no container uses any more.
    /// A share that cannot be unmounted stays in the table, so that a later call tries again.
    pub async fn release(&mut self, user: u32, only: Option<usize>) -> io::Result<()> {
        let mut unused = Vec::new();
        for (&number, entry) in &mut self.entries {
            if only.is_none_or(|only| only == number) {
                entry.users.retain(|&other| other != user);
                unused.extend(entry.users.is_empty().then_some(number));
            }
        }
        for number in unused {
            self.in_server_namespace(move || remove_mount(&number.to_string())).await?;
            self.entries.remove(&number);
        }
        Ok(())
    }

    /// Runs `work` on a thread whose root is the server's read-only root, and whose working directory is a writable
    /// mount of that root.
    async fn in_server_namespace(
        &self,
        work: impl FnOnce() -> io::Result<()> + Send + 'static,
    ) -> io::Result<()> {
        let namespace = self.mount_namespace.try_clone()?;
        on_own_thread(move || {
            enter_mount_namespace(namespace.as_fd())?;
            let root =
                open_tree(CWD, "/", OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC)?;
            let set_and_clear = [MountAttrFlags::empty(), MountAttrFlags::MOUNT_ATTR_RDONLY];
            set_mount_attributes(root.as_fd(), set_and_clear, MountPropagationFlags::empty())?;
            rustix::process::fchdir(&root)?;
            work()
        })
        .await
    }
}

/// Returns the share's key, and a detached mount of its source.
async fn open(share: &Share) -> io::Result<(ShareKey, File)> {
    let share = share.clone();
    blocking(move || {
        let mount = process::clone_mount(&share)?;
        Ok((ShareKey::new(&share, &mount.metadata()?), mount))
    })
    .await
}

fn remove_mount(name: &str) -> io::Result<()> {
    unmount(format!("/{name}"), UnmountFlags::DETACH)?;
    if Path::new(name).is_dir() { fs::remove_dir(name) } else { fs::remove_file(name) }
}
