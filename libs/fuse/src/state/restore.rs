//! Gives a new server a saved state.
//!
//! A node, a handle or a lock that cannot be restored fails by itself, when the client uses it. Only a bad
//! file or a shortage of resources or of disk space fails the whole restore. An import can bring the file, so it is not trusted.

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;

use rustix::fs::{FileType, OFlags};
use rustix::io::Errno;

use super::databases::Databases;
use super::deleted::WhenFull;
use super::format::{Header, NodeRecord, Reader, SavedDatabase, SavedHandle, SavedOwner, SavedState, tag};
use crate::error::StateError;
use crate::handles::{Handle, is_read_write, open_flags};
use crate::mappings::Others;
use crate::nodes::{Identity, Node, unless_shortage};
use crate::server::Server;
use crate::wal_index::ends_with_dms;
use crate::wire::{FileLock, ROOT};

/// Restores the state in `file` into a server that has only its root. `label` must be the saved one.
pub fn restore(server: &mut Server, label: &str, file: File, when_full: WhenFull) -> io::Result<()> {
    let state = SavedState::read(file)?;
    let mut reader = state.reader();
    restore_header(server, label, &mut reader)?;
    restore_records(server, Databases::default(), reader, when_full)
}

/// Restores the records that have waited for the share of this name.
pub fn restore_share(server: &mut Server, share: &[u8]) -> io::Result<()> {
    // The deleted files are made first, so that the records still wait if there is no room for those files.
    let mut copies = HashMap::new();
    for record in server.postponed.nodes_of(share) {
        copies.insert(record.node.id, copy_deleted(server, record, WhenFull::Fail)?);
    }
    let records = server.postponed.take(share);
    let mut databases = Databases::default();
    for node in records.nodes.into_values() {
        let copy = copies.remove(&node.node.id).flatten();
        restore_node(server, &mut databases, node, copy)?;
    }
    restore_records(server, databases, Reader::of_records(&records.others), WhenFull::Fail)?;
    server.recheck_restored();
    Ok(())
}

/// Returns the client's inode number of each file that is locked through a restored handle.
pub fn restored_locks(server: &mut Server) -> Vec<u64> {
    let is_restored = |handle: u64| handle <= server.last_restored_handle;
    let flocked =
        server.handles.iter().filter(|&(id, handle)| is_restored(id) && handle.flock != libc::F_UNLCK);
    let locked = server.locks.iter().filter(|(_, _, locks)| locks.handles.iter().copied().any(is_restored));
    let nodes: BTreeSet<_> =
        flocked.map(|(_, handle)| handle.node).chain(locked.map(|(node, ..)| node)).collect();
    let identities = nodes.into_iter().filter_map(|node| Some(server.nodes.get(node).ok()?.identity));
    identities
        .map(|Identity { device, inode, .. }| server.inode_numbers.client_number(device, inode))
        .collect()
}

fn restore_records(
    server: &mut Server,
    mut databases: Databases,
    mut reader: Reader,
    when_full: WhenFull,
) -> io::Result<()> {
    loop {
        let start = reader.unread();
        let Some(tag) = reader.read_tag() else { break };
        let mut waits = |node, reader: &Reader| {
            server.postponed.keep_other(node, &start[..start.len() - reader.unread().len()])
        };
        match tag {
            tag::NODE | tag::DELETED_NODE => {
                if let Some(node) = server.postponed.keep_node(NodeRecord::read(tag, &mut reader)?) {
                    let copy = copy_deleted(server, &node, when_full)?;
                    restore_node(server, &mut databases, node, copy)?;
                }
            }
            tag::HANDLE => {
                let handle: SavedHandle = reader.read()?;
                if !waits(handle.node, &reader) {
                    restore_handle(server, handle)?;
                }
            }
            tag::OWNER => {
                let owner: SavedOwner = reader.read()?;
                let handles = reader.read_list()?;
                let ranges = reader.read_list()?;
                if !waits(owner.node, &reader) {
                    restore_locks(server, &mut databases, owner, &handles, &ranges)?;
                }
            }
            tag::DATABASE => {
                let database: SavedDatabase = reader.read()?;
                if !waits(database.wal_index, &reader) {
                    databases.check_unchanged(&server.nodes, database)?;
                }
            }
            _ => return Err(StateError::Damaged("a record is of no known kind").into()),
        }
    }
    server.revoke(&databases.lost_nodes(&server.nodes)?, Errno::IO);
    Ok(())
}

