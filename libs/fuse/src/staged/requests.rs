//! Answers the kernel's requests.

use std::ffi::CStr;

use rustix::fs::{self, FallocateFlags, FileType, OFlags, RenameFlags};
use rustix::io::{Errno, Result};
use xxhash_rust::xxh64::xxh64;

use super::copy_up::{copy_up, copy_up_truncated};
use super::tree::Tree;
use super::{changes, release};
use crate::listing::Listing;
use crate::wire::{
    self, AttrOut, Body, EntryOut, ReadWriteIn, Request, SetattrIn, encode, fattr, feature, op,
};
use crate::{create, gates, handles, xattr};

const FEATURES: u32 = feature::POSIX_ACL
    | feature::DONT_MASK
    | feature::HANDLE_KILLPRIV_V2
    | feature::DO_READDIRPLUS
    | feature::READDIRPLUS_AUTO
    | feature::CACHE_SYMLINKS;
/// For how long the kernel may cache a name or attributes, if it hears of the share's changes and if it does not.
const FOLLOWED_SECONDS: u64 = 24 * 3600;
const UNFOLLOWED_SECONDS: u64 = 1;
/// The most names that the kernel may remember one directory not to have.
const MAX_ABSENT_NAMES: usize = 1024;

/// Returns the body of the reply to a request, or `None` if the request gets no reply.
pub fn answer(tree: &mut Tree, request: &Request, mut body: Body) -> Option<Result<Vec<u8>>> {
    match request.opcode {
        op::FORGET => tree.forget(request.node, body.take().ok()?),
        op::BATCH_FORGET => {
            body.take::<u64>().ok()?;
            while let Ok([id, lookups]) = body.take::<[u64; 2]>() {
                tree.forget(id, lookups);
            }
        }
        // Every request has been answered before its interrupt is read.
        op::INTERRUPT => {}
        _ => return Some(reply(tree, request, body)),
    }
    None
}

fn reply(tree: &mut Tree, request: &Request, mut body: Body) -> Result<Vec<u8>> {
    let id = request.node;
    let done = |()| Vec::new();
    match request.opcode {
        // `flush` relies on the kernel to queue every write-back at once.
        op::INIT => wire::negotiate_exactly(body, FEATURES, u16::MAX),
        op::LOOKUP => look_up(tree, id, body.name()?).map(encode),
        op::GETATTR => attributes(tree, id),
        op::SETATTR => set_attributes(tree, id, &body.take()?),
        op::READLINK => tree.with_node(id, |link| Ok(fs::readlinkat(&link.fd, c"", [])?.into_bytes())),
        op::STATFS => tree.upper(wire::ROOT)?.statfs().map(encode),
        op::SYMLINK | op::MKNOD | op::MKDIR | op::LINK => add(tree, request, body),
        op::UNLINK | op::RMDIR => {
            changes::remove(tree, (id, body.name()?), request.opcode == op::RMDIR).map(done)
        }
        op::RENAME | op::RENAME2 => {
            let new_parent = body.take()?;
            let [flags, _padding] = if request.opcode == op::RENAME2 { body.take()? } else { [0_u32; 2] };
            let (old, new) = ((id, body.name()?), (new_parent, body.name()?));
            changes::rename(tree, old, new, RenameFlags::from_bits_retain(flags)).map(done)
        }
        op::GETXATTR => tree.with_node(id, |node| xattr::get(node, body)),
        op::LISTXATTR => tree.with_node(id, |node| xattr::list(node, body)),
        op::SETXATTR => set_xattr(tree, id, body),
        op::REMOVEXATTR => copy_up(tree, id).and_then(|()| xattr::remove(tree.upper(id)?, body)),
        op::READ => read(tree, id, &body.take()?),
        op::WRITE => {
            let write = body.take()?;
            let written = handles::write(&open_to_write(tree, id)?, &write, body.0)? as u64;
            tree.count_growth(written);
            Ok(encode(written))
        }
        op::FALLOCATE => {
            let [_handle, offset, length]: [u64; 3] = body.take()?;
            let mode = FallocateFlags::from_bits_retain(body.take()?);
            tree.count_growth(length);
            fs::fallocate(open_to_write(tree, id)?, mode, offset, length).map(done)
        }
        op::LSEEK => {
            let _handle: u64 = body.take()?;
            tree.with_node(id, |file| handles::seek(&file.open(OFlags::RDONLY)?, body)).map(encode)
        }
        op::FSYNC | op::FSYNCDIR => match tree.upper(id) {
            Ok(upper) => fs::fsync(upper.open(OFlags::RDONLY)?).map(done),
            Err(_) => Ok(Vec::new()),
        },
        op::READDIR | op::READDIRPLUS => read_dir(tree, id, &body.take()?, request.opcode == op::READDIRPLUS),
        // After ENOSYS, the kernel stops sending OPEN, CREATE and FLUSH. Locks stay in the kernel, as INIT has agreed.
        _ => Err(Errno::NOSYS),
    }
}

