//! The messages of FUSE protocol 7.33, and their framing on a byte stream.
//!
//! The layouts are those of `<linux/fuse.h>`. Only what the server uses has a name here.

use std::ffi::CStr;
use std::io;

use rustix::io::{Errno, Result};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::error::ProtocolError;

/// The most data in one read or write.
pub const MAX_DATA_BYTES: usize = 256 << 10;
/// The length of the longest message. A buffer of this size takes any request from `/dev/fuse`.
pub const MAX_MESSAGE_BYTES: usize = MAX_DATA_BYTES + 4096;
/// The node ID of the directory that is served.
pub const ROOT: u64 = 1;

/// The opcodes of requests.
#[expect(missing_docs, reason = "each is the `FUSE_` constant of the same name")]
pub mod op {
    pub const LOOKUP: u32 = 1;
    pub const FORGET: u32 = 2;
    pub const GETATTR: u32 = 3;
    pub const SETATTR: u32 = 4;
    pub const READLINK: u32 = 5;
    pub const SYMLINK: u32 = 6;
    pub const MKNOD: u32 = 8;
    pub const MKDIR: u32 = 9;
    pub const UNLINK: u32 = 10;
    pub const RMDIR: u32 = 11;
    pub const RENAME: u32 = 12;
    pub const LINK: u32 = 13;
    pub const OPEN: u32 = 14;
    pub const READ: u32 = 15;
    pub const WRITE: u32 = 16;
    pub const STATFS: u32 = 17;
    pub const RELEASE: u32 = 18;
    pub const FSYNC: u32 = 20;
    pub const SETXATTR: u32 = 21;
    pub const GETXATTR: u32 = 22;
    pub const LISTXATTR: u32 = 23;
    pub const REMOVEXATTR: u32 = 24;
    pub const FLUSH: u32 = 25;
    pub const INIT: u32 = 26;
    pub const OPENDIR: u32 = 27;
    pub const READDIR: u32 = 28;
    pub const RELEASEDIR: u32 = 29;
    pub const FSYNCDIR: u32 = 30;
    pub const GETLK: u32 = 31;
    pub const SETLK: u32 = 32;
    pub const SETLKW: u32 = 33;
    pub const ACCESS: u32 = 34;
    pub const CREATE: u32 = 35;
    pub const INTERRUPT: u32 = 36;
    pub const BATCH_FORGET: u32 = 42;
    pub const FALLOCATE: u32 = 43;
    pub const READDIRPLUS: u32 = 44;
    pub const RENAME2: u32 = 45;
    pub const LSEEK: u32 = 46;
    pub const TMPFILE: u32 = 51;
    /// This is Smolder's own. It says that the client's later requests come on its other stream.
    pub const SWITCH: u32 = 62;
    /// This is Smolder's own, and gets no reply. It says that the client acts on notices from now on. Its body is one
    /// byte, which is 1 if the client has cached what an earlier server told it.
    pub const ENABLE_CACHE: u32 = 63;
}

/// The features that `INIT` negotiates. Each is the `FUSE_` constant of the same name.
pub(crate) mod feature {
    pub const ASYNC_READ: u32 = 1;
    pub const POSIX_LOCKS: u32 = 1 << 1;
    pub const ATOMIC_O_TRUNC: u32 = 1 << 3;
    pub const BIG_WRITES: u32 = 1 << 5;
    pub const DONT_MASK: u32 = 1 << 6;
    pub const FLOCK_LOCKS: u32 = 1 << 10;
    pub const AUTO_INVAL_DATA: u32 = 1 << 12;
    pub const DO_READDIRPLUS: u32 = 1 << 13;
    pub const READDIRPLUS_AUTO: u32 = 1 << 14;
    pub const PARALLEL_DIROPS: u32 = 1 << 18;
    pub const POSIX_ACL: u32 = 1 << 20;
    pub const MAX_PAGES: u32 = 1 << 22;
    pub const CACHE_SYMLINKS: u32 = 1 << 23;
    pub const HANDLE_KILLPRIV_V2: u32 = 1 << 28;
}

/// The bits of [`SetattrIn::valid`]. Each is the `FATTR_` constant of the same name.
pub(crate) mod fattr {
    pub const MODE: u32 = 1;
    pub const UID: u32 = 1 << 1;
    pub const GID: u32 = 1 << 2;
    pub const SIZE: u32 = 1 << 3;
    pub const ATIME: u32 = 1 << 4;
    pub const MTIME: u32 = 1 << 5;
    pub const FH: u32 = 1 << 6;
    pub const ATIME_NOW: u32 = 1 << 7;
    pub const MTIME_NOW: u32 = 1 << 8;
    pub const KILL_SUIDGID: u32 = 1 << 11;
}

