//! Writes a server's state, and changes nothing of it. After a failure the file reads as damaged.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Seek};
use std::os::fd::OwnedFd;

use rustix::fs::{AtFlags, CWD, StatxFlags, readlinkat, statx};

use super::format::{Head, SavedHandle, SavedNode, SavedOwner, Writer, tag};
use crate::nodes::{Identity, path_of};
use crate::server::Server;
use crate::wire::ROOT;

pub fn save(server: &mut Server, label: &str, mut file: File) -> io::Result<()> {
    let Server { nodes, files, locks, numbers, .. } = server;
    // ext4 flushes a file that was truncated to nothing, when it is closed.
    if file.metadata()?.len() > 0 {
        file.set_len(0)?;
    }
    file.rewind()?;
    let mut writer = Writer::new(file)?;
    writer.put(&Head { last_node: nodes.last_id, last_handle: files.last_handle })?.list(label.as_bytes())?;

    // A file with several names may have lost that of its node, and still have the one it was opened by.
    let mut opened = HashMap::<u64, Vec<&OwnedFd>>::new();
    for (_, handle) in files.all() {
        opened.entry(handle.node).or_default().extend(&handle.file);
    }
    let root = Root::new(&nodes.get(ROOT)?.fd)?;
    for (id, node) in nodes.all().filter(|&(id, _)| id != ROOT) {
        let mut names = [&node.fd].into_iter().chain(opened.get(&id).into_iter().flatten().copied());
        let Some(path) = names.find_map(|fd| root.path_to(fd, node.identity)) else { continue };
        let Identity { device, inode, .. } = node.identity;
        let (shown, place) = (numbers.shown(device, inode), numbers.place(device));
        let saved = SavedNode { id, lookups: node.lookups, shown, place, kind: node.kind.as_raw_mode() };
        writer.put(&tag::NODE)?.put(&saved)?.list(&path)?;
    }
    for (id, handle) in files.all() {
        let error = handle.file.as_ref().err().map_or(0, |error| error.raw_os_error());
        let (node, flags, flock) = (handle.node, handle.flags.bits(), handle.flock);
        writer.put(&tag::HANDLE)?.put(&SavedHandle { id, node, flags, flock, error, unused: 0 })?;
    }
    for (node, owner, held) in locks.all() {
        writer.put(&tag::OWNER)?.put(&SavedOwner { node, owner })?.list(&held.handles)?.list(&held.ranges)?;
    }
    writer.finish()
}

struct Root<'a> {
    fd: &'a OwnedFd,
    prefix: Vec<u8>,
}

/// The kernel keeps this up to date through every rename.
fn whereabouts(fd: &OwnedFd) -> io::Result<Vec<u8>> {
    Ok(readlinkat(CWD, path_of(fd), [])?.into_bytes())
}

impl<'a> Root<'a> {
    fn new(fd: &'a OwnedFd) -> io::Result<Self> {
        let mut prefix = whereabouts(fd)?;
        if !prefix.ends_with(b"/") {
            prefix.push(b'/');
        }
        Ok(Self { fd, prefix })
    }

    /// The kernel also names what is unlinked, unmounted or moved out of a share, and such a path
    /// may lead to another file. And it calls a shared file deleted when the host has replaced it,
    /// though it is still mounted here. So only a look tells.
    fn path_to(&self, fd: &OwnedFd, identity: Identity) -> Option<Vec<u8>> {
        let flags = AtFlags::SYMLINK_NOFOLLOW | AtFlags::NO_AUTOMOUNT | AtFlags::STATX_DONT_SYNC;
        let leads_there = |path: &&[u8]| {
            statx(self.fd, *path, flags, StatxFlags::INO | StatxFlags::MNT_ID)
                .is_ok_and(|status| Identity::of(&status) == identity)
        };
        let whole = whereabouts(fd).ok()?;
        let path = whole.strip_prefix(&self.prefix[..])?;
        [Some(path), path.strip_suffix(b" (deleted)")].into_iter().flatten().find(leads_there).map(Vec::from)
    }
}
