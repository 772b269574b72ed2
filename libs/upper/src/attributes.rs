//! Gives an inode the owner, mode, extended attributes and modification time of an entry.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown, fchown};

use rustix::fs::{
    AtFlags, CWD, Timespec, Timestamps, XattrFlags, futimens, removexattr, setxattr, utimensat,
};
use smolder_proto::Entry;

use crate::pinned::{OVERLAY_XATTR_PREFIX, Pinned};

/// Replaces the attributes of an inode in an overlay, except for the extended attributes that `is_preserved` selects.
/// `xattr_buffer` is scratch space of 64 KiB.
pub fn replace_in_overlay(
    inode: &Pinned,
    entry: &Entry,
    is_preserved: fn(&[u8]) -> bool,
    xattr_buffer: &mut [u8],
) -> io::Result<()> {
    let path = inode.path();
    // A change of owner clears set-ID bits and capabilities, so the owner is set first.
    set_owner(inode, entry)?;
    for old_name in inode.xattr_names(xattr_buffer)?.unwrap_or_default() {
        if !is_preserved(&old_name) {
            removexattr(&path, old_name)?;
        }
    }
    set_mode(inode, entry)?;
    for xattr in &entry.xattrs {
        setxattr(&path, unescape_xattr_name(&xattr.name), &xattr.value, XattrFlags::empty())?;
    }
    set_times(inode, entry)
}

/// Sets the attributes of an inode that has just been created in an upper, with those that overlayfs keeps there.
/// A start does this for every saved file, so what the inode already has is not set again.
pub fn set_in_upper(inode: &Pinned, entry: &Entry) -> io::Result<()> {
    let has_other_owner = (inode.status.uid(), inode.status.gid()) != (entry.uid, entry.gid);
    if has_other_owner {
        set_owner(inode, entry)?;
    }
    if inode.status.mode() != entry.mode {
        set_mode(inode, entry)?;
    }
    let set = |name: &[u8], value: &[u8]| setxattr(inode.path(), name, value, XattrFlags::empty());
    for xattr in &entry.xattrs {
        set(&xattr.name, &xattr.value)?;
    }
    // An empty origin says that it is unknown. Without one, the first lookup would write it, and so could fail.
    let notes: [(bool, &[u8], &[u8]); 4] = [
        (entry.opaque, b"opaque", b"y"),
        (entry.is_copied_up, b"origin", b""),
        (entry.is_metacopy, b"metacopy", b""),
        (!entry.redirect.is_empty(), b"redirect", &entry.redirect),
    ];
    for (_, name, value) in notes.into_iter().filter(|(is_set, ..)| *is_set) {
        set(&[OVERLAY_XATTR_PREFIX, name].concat(), value)?;
    }
    set_times(inode, entry)
}

// A regular file is open for writing, so its descriptor can be used. Any other inode is open with `O_PATH`.

fn set_owner(inode: &Pinned, entry: &Entry) -> io::Result<()> {
    let (uid, gid) = (Some(entry.uid), Some(entry.gid));
    if inode.status.is_file() { fchown(&inode.file, uid, gid) } else { chown(inode.path(), uid, gid) }
}

fn set_mode(inode: &Pinned, entry: &Entry) -> io::Result<()> {
    let permissions = Permissions::from_mode(entry.mode & 0o7777);
    if inode.status.is_file() {
        inode.file.set_permissions(permissions)
    } else if inode.status.is_symlink() {
        Ok(())
    } else {
        fs::set_permissions(inode.path(), permissions)
    }
}

fn set_times(inode: &Pinned, entry: &Entry) -> io::Result<()> {
    let mtime = Timespec { tv_sec: entry.mtime_seconds, tv_nsec: entry.mtime_nanos.into() };
    let times = Timestamps { last_access: mtime, last_modification: mtime };
    if inode.status.is_file() {
        Ok(futimens(&inode.file, &times)?)
    } else {
        Ok(utimensat(CWD, inode.path(), &times, AtFlags::empty())?)
    }
}

/// Returns the name under which a process sees an extended attribute that an upper stores as `name`.
///
/// An upper stores the attributes of a nested overlay with a second `overlay.` in their names. The overlay
/// that the applier writes through adds that escape again.
fn unescape_xattr_name(name: &[u8]) -> Vec<u8> {
    match name.strip_prefix(b"trusted.overlay.overlay.") {
        Some(rest) => [OVERLAY_XATTR_PREFIX, rest].concat(),
        None => name.to_vec(),
    }
}
