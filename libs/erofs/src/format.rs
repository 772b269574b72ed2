//! The part of the on-disk format (Linux, `fs/erofs/erofs_fs.h`) that Smolder writes:
//! uncompressed, 4 KiB blocks, extended inodes, inline extended attributes.

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub const BLOCK_BITS: u8 = 12;
pub const BLOCK: usize = 1 << BLOCK_BITS;
pub const BLOCK_BYTES: u64 = BLOCK as u64;
/// 1 TiB, the size of the placeholder drive in a guest's template.
pub const MAX_BLOCKS: u32 = 1 << 28;
pub const SUPERBLOCK_OFFSET: u64 = 1024;
pub const MAGIC: u32 = 0xE0F5_E1E2;
/// An inode's number is its offset in the metadata area, in these units.
pub const SLOT: usize = 32;

/// `Inode::format`: an extended inode whose data is in whole blocks, or right behind it.
pub const PLAIN: u16 = 1;
pub const INLINE: u16 = 1 | 2 << 1;

/// Volume names. They give the version of Smolder's conventions on top of EROFS.
pub const BLOB_V1: [u8; 16] = *b"smolder-layer-1\0";
pub const DISK_V1: [u8; 16] = *b"smolder-image-1\0";

/// Marks in a blob. A tar stream cannot forge them, as its `trusted.` attributes are dropped.
pub const OPAQUE: &[u8] = b"trusted.overlay.opaque";
/// On a directory that inherits from lower layers: `xattrs`, `all` or `all-or-group`.
pub const INHERIT: &[u8] = b"trusted.smolder.inherit";
/// On an empty file that stands for a hard link to this path in the lower layers.
pub const LINK: &[u8] = b"trusted.smolder.link";

pub const ACCESS_ACL: &[u8] = b"system.posix_acl_access";
pub const DEFAULT_ACL: &[u8] = b"system.posix_acl_default";

/// The namespaces that EROFS can store, by `XattrEntry::prefix`.
pub const XATTR_PREFIXES: [(u8, &[u8]); 5] =
    [(1, b"user."), (2, ACCESS_ACL), (3, DEFAULT_ACL), (4, b"trusted."), (6, b"security.")];
pub const XATTR_HEADER: usize = 12;

pub fn split_xattr_name(name: &[u8]) -> Option<(u8, &[u8])> {
    XATTR_PREFIXES.iter().find_map(|&(index, prefix)| {
        let rest = name.strip_prefix(prefix)?;
        (rest.is_empty() != prefix.ends_with(b".")).then_some((index, rest))
    })
}

/// The kernel's 32-bit encoding of a device number.
pub fn encode_device(major: u64, minor: u64) -> Option<u32> {
    let fits = major < 1 << 12 && minor < 1 << 20;
    fits.then_some((minor & 0xff) | major << 8 | (minor & !0xff) << 12)?.try_into().ok()
}

#[derive(Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Superblock {
    pub magic: U32,
    pub checksum: U32,
    pub compatible_features: U32,
    pub block_bits: u8,
    pub extra_slots: u8,
    pub root: U16,
    pub inodes: U64,
    pub build_time: [u8; 12],
    pub blocks: U32,
    pub metadata_block: U32,
    pub shared_xattr_block: U32,
    pub uuid: [u8; 16],
    pub volume_name: [u8; 16],
}

#[derive(Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Inode {
    pub format: U16,
    /// Zero, or one more than the number of 4-byte words that follow the attributes' header.
    pub xattr_count: U16,
    pub mode: U16,
    pub reserved: U16,
    pub size: U64,
    pub block_or_device: U32,
    pub serial: U32,
    pub uid: U32,
    pub gid: U32,
    pub mtime: U64,
    pub mtime_nanos: U32,
    pub links: U32,
    pub padding: [u8; 16],
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct XattrEntry {
    pub name_length: u8,
    pub prefix: u8,
    pub value_length: U16,
}

/// A directory block is a run of these, sorted by name, and then the names.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Dirent {
    pub inode: U64,
    pub name_offset: U16,
    pub file_type: u8,
    pub reserved: u8,
}

pub mod mode {
    pub const TYPE: u16 = 0o170_000;
    pub const FIFO: u16 = 0o010_000;
    pub const CHAR: u16 = 0o020_000;
    pub const DIRECTORY: u16 = 0o040_000;
    pub const BLOCK: u16 = 0o060_000;
    pub const FILE: u16 = 0o100_000;
    pub const SYMLINK: u16 = 0o120_000;
    pub const SOCKET: u16 = 0o140_000;
    pub const SETGID: u16 = 0o2000;
}
