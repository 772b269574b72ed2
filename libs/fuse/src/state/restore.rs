//! Gives a new server a saved state. What cannot be had again fails by itself, when the client uses
//! it. Only a bad file or a lack of resources fails the whole.

use std::fs::File;
use std::io::{self, Read, Seek};

use rustix::fs::{FileType, Mode, OFlags, ResolveFlags, openat2};
use rustix::io::{Errno, Result};

use super::format::{Head, Reader, SavedHandle, SavedNode, SavedOwner, damaged, tag};
use crate::files::{Handle, open_flags};
use crate::nodes::{Identity, Node};
use crate::server::Server;
use crate::wire::{ROOT, Range};

pub fn restore(server: &mut Server, label: &str, mut file: File) -> io::Result<()> {
    let mut bytes = Vec::new();
    file.rewind()?;
    file.read_to_end(&mut bytes)?;
    // The state may need every descriptor.
    drop(file);

    let mut reader = Reader::new(&bytes)?;
    let (Head { last_node, last_handle }, saved_label) = (reader.take()?, reader.list::<u8>()?);
    if saved_label != label.as_bytes() {
        let saved_label = String::from_utf8_lossy(&saved_label);
        return Err(io::Error::other(format!(
            "the saved state is for other mounts: it has {saved_label}, and now there are {label}"
        )));
    }
    if last_node < ROOT || last_node.max(last_handle) > u64::MAX / 2 {
        return Err(damaged("a counter is out of range"));
    }
    (server.nodes.last_id, server.files.last_handle) = (last_node, last_handle);
    while let Some(tag) = reader.tag() {
        match tag {
            tag::NODE => find(server, reader.take()?, &reader.list()?),
            tag::HANDLE => reopen(server, reader.take()?),
            tag::OWNER => lock(server, reader.take()?, &reader.list()?, &reader.list()?),
            _ => Err(damaged("a record is of no known kind")),
        }?;
    }
    Ok(())
}

/// Another try may get past a shortage, so no file is given up for one.
fn if_possible<T>(result: Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error @ (Errno::MFILE | Errno::NFILE | Errno::NOMEM)) => Err(error.into()),
        result => Ok(result.ok()),
    }
}

fn find(server: &mut Server, saved: SavedNode, path: &[u8]) -> io::Result<()> {
    if !(ROOT + 1..=server.nodes.last_id).contains(&saved.id) {
        return Err(damaged("a node is out of range"));
    }
    // A handle of the first would be judged by the gates of the second.
    if server.nodes.get(saved.id).is_ok() {
        return Err(damaged("a node is there twice"));
    }
    // `O_PATH` opens nothing, so it waits for no FIFO, and at the path's end takes a link as it is.
    let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
    let found = openat2(&server.nodes.get(ROOT)?.fd, path, flags, Mode::empty(), resolve);
    if let Some((mut node, _)) = if_possible(found.and_then(Node::new))?
        && node.kind == FileType::from_raw_mode(saved.kind)
    {
        let Identity { device, inode, .. } = node.identity;
        server.numbers.keep(device, inode, saved.place, saved.shown);
        node.lookups = saved.lookups;
        server.nodes.insert(saved.id, node);
    }
    Ok(())
}

fn reopen(server: &mut Server, saved: SavedHandle) -> io::Result<()> {
    if saved.id > server.files.last_handle {
        return Err(damaged("a handle is out of range"));
    }
    let flags = open_flags(saved.flags) - OFlags::TRUNC;
    let file = match saved.error {
        0 => if_possible(server.nodes.get(saved.node).and_then(|node| node.open(flags)))?.ok_or(Errno::STALE),
        libc::EIO => Err(Errno::IO),
        _ => Err(Errno::STALE),
    };
    server.files.insert(saved.id, Handle { file, node: saved.node, flags, flock: libc::F_UNLCK });
    if saved.flock != libc::F_UNLCK && if_possible(server.files.flock(saved.id, saved.flock))?.is_none() {
        server.files.lose(saved.id);
    }
    Ok(())
}

/// An owner gets all its locks on a node or none.
fn lock(server: &mut Server, saved: SavedOwner, handles: &[u64], ranges: &[Range]) -> io::Result<()> {
    let taken = server.locks.take_first(&server.nodes, saved.node, saved.owner, handles, ranges);
    if if_possible(taken)?.is_none() && !ranges.is_empty() {
        handles.iter().for_each(|&handle| server.files.lose(handle));
    }
    Ok(())
}
