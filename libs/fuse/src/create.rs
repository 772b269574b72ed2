//! The requests that add an entry to a directory. None of them can make a device node, except for overlayfs's whiteout,
//! which is a character device with the number 0 and cannot be opened.
//!
//! The functions that return a name leave it to the caller to look the new entry up.

use std::ffi::CStr;
use std::os::fd::OwnedFd;

use rustix::fs::{self, AtFlags, CWD, FileType, Gid, Mode, OFlags, StatxFlags, Uid};
use rustix::io::{Errno, Result};
use rustix::thread::{set_thread_res_gid, set_thread_res_uid};

use crate::handles::open_flags;
use crate::nodes::{Nodes, fd_path};
use crate::wire::{Body, CreateIn, MkdirIn, MknodIn, Request, op};

/// Carries out a `SYMLINK`.
pub fn symlink<'a>(parent: &OwnedFd, request: &Request, mut body: Body<'a>) -> Result<&'a CStr> {
    let name = body.name()?;
    let target = body.string()?;
    as_caller(request, 0, || fs::symlinkat(target, parent, name))?;
    Ok(name)
}

/// Carries out a `MKDIR`.
pub fn directory<'a>(parent: &OwnedFd, request: &Request, mut body: Body<'a>) -> Result<&'a CStr> {
    let MkdirIn { mode, umask } = body.take()?;
    let name = body.name()?;
    as_caller(request, umask, || fs::mkdirat(parent, name, Mode::from_raw_mode(mode)))?;
    Ok(name)
}

/// Carries out a `MKNOD`, for a regular file, a FIFO or a socket.
pub fn special_file<'a>(parent: &OwnedFd, request: &Request, mut body: Body<'a>) -> Result<&'a CStr> {
    let MknodIn { mode, umask, .. } = body.take()?;
    let name = body.name()?;
    let kind = FileType::from_raw_mode(mode);
    if !matches!(kind, FileType::RegularFile | FileType::Fifo | FileType::Socket) {
        return Err(Errno::PERM);
    }
    as_caller(request, umask, || fs::mknodat(parent, name, kind, Mode::from_raw_mode(mode), 0))?;
    Ok(name)
}

/// Works as [`special_file`] does, but can also make a whiteout, which an overlay inside the guest needs.
pub fn special_file_or_whiteout<'a>(parent: &OwnedFd, request: &Request, body: Body<'a>) -> Result<&'a CStr> {
    let mut rest = body;
    let MknodIn { mode, rdev, umask, .. } = rest.take()?;
    let kind = FileType::from_raw_mode(mode);
    if !kind.is_char_device() || rdev != 0 {
        return special_file(parent, request, body);
    }
    let name = rest.name()?;
    as_caller(request, umask, || fs::mknodat(parent, name, kind, Mode::from_raw_mode(mode), 0))?;
    Ok(name)
}

/// Carries out a `LINK`.
pub fn hard_link<'a>(nodes: &Nodes, request: &Request, mut body: Body<'a>) -> Result<&'a CStr> {
    let parent = &nodes.get(request.node)?.fd;
    let source = nodes.get(body.take()?)?;
    let name = body.name()?;
    let is_whiteout = source.kind.is_char_device()
        && fs::statx(&source.fd, c"", AtFlags::EMPTY_PATH, StatxFlags::empty())
            .is_ok_and(|stat| (stat.stx_rdev_major, stat.stx_rdev_minor) == (0, 0));
    if (source.kind.is_char_device() && !is_whiteout) || source.kind.is_block_device() {
        return Err(Errno::PERM);
    }
    // What is followed is only the link in `/proc/self/fd`, which leads to the node's own inode.
    fs::linkat(CWD, fd_path(&source.fd), parent, name, AtFlags::SYMLINK_FOLLOW)?;
    Ok(name)
}

/// Carries out a `CREATE` or a `TMPFILE`. Returns the new file, its name if it has one, and the flags that it was
/// opened with.
pub fn regular_file<'a>(
    nodes: &Nodes,
    request: &Request,
    mut body: Body<'a>,
) -> Result<(OwnedFd, Option<&'a CStr>, OFlags)> {
    let CreateIn { flags, mode, umask, .. } = body.take()?;
    let parent = &nodes.get(request.node)?.fd;
    if request.opcode == op::TMPFILE {
        let unnamed = open_flags(flags) | OFlags::TMPFILE | OFlags::CLOEXEC;
        let file =
            as_caller(request, umask, || fs::openat(parent, c".", unnamed, Mode::from_raw_mode(mode)))?;
        return Ok((file, None, open_flags(flags)));
    }
    let name = body.name()?;
    // The file is always created exclusively, so that no existing file or symbolic link is ever opened here.
    let exclusive = open_flags(flags) | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    match as_caller(request, umask, || fs::openat(parent, name, exclusive, Mode::from_raw_mode(mode))) {
        // Someone else has just created the file. ESTALE has the client look it up and check its permissions.
        Err(Errno::EXIST) if !OFlags::from_bits_retain(flags).contains(OFlags::EXCL) => Err(Errno::STALE),
        opened => Ok((opened?, Some(name), open_flags(flags))),
    }
}

/// Runs `create` with the user, the group and the umask of the request's caller. What it creates then belongs
/// to that user, and gets its group and its mode by the kernel's usual rules.
fn as_caller<T>(request: &Request, umask: u32, create: impl FnOnce() -> Result<T>) -> Result<T> {
    rustix::process::umask(Mode::from_raw_mode(umask));
    as_user(request.uid, request.gid, create)
}

/// Runs `work` with these effective IDs.
pub fn as_user<T>(uid: u32, gid: u32, work: impl FnOnce() -> Result<T>) -> Result<T> {
    if uid == 0 && gid == 0 {
        return work();
    }
    let result = set_effective_ids(uid, gid).and_then(|()| work());
    set_effective_ids(0, 0)?;
    result
}

/// Sets the effective IDs of this thread alone.
fn set_effective_ids(uid: u32, gid: u32) -> Result<()> {
    set_thread_res_gid(None, Gid::from_raw_unchecked(gid), None)?;
    set_thread_res_uid(None, Uid::from_raw_unchecked(uid), None)
}
