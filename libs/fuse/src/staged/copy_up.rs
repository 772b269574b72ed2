//! Copies a file or a directory of the share to the upper, so that it can be changed.

use std::ffi::CStr;
use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;

use rustix::fs::{
    self, AtFlags, CWD, FileType, Gid, Mode, OFlags, RenameFlags, Timespec, Timestamps, Uid, XattrFlags,
};
use rustix::io::{Errno, Result};

use super::layers::Found;
use super::tree::Tree;
use crate::nodes::{Node, fd_path};
use crate::wire::{Attr, MAX_DATA_BYTES};

/// The name in the work directory under which a copy is made.
const COPY: &CStr = c"copy";

/// Makes sure that an inode is in the upper, together with the directories above it.
pub fn copy_up(tree: &mut Tree, id: u64) -> Result<()> {
    copy_up_truncated(tree, id, u64::MAX)
}

/// Does what [`copy_up`] does, but copies no data beyond `max_size`.
pub fn copy_up_truncated(tree: &mut Tree, id: u64, max_size: u64) -> Result<()> {
    let mut missing = Vec::new();
    let mut next = Some(id);
    while let Some(id) = next.filter(|&id| tree.upper(id).is_err()) {
        missing.push(id);
        next = tree.get(id)?.names.first().map(|&(parent, _)| parent);
    }
    missing.into_iter().rev().try_for_each(|id| copy_one(tree, id, max_size))
}

/// Does what [`copy_up`] does for a whole tree, which then no longer depends on its path.
pub fn copy_up_tree(tree: &mut Tree, id: u64) -> Result<()> {
    copy_up(tree, id)?;
    if !tree.get(id)?.kind().is_dir() || tree.lower_dir(id)?.is_none() {
        return Ok(());
    }
    for (name, ..) in tree.list(id)? {
        match tree.with_child(id, &name, copy_up_tree) {
            // The host has just removed it.
            Err(Errno::NOENT) => {}
            copied => copied?,
        }
    }
    Ok(())
}

/// Copies one inode whose directory is in the upper. The copy gets its name only when it is complete.
fn copy_one(tree: &mut Tree, id: u64, max_size: u64) -> Result<()> {
    let attr = tree.attributes(id)?;
    // A guest that crashed may have left a copy behind on an upper on disk.
    remove_copy(tree);
    let copied = make_copy(tree, id, &attr, max_size).and_then(|copy| {
        if let Some((parent, name)) = tree.get(id)?.names.first() {
            fs::renameat_with(&tree.work, COPY, &tree.upper(*parent)?.fd, name, RenameFlags::NOREPLACE)?;
        }
        Ok(copy)
    });
    // An open file whose name is gone keeps its copy without a name.
    remove_copy(tree);
    tree.set_upper(id, Some(copied?))
}

fn remove_copy(tree: &Tree) {
    if fs::unlinkat(&tree.work, COPY, AtFlags::empty()) == Err(Errno::ISDIR) {
        let _ = fs::unlinkat(&tree.work, COPY, AtFlags::REMOVEDIR);
    }
}

fn make_copy(tree: &mut Tree, id: u64, attr: &Attr, max_size: u64) -> Result<Node> {
    match FileType::from_raw_mode(attr.mode) {
        FileType::Directory => fs::mkdirat(&tree.work, COPY, Mode::RWXU)?,
        FileType::Symlink => {
            let target = tree.with_node(id, |link| fs::readlinkat(&link.fd, c"", []))?;
            fs::symlinkat(target, &tree.work, COPY)?;
        }
        FileType::CharacterDevice | FileType::BlockDevice => return Err(Errno::PERM),
        kind => fs::mknodat(&tree.work, COPY, kind, Mode::RUSR, 0)?,
    }
    let copy = Found::open(&tree.work, COPY)?.ok_or(Errno::NOENT)?.node;
    if copy.kind.is_file() && attr.size.min(max_size) > 0 {
        let source = tree.with_node(id, |file| file.open(OFlags::RDONLY))?;
        copy_data(tree, source, copy.open(OFlags::WRONLY)?, max_size)?;
    }
    // A change of owner clears set-ID bits and capabilities, so the owner is set first.
    let path = fd_path(&copy.fd);
    let (uid, gid) = (Uid::from_raw_unchecked(attr.uid), Gid::from_raw_unchecked(attr.gid));
    fs::chownat(&copy.fd, c"", Some(uid), Some(gid), AtFlags::EMPTY_PATH)?;
    if !copy.kind.is_symlink() {
        fs::chmod(&path, Mode::from_raw_mode(attr.mode))?;
        match tree.with_node(id, |source| copy_xattrs(source, &copy)) {
            // The share has no extended attributes, or the host has just removed the directory.
            Err(Errno::OPNOTSUPP | Errno::NODATA) => {}
            copied => copied?,
        }
    }
    let time = |index: usize| Timespec { tv_sec: attr.seconds[index], tv_nsec: attr.nanos[index].into() };
    fs::utimensat(
        CWD,
        &path,
        &Timestamps { last_access: time(0), last_modification: time(1) },
        AtFlags::empty(),
    )?;
    Ok(copy)
}

/// Copies up to `max_size` bytes, and keeps the holes.
fn copy_data(tree: &mut Tree, source: OwnedFd, target: OwnedFd, max_size: u64) -> Result<()> {
    let (source, target) = (File::from(source), File::from(target));
    let mut copy = || -> std::io::Result<()> {
        let size = source.metadata()?.len().min(max_size);
        target.set_len(size)?;
        let mut buffer = vec![0; usize::try_from(size).unwrap_or(usize::MAX).min(MAX_DATA_BYTES)];
        // Looking for holes takes round trips to the host, which a small file is not worth.
        let is_small = size <= MAX_DATA_BYTES as u64;
        let extents = if is_small {
            vec![0..size; 1]
        } else {
            smolder_sparse::extents(&source, 0..size).collect::<std::io::Result<_>>()?
        };
        for mut extent in extents {
            while !extent.is_empty() {
                let wanted =
                    usize::try_from(extent.end - extent.start).unwrap_or(usize::MAX).min(buffer.len());
                let length = source.read_at(&mut buffer[..wanted], extent.start)?;
                target.write_all_at(&buffer[..length], extent.start)?;
                tree.count_growth(length as u64);
                // Nothing is read if the host has just shortened the file.
                extent.start = if length == 0 { extent.end } else { extent.start + length as u64 };
            }
        }
        Ok(())
    };
    copy().map_err(|error| Errno::from_io_error(&error).unwrap_or(Errno::IO))
}

fn copy_xattrs(source: &Node, target: &Node) -> Result<()> {
    let mut buffer = vec![0; 1 << 16];
    let length = fs::listxattr(fd_path(&source.fd), &mut buffer[..])?;
    let names = buffer[..length].to_vec();
    // The host's security label means nothing in the guest. A diff would mistake overlayfs's attributes for the
    // upper's own.
    let is_copied =
        |name: &&[u8]| !matches!(*name, b"" | b"security.selinux") && !name.starts_with(b"trusted.overlay.");
    for name in names.split(|&byte| byte == 0).filter(is_copied) {
        let length = fs::getxattr(fd_path(&source.fd), name, &mut buffer[..])?;
        fs::setxattr(fd_path(&target.fd), name, &buffer[..length], XattrFlags::empty())?;
    }
    Ok(())
}