fn restore_header(server: &mut Server, label: &str, reader: &mut Reader) -> io::Result<()> {
    let Header { last_node, last_handle } = reader.read()?;
    let saved_label = reader.read_list::<u8>()?;
    if saved_label != label.as_bytes() {
        let saved = String::from_utf8_lossy(&saved_label).into();
        return Err(StateError::OtherLabel { saved, current: label.into() }.into());
    }
    if last_node < ROOT || last_node.max(last_handle) > u64::MAX / 2 {
        return Err(StateError::Damaged("a counter is out of range").into());
    }
    server.nodes.set_last_id(last_node);
    server.handles.set_last_id(last_handle);
    server.last_restored_handle = last_handle;
    Ok(())
}

/// The outcome of making a node's deleted file again, or `None` if the node's file has a name.
type DeletedCopy = Option<Result<OwnedFd, Errno>>;

fn copy_deleted(server: &Server, record: &NodeRecord, when_full: WhenFull) -> io::Result<DeletedCopy> {
    record.deleted.as_ref().map(|file| file.create(server, &record.path, when_full)).transpose()
}

/// Restores a node, if its path still leads to an inode of the saved type or if its deleted file has been made again.
fn restore_node(
    server: &mut Server,
    databases: &mut Databases,
    record: NodeRecord,
    copy: DeletedCopy,
) -> io::Result<()> {
    let NodeRecord { node: saved, path, deleted } = record;
    if !(ROOT + 1..=server.nodes.last_id()).contains(&saved.id) {
        return Err(StateError::Damaged("a node is out of range").into());
    }
    // If a second record replaced a node, a handle of the first inode would be judged by the second's path.
    if server.nodes.get(saved.id).is_ok() {
        return Err(StateError::Damaged("a node is there twice").into());
    }
    let found = if let Some(copy) = copy {
        copy
    } else {
        databases.note_path(saved.id, &path);
        server.cache.note_restored(saved.id, &path);
        // `O_PATH` does not really open a file, so it waits for no FIFO, and it takes a final symbolic link as it is.
        server.nodes.open_path(&path, OFlags::PATH)
    };
    if let Some((mut node, _)) = unless_shortage(found.and_then(Node::new))?
        && node.kind == FileType::from_raw_mode(saved.kind)
    {
        let Identity { device, inode, .. } = node.identity;
        server.inode_numbers.restore(device, inode, saved.device_index, saved.client_number);
        node.lookups = saved.lookups;
        node.former_path = deleted.map(|_| path.into());
        server.nodes.insert(saved.id, node);
    }
    Ok(())
}

/// Opens a handle's file again, and takes its `flock` and the client's claim to the file again.
fn restore_handle(server: &mut Server, saved: SavedHandle) -> io::Result<()> {
    if saved.id > server.handles.last_id() {
        return Err(StateError::Damaged("a handle is out of range").into());
    }
    let flags = open_flags(saved.flags) - OFlags::TRUNC;
    let file = match saved.error {
        0 => unless_shortage(server.nodes.get(saved.node).and_then(|node| node.open(flags)))?
            .ok_or(Errno::STALE),
        libc::EIO => Err(Errno::IO),
        _ => Err(Errno::STALE),
    };
    if file.is_ok() && is_read_write(flags) {
        let others = if saved.is_unmappable == 0 { Others::Unknown } else { Others::HadClaim };
        server.mappings.add(&server.nodes, saved.node, saved.id, others)?;
    }
    server.handles.insert(saved.id, Handle::new(file, saved.node, flags));
    if saved.flock != libc::F_UNLCK && unless_shortage(server.handles.flock(saved.id, saved.flock))?.is_none()
    {
        server.mark_lock_lost(saved.id);
    }
    Ok(())
}

/// Takes an owner's record locks on a node again. If it cannot have them all it gets none, and the handles
/// through which it had locked fail from then on.
fn restore_locks(
    server: &mut Server,
    databases: &mut Databases,
    saved: SavedOwner,
    handles: &[u64],
    ranges: &[FileLock],
) -> io::Result<()> {
    let has_dms = databases.is_wal_index(saved.node) && ranges.iter().copied().any(ends_with_dms);
    let locked = server.locks.add_owner(&server.nodes, saved.node, saved.owner, handles, ranges, has_dms);
    if unless_shortage(locked)?.is_none() && !ranges.is_empty() {
        for &handle in handles {
            server.mark_lock_lost(handle);
        }
        if has_dms {
            databases.give_up(saved.node);
        }
    }
    Ok(())
}
