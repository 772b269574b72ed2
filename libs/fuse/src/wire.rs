//! FUSE's messages, as of protocol 7.33. Only what the server uses is named.

use rustix::io::{Errno, Result};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The most data in one read or write.
pub const MAX_DATA_BYTES: usize = 256 << 10;
/// A buffer of this size takes any request from `/dev/fuse`, and no longer message is accepted.
pub const MAX_MESSAGE_BYTES: usize = MAX_DATA_BYTES + 4096;
pub const ROOT: u64 = 1;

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
    pub const RENAME2: u32 = 45;
    pub const LSEEK: u32 = 46;
}

pub mod feature {
    pub const ASYNC_READ: u32 = 1;
    pub const POSIX_LOCKS: u32 = 1 << 1;
    pub const ATOMIC_TRUNCATE: u32 = 1 << 3;
    pub const BIG_WRITES: u32 = 1 << 5;
    pub const DONT_MASK: u32 = 1 << 6;
    pub const FLOCK_LOCKS: u32 = 1 << 10;
    pub const AUTO_INVALIDATE: u32 = 1 << 12;
    pub const PARALLEL_DIRECTORIES: u32 = 1 << 18;
    pub const POSIX_ACL: u32 = 1 << 20;
    pub const MAX_PAGES: u32 = 1 << 22;
    pub const SERVER_CLEARS_SETID: u32 = 1 << 28;
}

macro_rules! messages {
    ($($name:ident { $($field:ident: $type:ty),* })*) => {$(
        #[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
        #[repr(C)]
        pub struct $name { $(pub $field: $type),* }
    )*};
}
pub(crate) use messages;

messages! {
    Request { length: u32, opcode: u32, unique: u64, node: u64, uid: u32, gid: u32, pid: u32, unused: u32 }
    Reply { length: u32, error: i32, unique: u64 }
    Init { major: u32, minor: u32, read_ahead: u32, features: u32 }
    InitOut { init: Init, background: u16, congestion: u16, write: u32, tick: u32, pages: u32, unused: [u32; 8] }
    Attributes {
        inode: u64, size: u64, blocks: u64, seconds: [i64; 3], nanos: [u32; 3], mode: u32, links: u32,
        uid: u32, gid: u32, device: u32, block_size: u32, unused: u32
    }
    AttributesOut { valid: u64, unused: u64, attributes: Attributes }
    EntryOut { node: u64, generation: u64, valid: [u64; 2], unused: u64, attributes: Attributes }
    Change {
        valid: u32, padding: u32, handle: u64, size: u64, owner: u64, seconds: [i64; 3], nanos: [u32; 3],
        mode: u32, unused: u32, uid: u32, gid: u32, unused_too: u32
    }
    Open { flags: u32, open_flags: u32 }
    OpenOut { handle: u64, unused: u64 }
    Create { flags: u32, mode: u32, umask: u32, open_flags: u32 }
    MakeNode { mode: u32, device: u32, umask: u32, unused: u32 }
    Transfer { handle: u64, offset: u64, size: u32, own_flags: u32, owner: u64, flags: u32, unused: u32 }
    Release { handle: u64, unused: u64, owner: u64 }
    Range { start: u64, end: u64, kind: i32, pid: u32 }
    Lock { handle: u64, owner: u64, range: Range, is_flock: u32, unused: u32 }
    DirectoryEntry { inode: u64, next: u64, length: u32, kind: u32 }
    Usage { counts: [u64; 5], block_size: u32, longest_name: u32, fragment_size: u32, unused: [u32; 7] }
}

impl Open {
    /// A kernel asks for that only when it truncates.
    pub(crate) fn clears_setid(&self) -> bool {
        self.open_flags & 1 != 0
    }
}

/// What is left of a request. One that is too short is an error, like any other bad argument.
pub struct Body<'a>(pub &'a [u8]);

impl<'a> Body<'a> {
    pub fn take<T: FromBytes>(&mut self) -> Result<T> {
        let (value, rest) = T::read_from_prefix(self.0).or(Err(Errno::INVAL))?;
        self.0 = rest;
        Ok(value)
    }

    pub fn text(&mut self) -> Result<&'a std::ffi::CStr> {
        let text = std::ffi::CStr::from_bytes_until_nul(self.0).or(Err(Errno::INVAL))?;
        self.0 = &self.0[text.count_bytes() + 1..];
        Ok(text)
    }

    /// The name of one entry of a directory, which can lead nowhere else.
    pub fn name(&mut self) -> Result<&'a std::ffi::CStr> {
        let name = self.text()?;
        let leaves = matches!(name.to_bytes(), b"" | b"." | b"..") || name.to_bytes().contains(&b'/');
        if leaves { Err(Errno::INVAL) } else { Ok(name) }
    }
}

/// Appends a whole reply to `output`.
pub fn reply(output: &mut Vec<u8>, unique: u64, result: Result<&[u8]>) {
    let body = result.unwrap_or_default();
    let length = u32::try_from(size_of::<Reply>() + body.len()).expect("replies are bounded");
    let error = result.err().map_or(0, |error| -error.raw_os_error());
    output.extend_from_slice(Reply { length, error, unique }.as_bytes());
    output.extend_from_slice(body);
}

/// The answer to a kernel's first request: those of the `wanted` features that it offers.
pub fn negotiate(mut body: Body, wanted: u32) -> Result<Vec<u8>> {
    let offer: Init = body.take()?;
    let always = feature::ASYNC_READ | feature::ATOMIC_TRUNCATE | feature::BIG_WRITES | feature::MAX_PAGES;
    let features =
        offer.features & (wanted | always | feature::AUTO_INVALIDATE | feature::PARALLEL_DIRECTORIES);
    let write = u32::try_from(MAX_DATA_BYTES).expect("it is small");
    let init = Init { major: 7, minor: 33, features, ..offer };
    Ok(InitOut { init, write, tick: 1, pages: write / 4096, ..InitOut::default() }.as_bytes().into())
}

/// Requests or replies on a byte stream. Each begins with its length.
#[derive(Default)]
pub struct Messages {
    bytes: Vec<u8>,
    taken: usize,
}

impl Messages {
    /// A vector to append received bytes to, with spare capacity for them.
    pub fn space(&mut self) -> &mut Vec<u8> {
        self.bytes.drain(..std::mem::take(&mut self.taken));
        self.bytes.reserve(64 << 10);
        &mut self.bytes
    }

    /// How many bytes are yet to be taken.
    pub(crate) fn waiting(&self) -> usize {
        self.bytes.len() - self.taken
    }

    /// After an impossible length, no later message can be found.
    pub fn take(&mut self) -> std::io::Result<Option<&[u8]>> {
        let rest = &self.bytes[self.taken..];
        let Some(length) = rest.first_chunk().map(|length| u32::from_ne_bytes(*length) as usize) else {
            return Ok(None);
        };
        if !(size_of::<Reply>()..=MAX_MESSAGE_BYTES).contains(&length) {
            return Err(std::io::Error::other(format!("a FUSE message cannot have {length} bytes")));
        }
        Ok(rest.get(..length).inspect(|_| self.taken += length))
    }
}
