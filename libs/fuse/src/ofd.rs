//! Open file description (OFD) locks on the real files. They belong to an open file and not to the process,
//! so one server can hold locks for many owners.

use std::os::fd::OwnedFd;

use nix::fcntl::{FcntlArg, fcntl};
use rustix::io::{Errno, Result};

use crate::wire::FileLock;

/// The last byte of a range that reaches to the end of its file, however long the file grows.
pub const OFFSET_MAX: u64 = i64::MAX.cast_unsigned();

/// Locks or unlocks a range, without ever waiting. A conflict is `EAGAIN`.
pub fn set_lock(file: &OwnedFd, range: FileLock) -> Result<()> {
    lock_fcntl(file, FcntlArg::F_OFD_SETLK(&to_flock(range)?))
}

/// Returns a lock that keeps `file` from locking `range`, or one of the kind `F_UNLCK`.
pub fn find_conflict(file: &OwnedFd, range: FileLock) -> Result<FileLock> {
    let mut found = to_flock(range)?;
    lock_fcntl(file, FcntlArg::F_OFD_GETLK(&mut found))?;
    Ok(from_flock(&found))
}

/// Returns whether any other open file has a lock of any kind between the bytes `start` and `end`.
pub fn is_locked(file: &OwnedFd, start: u64, end: u64) -> Result<bool> {
    Ok(find_conflict(file, FileLock { start, end, kind: libc::F_WRLCK, pid: 0 })?.kind != libc::F_UNLCK)
}

fn to_flock(range: FileLock) -> Result<libc::flock> {
    let to_offset = |value: u64| i64::try_from(value).or(Err(Errno::INVAL));
    let last_offset = range.end.checked_sub(range.start).ok_or(Errno::INVAL)?;
    Ok(libc::flock {
        l_type: range.kind.try_into().or(Err(Errno::INVAL))?,
        l_whence: 0,
        l_start: to_offset(range.start)?,
        l_len: if range.end >= OFFSET_MAX { 0 } else { to_offset(last_offset + 1)? },
        l_pid: 0,
    })
}

fn from_flock(lock: &libc::flock) -> FileLock {
    let start = lock.l_start.cast_unsigned();
    let end = if lock.l_len == 0 { OFFSET_MAX } else { start + lock.l_len.cast_unsigned() - 1 };
    FileLock { start, end, kind: lock.l_type.into(), pid: 0 }
}

fn lock_fcntl(file: &OwnedFd, command: FcntlArg) -> Result<()> {
    fcntl(file, command).map(drop).map_err(|errno| Errno::from_raw_os_error(errno as i32))
}