/// The flags of single requests. Each is the `FUSE_` constant of the same name.
pub(crate) mod flag {
    pub const GETATTR_FH: u32 = 1;
    pub const OPEN_KILL_SUIDGID: u32 = 1;
    pub const READ_LOCKOWNER: u32 = 1 << 1;
    pub const WRITE_CACHE: u32 = 1;
    pub const WRITE_KILL_SUIDGID: u32 = 1 << 2;
    pub const FSYNC_FDATASYNC: u32 = 1;
    pub const LK_FLOCK: u32 = 1;
}

/// The bit of [`OpenOut::open_flags`] that has the client bypass its page cache, and refuse shared mappings.
pub(crate) const FOPEN_DIRECT_IO: u32 = 1;
/// The bit of [`OpenOut::open_flags`] that has the client keep the pages or the listing that it has cached.
pub(crate) const FOPEN_KEEP_CACHE: u32 = 1 << 1;
/// The bit of [`OpenOut::open_flags`] that lets the client cache a directory's listing.
pub(crate) const FOPEN_CACHE_DIR: u32 = 1 << 3;
/// The handle that stands for no open file. The server opens the node anew for each request that needs to.
pub(crate) const NO_HANDLE: u64 = 0;

/// Gives each struct C's layout, and lets it be read from bytes and written as bytes.
macro_rules! plain_structs {
    ($($item:item)*) => {$(
        #[derive(Clone, Copy, Default, zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable)]
        #[repr(C)]
        $item
    )*};
}
pub(crate) use plain_structs;

