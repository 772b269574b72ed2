//! The format of an input, and the seeds.
//!
//! An input is a list of requests. Each is one byte for its opcode, one for its node and one for its user,
//! then its body, and then [`END`]. Chance seldom hits on an ID that is in use, so the high values of the
//! node byte repeat the request for each of the first IDs.

use smolder_fuse::wire::{CreateIn, FileLock, LockIn, ReadWriteIn, SetattrIn, op};
use zerocopy::IntoBytes;

/// The byte that ends a request.
pub const END: u8 = 0xf5;
/// Stands in place of an opcode, and has a new server restore the saved state. The body, if there is one, is
/// an offset and the bytes with which to overwrite the state there.
pub const RESTORE: u32 = 255;
/// Stands in place of an opcode, and has the host change the share. The node byte chooses the change.
pub const HOST_CHANGE: u32 = 254;
/// Stands in place of an opcode, and marks the following requests as a replay. The node byte is the event's number.
pub const REPLAY: u32 = 253;
/// Stands in place of an opcode, and asks for a connection to each of the first nodes, as if it were a socket.
pub const CONNECT: u32 = 252;
/// A node byte from here on sends the request once with each of the first IDs at the start of its body.
pub const EACH_ID_IN_BODY: u8 = 128;
/// A node byte from here on sends the request to each of the first nodes instead.
pub const EACH_NODE: u8 = 192;

