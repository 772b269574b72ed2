//! Writes a server's state to a file. The server goes on as it was.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;

use rustix::fs::{AtFlags, StatxFlags, statx};

use super::databases;
use super::deleted::DeletedFile;
use super::format::{Header, NodeRecord, SavedHandle, SavedNode, SavedOwner, Writer, tag};
use crate::handles::is_read_write;
use crate::locks::Locks;
use crate::nodes::{Identity, current_path, possible_paths};
use crate::server::Server;
use crate::wire::ROOT;

/// Replaces the contents of `file` with the server's state. After a failure, the file reads as damaged.
pub fn save(server: &mut Server, label: &str, file: File, max_data_bytes: u64) -> io::Result<()> {
    // An empty file is not truncated: ext4 flushes a file that was truncated to nothing when it is closed.
    if file.metadata()?.len() > 0 {
        file.set_len(0)?;
    }

    let mut writer = Writer::new(file, max_data_bytes)?;
    writer.write(&Header { last_node: server.nodes.last_id(), last_handle: server.handles.last_id() })?;
    writer.write_list(label.as_bytes())?;
    save_nodes(&mut writer, server)?;
    save_handles(&mut writer, server)?;
    save_locks(&mut writer, &server.locks)?;
    for database in server.locks.wal_indexes().filter_map(|node| databases::describe(&server.nodes, node)) {
        writer.write_record(tag::DATABASE, &database)?;
    }
    server.postponed.save(&mut writer)?;
    writer.finish()
}

/// Saves each node that still has a path from the root, and each deleted file that is open.
fn save_nodes(writer: &mut Writer, server: &mut Server) -> io::Result<()> {
    // A file with several names may have lost its node's name, and still have one that it was opened by.
    let mut open_files = HashMap::<u64, Vec<&OwnedFd>>::new();
    for (_, handle) in server.handles.iter() {
        open_files.entry(handle.node).or_default().extend(&handle.file);
    }

    let root = Root::new(&server.nodes.get(ROOT)?.fd)?;
    for (id, node) in server.nodes.iter().filter(|&(id, _)| id != ROOT) {
        let mut fds = [&node.fd].into_iter().chain(open_files.get(&id).into_iter().flatten().copied());
        let (path, deleted) = match fds.find_map(|fd| root.path_to(fd, node.identity)) {
            Some(path) => (path, None),
            None if open_files.get(&id).is_some_and(|files| !files.is_empty()) => {
                // A state can be exported, so it must not hold a file that a gate hides.
                let last_path = node.former_path.as_deref().map(Vec::from).or_else(|| server.nodes.path(id));
                let Some(path) = last_path.filter(|_| server.gates.allows_reading(&server.nodes, id)) else {
                    continue;
                };
                let Some(file) = DeletedFile::of(node)? else { continue };
                (path, Some(file))
            }
            None => continue,
        };
        let Identity { device, inode, .. } = node.identity;
        let saved = SavedNode {
            id,
            lookups: node.lookups,
            client_number: server.inode_numbers.client_number(device, inode),
            device_index: server.inode_numbers.device_index(device),
            kind: node.kind.as_raw_mode(),
        };
        NodeRecord { node: saved, path, deleted }.write(writer)?;
    }
    Ok(())
}

fn save_handles(writer: &mut Writer, server: &Server) -> io::Result<()> {
    for (id, handle) in server.handles.iter() {
        let saved = SavedHandle {
            id,
            node: handle.node,
            flags: handle.flags.bits(),
            flock: handle.flock,
            error: handle.file.as_ref().err().map_or(0, |error| error.raw_os_error()),
            is_unmappable: (is_read_write(handle.flags) && server.mappings.is_refused(handle.node)).into(),
        };
        writer.write_record(tag::HANDLE, &saved)?;
    }
    Ok(())
}

fn save_locks(writer: &mut Writer, locks: &Locks) -> io::Result<()> {
    for (node, owner, owner_locks) in locks.iter() {
        writer.write_record(tag::OWNER, &SavedOwner { node, owner })?;
        writer.write_list(&owner_locks.handles)?;
        writer.write_list(&locks.ranges(node, owner))?;
    }
    Ok(())
}

/// The served directory, from which the paths of nodes start.
struct Root<'a> {
    fd: &'a OwnedFd,
    /// The directory's absolute path, with a closing slash.
    prefix: Vec<u8>,
}

impl<'a> Root<'a> {
    fn new(fd: &'a OwnedFd) -> io::Result<Self> {
        let mut prefix = current_path(fd)?;
        if !prefix.ends_with(b"/") {
            prefix.push(b'/');
        }
        Ok(Self { fd, prefix })
    }

    /// Returns the path from the root to the file of `fd`, if there still is one.
    ///
    /// The path that the kernel reports must be looked up to be sure. The kernel also reports a path for a
    /// file that was unlinked, unmounted or moved out of a share, and that path may lead to another file. And
    /// it calls a shared file deleted when the host has replaced it, although the file is still mounted here.
    fn path_to(&self, fd: &OwnedFd, identity: Identity) -> Option<Vec<u8>> {
        let flags = AtFlags::SYMLINK_NOFOLLOW | AtFlags::NO_AUTOMOUNT | AtFlags::STATX_DONT_SYNC;
        let leads_to_file = |path: &&[u8]| {
            statx(self.fd, *path, flags, StatxFlags::INO | StatxFlags::MNT_ID)
                .is_ok_and(|metadata| Identity::of(&metadata) == identity)
        };
        let absolute = current_path(fd).ok()?;
        possible_paths(absolute.strip_prefix(&self.prefix[..])?).find(leads_to_file).map(Vec::from)
    }
}