plain_structs! {
    /// The header of a request: `fuse_in_header`.
    pub struct Request {
        /// The length of the request, with this header.
        pub length: u32,
        /// One of [`op`].
        pub opcode: u32,
        /// The request's ID, which its reply repeats.
        pub unique: u64,
        /// The ID of the node that the request is about.
        pub node: u64,
        /// The user of the calling process.
        pub uid: u32,
        /// The group of the calling process.
        pub gid: u32,
        /// The calling process.
        pub pid: u32,
        /// The kernel leaves this 0. A client sets it to the number of the event that the request replays.
        pub replayed_event: u32,
    }

    /// The header of a reply: `fuse_out_header`.
    pub struct Reply {
        /// The length of the reply, with this header.
        pub length: u32,
        /// Zero, or a negated errno. A message that answers no request has its kind here, as a positive number.
        pub error: i32,
        /// The ID of the request that is answered.
        pub unique: u64,
    }

    /// The body of `SETATTR`: `fuse_setattr_in`.
    pub struct SetattrIn {
        /// The `FATTR_` bits that say which of the other fields apply.
        pub valid: u32,
        /// Padding.
        pub padding: u32,
        /// The open file through which the change is made, as by `ftruncate`.
        pub handle: u64,
        /// The new length.
        pub size: u64,
        /// The caller's ID as an owner of locks.
        pub lock_owner: u64,
        /// The seconds of the new times of access, modification and change.
        pub seconds: [i64; 3],
        /// The nanoseconds of those three times.
        pub nanos: [u32; 3],
        /// The new mode.
        pub mode: u32,
        /// Padding.
        pub unused4: u32,
        /// The new owner.
        pub uid: u32,
        /// The new group.
        pub gid: u32,
        /// Padding.
        pub unused5: u32,
    }

    /// The start of the body of `CREATE`: `fuse_create_in`. The new file's name follows.
    pub struct CreateIn {
        /// The flags of `open(2)`.
        pub flags: u32,
        /// The mode that the caller asked for.
        pub mode: u32,
        /// The caller's umask.
        pub umask: u32,
        /// The `FUSE_OPEN_` flags.
        pub open_flags: u32,
    }

    /// The body of `READ` and `READDIR`, and the start of the body of `WRITE`: `fuse_read_in` and
    /// `fuse_write_in`, which have one layout.
    pub struct ReadWriteIn {
        /// The open file.
        pub handle: u64,
        /// The position in the file, or the cookie of a directory's entry.
        pub offset: u64,
        /// The number of bytes.
        pub size: u32,
        /// The `FUSE_READ_` or `FUSE_WRITE_` flags.
        pub fuse_flags: u32,
        /// The caller's ID as an owner of locks.
        pub lock_owner: u64,
        /// The flags that the caller's descriptor has, such as `O_APPEND`.
        pub flags: u32,
        /// Padding.
        pub unused: u32,
    }

    /// A lock on a range of bytes: `fuse_file_lock`.
    pub struct FileLock {
        /// The first byte.
        pub start: u64,
        /// The last byte.
        pub end: u64,
        /// `F_RDLCK`, `F_WRLCK` or `F_UNLCK`.
        pub kind: i32,
        /// The process that has the lock. The server neither uses nor reports it.
        pub pid: u32,
    }

    /// The body of `GETLK`, `SETLK` and `SETLKW`: `fuse_lk_in`.
    pub struct LockIn {
        /// The open file.
        pub handle: u64,
        /// The caller's ID as an owner of locks.
        pub owner: u64,
        /// The lock that is wanted.
        pub range: FileLock,
        /// Has `FUSE_LK_FLOCK` for a lock of `flock(2)`, and not for one of `fcntl(2)`.
        pub flags: u32,
        /// Padding.
        pub unused: u32,
    }

    /// The start of `fuse_init_in` and of `fuse_init_out`.
    pub(crate) struct Init {
        pub major: u32,
        pub minor: u32,
        pub max_readahead: u32,
        pub features: u32,
    }

    /// `fuse_init_out`.
    pub(crate) struct InitOut {
        pub init: Init,
        pub max_background: u16,
        pub congestion_threshold: u16,
        pub max_write: u32,
        pub time_granularity: u32,
        /// `max_pages`, with `map_alignment` in its upper half.
        pub max_pages: u32,
        pub unused: [u32; 8],
    }

    /// `fuse_attr`. The three times are those of access, modification and change.
    pub(crate) struct Attr {
        pub inode: u64,
        pub size: u64,
        pub blocks: u64,
        pub seconds: [i64; 3],
        pub nanos: [u32; 3],
        pub mode: u32,
        pub nlink: u32,
        pub uid: u32,
        pub gid: u32,
        pub rdev: u32,
        pub block_size: u32,
        pub unused: u32,
    }

    /// `fuse_attr_out`.
    pub(crate) struct AttrOut {
        /// For how long the client may cache the attributes.
        pub valid_seconds: u64,
        pub unused: u64,
        pub attr: Attr,
    }

    /// `fuse_entry_out`.
    pub(crate) struct EntryOut {
        pub node: u64,
        pub generation: u64,
        /// For how long the client may cache the name, and the attributes.
        pub valid_seconds: [u64; 2],
        pub unused: u64,
        pub attr: Attr,
    }

    /// `fuse_open_in`.
    pub(crate) struct OpenIn {
        pub flags: u32,
        pub open_flags: u32,
    }

    /// `fuse_open_out`.
    pub(crate) struct OpenOut {
        pub handle: u64,
        pub open_flags: u32,
        pub unused: u32,
    }

    /// `fuse_mknod_in`.
    pub(crate) struct MknodIn {
        pub mode: u32,
        pub rdev: u32,
        pub umask: u32,
        pub unused: u32,
    }

    /// `fuse_mkdir_in`.
    pub(crate) struct MkdirIn {
        pub mode: u32,
        pub umask: u32,
    }

    /// `fuse_flush_in`.
    pub(crate) struct FlushIn {
        pub handle: u64,
        pub unused: u64,
        pub lock_owner: u64,
    }

    /// `fuse_dirent`. The name follows, padded to a multiple of eight bytes.
    pub(crate) struct Dirent {
        pub inode: u64,
        /// The cookie with which a listing goes on after this entry.
        pub next_offset: u64,
        pub name_length: u32,
        pub kind: u32,
    }

    /// `fuse_statfs_out`.
    pub(crate) struct StatfsOut {
        pub blocks: u64,
        pub free_blocks: u64,
        pub available_blocks: u64,
        pub inodes: u64,
        pub free_inodes: u64,
        pub block_size: u32,
        pub max_name_length: u32,
        pub fragment_size: u32,
        pub unused: [u32; 7],
    }
}

impl OpenIn {
    /// Returns whether the open is to clear the set-ID bits. A kernel asks for that only when it truncates.
    pub fn clears_setid(self) -> bool {
        self.open_flags & flag::OPEN_KILL_SUIDGID != 0
    }
}

/// Returns whether the body of a reply to a `LOOKUP` describes a symbolic link.
pub fn is_symlink_entry(mut body: Body) -> bool {
    body.take::<EntryOut>()
        .is_ok_and(|entry| rustix::fs::FileType::from_raw_mode(entry.attr.mode).is_symlink())
}

/// The part of a message that has not been read yet. Reading past its end is `EINVAL`, like any other bad
/// argument.
#[derive(Clone, Copy)]
pub struct Body<'a>(pub &'a [u8]);