fn cache_seconds(tree: &Tree) -> u64 {
    if tree.is_followed { FOLLOWED_SECONDS } else { UNFOLLOWED_SECONDS }
}

/// Counts a lookup. For a name that does not exist, the result has no node.
fn look_up(tree: &mut Tree, parent: u64, name: &CStr) -> Result<EntryOut> {
    let valid_seconds = [cache_seconds(tree); 2];
    let Some(node) = tree.find(parent, name)? else {
        let absent = &mut tree.get_mut(parent)?.absent;
        if absent.len() >= MAX_ABSENT_NAMES {
            return Err(Errno::NOENT);
        }
        absent.insert(name.into());
        return Ok(EntryOut { valid_seconds, ..EntryOut::default() });
    };
    let attr = tree.attributes(node).inspect_err(|_| tree.tidy(node))?;
    tree.get_mut(node)?.lookups += 1;
    Ok(EntryOut { node, valid_seconds, attr, ..EntryOut::default() })
}

fn attributes(tree: &mut Tree, id: u64) -> Result<Vec<u8>> {
    Ok(encode(AttrOut { valid_seconds: cache_seconds(tree), unused: 0, attr: tree.attributes(id)? }))
}

fn set_attributes(tree: &mut Tree, id: u64, change: &SetattrIn) -> Result<Vec<u8>> {
    copy_up_truncated(tree, id, if change.valid & fattr::SIZE == 0 { u64::MAX } else { change.size })?;
    tree.upper(id)?.set_attributes(change)?;
    attributes(tree, id)
}

fn add(tree: &mut Tree, request: &Request, mut body: Body) -> Result<Vec<u8>> {
    let (_, targets) = gates::targets(request, body)?;
    let name = (request.node, targets.iter().find_map(|target| target.name).ok_or(Errno::INVAL)?);
    match request.opcode {
        op::LINK => changes::link(tree, body.take()?, name),
        op::SYMLINK => changes::add(tree, name, |dir| create::symlink(dir, request, body).map(drop)),
        op::MKDIR => changes::add(tree, name, |dir| create::directory(dir, request, body).map(drop)),
        _ => changes::add(tree, name, |dir| create::special_file(dir, request, body).map(drop)),
    }?;
    tree.get_mut(name.0)?.absent.remove(name.1);
    look_up(tree, name.0, name.1).map(encode)
}

fn set_xattr(tree: &mut Tree, id: u64, body: Body) -> Result<Vec<u8>> {
    let mut value = body;
    value.take::<[u32; 2]>()?;
    let name = value.string()?;
    if name == release::REQUEST_XATTR {
        return release::handle(tree, value.0).map(|()| Vec::new());
    }
    // A save would mistake this attribute for overlayfs's metadata.
    if name.to_bytes().starts_with(b"trusted.overlay.") {
        return Err(Errno::PERM);
    }
    copy_up(tree, id)?;
    xattr::set(tree.upper(id)?, body)
}

fn open_to_write(tree: &mut Tree, id: u64) -> Result<std::os::fd::OwnedFd> {
    copy_up(tree, id)?;
    tree.upper(id)?.open(OFlags::WRONLY)
}

fn read(tree: &mut Tree, id: u64, request: &ReadWriteIn) -> Result<Vec<u8>> {
    let file = match tree.last_read.take().filter(|(last, _)| *last == id) {
        Some((_, file)) => file,
        None => tree.with_node(id, |file| file.open(OFlags::RDONLY))?,
    };
    let bytes = handles::read(&file, request)?;
    let inode = tree.get(id)?;
    if inode.upper.is_none() && request.offset + u64::from(request.size) < inode.attr.size {
        tree.last_read = Some((id, file));
    }
    Ok(bytes)
}

/// An entry's position is a hash of its name, so a listing goes on at the right place whatever has changed meanwhile.
fn read_dir(tree: &mut Tree, id: u64, request: &ReadWriteIn, is_plus: bool) -> Result<Vec<u8>> {
    let entries = match tree.listings.remove(&id).filter(|_| request.offset > 0) {
        Some(entries) => entries,
        None => {
            let dir = tree.get(id)?;
            let parent = dir.names.first().map_or(Ok(dir), |&(parent, _)| tree.get(parent))?;
            let dots = [
                (1, (c".".into(), FileType::Directory, dir.attr.inode)),
                (2, (c"..".into(), FileType::Directory, parent.attr.inode)),
            ];
            let position = |name: &CStr| (xxh64(name.to_bytes(), 0) >> 2) + 3;
            tree.list(id)?.into_iter().map(|entry| (position(&entry.0), entry)).chain(dots).collect()
        }
    };
    let mut listing = Listing::new(request, is_plus);
    let rest = entries.range(request.offset.saturating_add(1)..);
    let count = rest
        .take_while(|&(&position, (name, kind, number))| listing.push(name, *kind, *number, position))
        .count();
    // The kernel asks once more at the end, and that request frees the entries.
    if count > 0 {
        tree.listings.insert(id, entries);
    }
    Ok(listing.encode(|name| look_up(tree, id, name).ok()))
}