pub fn seeds() -> Vec<Vec<u8>> {
    // Each request's user follows from its node, so that the seeds have some that are not root's.
    let request = |opcode: u32, node: u8, parts: &[&[u8]]| {
        [&[opcode.try_into().unwrap(), node, node / 3], &parts.concat()[..], &[END]].concat()
    };
    let read_write = |handle| ReadWriteIn { handle, size: 200, ..ReadWriteIn::default() };
    let lock = |owner, kind, start, flags| LockIn {
        handle: 1,
        owner,
        range: FileLock { start, end: 9, kind, pid: 0 },
        flags,
        unused: 0,
    };
    let change = SetattrIn { valid: 0x87f, handle: 1, size: 9, mode: 0o6755, ..SetattrIn::default() };
    let create = CreateIn { flags: 2, mode: 0o644, ..CreateIn::default() };
    let [one, two] = [1_u64, 2].map(u64::to_ne_bytes);
    [
        vec![
            request(op::INIT, 0, &[&[7; 16]]),
            request(op::WRITE, 2, &[read_write(1).as_bytes(), b"new"]),
            request(op::READ, 5, &[read_write(4).as_bytes()]),
            request(op::READDIR, 3, &[read_write(2).as_bytes()]),
            request(op::FALLOCATE, 2, &[[1_u64, 0, 99, 0].as_bytes()]),
            request(op::LSEEK, 2, &[[1_u64, 0, 3].as_bytes()]),
            request(op::FSYNC, 2, &[&one, &one]),
            request(op::OPEN, 5, &[&[0; 8]]),
        ],
        vec![
            request(op::CREATE, 3, &[create.as_bytes(), b"new\0"]),
            request(op::MKDIR, 1, &[[0o755, 0].as_bytes(), b"dir\0"]),
            request(op::MKNOD, 1, &[[0o010_644, 0, 0, 0].as_bytes(), b"pipe\0"]),
            request(op::SYMLINK, 1, &[b"up\0../outside\0"]),
            request(op::LINK, 1, &[&two, b"twin\0"]),
            request(op::RENAME, 1, &[&one, b"twin\0other\0"]),
            request(op::RENAME2, 1, &[&one, &two, b"out\0dir\0"]),
            request(op::UNLINK, 1, &[b"file\0"]),
            request(op::RMDIR, 1, &[b"empty\0"]),
            request(RESTORE, 0, &[]),
        ],
        vec![
            request(op::SETATTR, 2, &[change.as_bytes()]),
            request(op::GETATTR, 2, &[&one, &one]),
            request(op::SETXATTR, 2, &[&one, b"user.a\0b"]),
            request(op::SETXATTR, 2, &[&one, b"trusted.a\0b"]),
            request(op::GETXATTR, 2, &[&two, b"user.a\0"]),
            request(op::LISTXATTR, 2, &[&[0; 8]]),
            request(op::REMOVEXATTR, 2, &[b"user.a\0"]),
            request(op::READLINK, 11, &[]),
            request(op::STATFS, 1, &[]),
            request(op::FORGET, 8, &[&one]),
            request(op::BATCH_FORGET, 0, &[&one, &two, &one]),
        ],
        vec![
            request(op::SETLK, 2, &[lock(1, libc::F_WRLCK, 0, 0).as_bytes()]),
            request(op::SETLK, 2, &[lock(1, libc::F_RDLCK, 5, 0).as_bytes()]),
            request(op::SETLK, 2, &[lock(1, libc::F_RDLCK, 0, 1).as_bytes()]),
            request(RESTORE, 0, &[&[99, 0]]),
            request(op::GETLK, 2, &[lock(2, libc::F_WRLCK, 0, 0).as_bytes()]),
            request(op::SETLKW, 2, &[lock(2, libc::F_WRLCK, 0, 0).as_bytes()]),
            request(op::INTERRUPT, 0, &[&one]),
            request(op::FLUSH, 2, &[&one, &one, &one]),
            request(op::RELEASE, 2, &[&one]),
        ],
        vec![
            request(op::WRITE, EACH_ID_IN_BODY + 2, &[read_write(1).as_bytes(), b"new"]),
            request(op::READ, EACH_ID_IN_BODY + 2, &[read_write(1).as_bytes()]),
            request(op::READDIR, EACH_ID_IN_BODY + 3, &[read_write(2).as_bytes()]),
            request(op::OPEN, EACH_NODE, &[[0, 1].as_bytes()]),
            request(op::SETATTR, EACH_NODE, &[change.as_bytes()]),
            request(op::UNLINK, EACH_NODE, &[b"file\0"]),
        ],
        vec![
            request(op::ENABLE_CACHE, 0, &[&[0]]),
            request(op::MKNOD, 3, &[[0o140_777, 0, 0, 0].as_bytes(), b"socket\0"]),
            request(op::GETATTR, 13, &[&[0; 16]]),
            request(op::MKNOD, 1, &[[0o140_777, 0, 0, 0].as_bytes(), b"socket-13\0"]),
            request(op::TMPFILE, EACH_NODE, &[create.as_bytes(), b"/\0"]),
            request(op::LINK, EACH_NODE, &[14_u64.as_bytes(), b"named\0"]),
            request(RESTORE, 0, &[]),
        ],
        vec![
            request(op::SWITCH, 0, &[]),
            request(op::LOOKUP, EACH_NODE, &[b"server\0"]),
            request(op::SYMLINK, 1, &[b"to\0/outside/server\0"]),
            request(CONNECT, 0, &[]),
            request(op::SWITCH, 0, &[]),
            request(op::READ, 5, &[read_write(4).as_bytes()]),
        ],
        vec![
            request(RESTORE, 0, &[]),
            request(op::ENABLE_CACHE, 0, &[&[1]]),
            request(op::OPENDIR, 3, &[&[0; 8]]),
            request(op::READDIRPLUS, EACH_NODE, &[ReadWriteIn { size: 4096, ..read_write(0) }.as_bytes()]),
            request(op::FSYNCDIR, 3, &[&[0; 16]]),
            request(op::LOOKUP, 3, &[b"host\0"]),
            request(HOST_CHANGE, 0, &[]),
            request(HOST_CHANGE, 1, &[]),
            request(op::LOOKUP, 3, &[b"moved\0"]),
            request(HOST_CHANGE, 2, &[]),
            request(REPLAY, 1, &[]),
            request(op::MKNOD, 3, &[[0o100_644, 0, 0, 0].as_bytes(), b"host\0"]),
            request(op::SETATTR, EACH_NODE, &[change.as_bytes()]),
            request(op::OPEN, EACH_NODE, &[[libc::O_TRUNC | libc::O_RDWR, 0].as_bytes()]),
            request(REPLAY, 4, &[]),
            request(op::LOOKUP, 3, &[b"host\0"]),
            request(op::RENAME, 3, &[&one, b"host\0moved\0"]),
            request(op::UNLINK, EACH_NODE, &[b"file\0"]),
        ],
    ]
    .map(|requests| requests.concat())
    .into()
}