impl<'a> Body<'a> {
    /// Reads a value of a fixed size.
    pub fn take<T: FromBytes>(&mut self) -> Result<T> {
        let (value, rest) = T::read_from_prefix(self.0).or(Err(Errno::INVAL))?;
        self.0 = rest;
        Ok(value)
    }

    /// Reads a string that ends with a NUL.
    pub(crate) fn string(&mut self) -> Result<&'a CStr> {
        let string = CStr::from_bytes_until_nul(self.0).or(Err(Errno::INVAL))?;
        self.0 = &self.0[string.count_bytes() + 1..];
        Ok(string)
    }

    /// Reads the name of one entry of a directory. A name that could lead anywhere else is refused.
    pub(crate) fn name(&mut self) -> Result<&'a CStr> {
        let name = self.string()?;
        let leads_elsewhere =
            matches!(name.to_bytes(), b"" | b"." | b"..") || name.to_bytes().contains(&b'/');
        if leads_elsewhere { Err(Errno::INVAL) } else { Ok(name) }
    }
}

/// Returns a value as the body of a reply.
pub(crate) fn encode(value: impl IntoBytes + Immutable) -> Vec<u8> {
    value.as_bytes().into()
}

/// Appends to `output` the whole reply to the request `unique`.
pub fn reply(output: &mut Vec<u8>, unique: u64, result: Result<&[u8]>) {
    let error = result.err().map_or(0, |error| -error.raw_os_error());
    append_message(output, unique, error, &[result.unwrap_or_default()]);
}

/// Appends to `output` a message with a [`Reply`] header, whose body is `parts`.
pub(crate) fn append_message(output: &mut Vec<u8>, unique: u64, error: i32, parts: &[&[u8]]) {
    let length = size_of::<Reply>() + parts.iter().map(|part| part.len()).sum::<usize>();
    let length = length.try_into().expect("messages are bounded");
    output.extend_from_slice(Reply { length, error, unique }.as_bytes());
    parts.iter().for_each(|part| output.extend_from_slice(part));
}

/// Returns the body of the reply to `INIT`, which is a kernel's first request. Of the features that the
/// kernel offers, the reply takes the `wanted` ones and those that every server here has.
pub fn negotiate(body: Body, wanted: u32) -> Result<Vec<u8>> {
    negotiate_exactly(body, wanted | feature::ATOMIC_O_TRUNC, 0)
}

/// Does what [`negotiate`] does, without assuming that the server is told of opens. `max_background` limits the requests
/// that no process waits for, and 0 leaves that to the kernel.
pub(crate) fn negotiate_exactly(mut body: Body, wanted: u32, max_background: u16) -> Result<Vec<u8>> {
    const ALWAYS: u32 = feature::ASYNC_READ
        | feature::BIG_WRITES
        | feature::MAX_PAGES
        | feature::AUTO_INVAL_DATA
        | feature::PARALLEL_DIROPS;
    let offer: Init = body.take()?;
    let max_write = u32::try_from(MAX_DATA_BYTES).expect("256 KiB fits in a u32");
    Ok(encode(InitOut {
        init: Init { major: 7, minor: 33, features: offer.features & (wanted | ALWAYS), ..offer },
        max_background,
        max_write,
        time_granularity: 1,
        max_pages: max_write / 4096,
        ..InitOut::default()
    }))
}

/// Splits a byte stream into requests, or into replies. Each of those begins with its length.
#[derive(Default)]
pub struct Messages {
    bytes: Vec<u8>,
    /// The number of bytes at the start of `bytes` that have been taken.
    taken: usize,
}

impl Messages {
    /// Returns the vector to append received bytes to, with spare capacity for them.
    pub fn receive_buffer(&mut self) -> &mut Vec<u8> {
        self.bytes.drain(..std::mem::take(&mut self.taken));
        self.bytes.reserve(64 << 10);
        &mut self.bytes
    }

    /// Returns how many received bytes have not been taken yet.
    pub(crate) fn buffered_bytes(&self) -> usize {
        self.bytes.len() - self.taken
    }

    /// Takes the next message, if all of it has been received. An error ends the stream, because no later
    /// message can be found after an impossible length.
    pub fn take(&mut self) -> io::Result<Option<&[u8]>> {
        let rest = &self.bytes[self.taken..];
        let Some(&length) = rest.first_chunk() else { return Ok(None) };
        let length = u32::from_ne_bytes(length) as usize;
        if !(size_of::<Reply>()..=MAX_MESSAGE_BYTES).contains(&length) {
            return Err(ProtocolError::Length(length).into());
        }
        let message = rest.get(..length);
        if message.is_some() {
            self.taken += length;
        }
        Ok(message)
    }
}
