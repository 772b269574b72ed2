//! The part of the EROFS on-disk format that Smolder writes: 4 KiB blocks, extended inodes, inline extended
//! attributes, chunks for sparse files, and optionally LZ4.
//!
//! Linux defines the format in `fs/erofs/erofs_fs.h`.

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub const BLOCK_BITS: u8 = 12;
/// The size of a block, for indexing memory.
pub const BLOCK: usize = 1 << BLOCK_BITS;
/// The size of a block, for offsets in a file.
pub const BLOCK_BYTES: u64 = BLOCK as u64;
/// The most blocks in a disk. They make 1 TiB, which is the size of the placeholder disk in a template.
pub const MAX_BLOCKS: u32 = 1 << 28;
/// The largest size that Linux allows a file.
pub const MAX_FILE_BYTES: u64 = i64::MAX as u64;
pub const SUPERBLOCK_OFFSET: u64 = 1024;
pub const MAGIC: u32 = 0xE0F5_E1E2;
/// An inode's number (its NID) is its offset in the metadata area, in units of this many bytes.
pub const SLOT: usize = 32;

/// The [`Inode::format`] of an extended inode whose data is in whole blocks.
pub const FLAT_PLAIN: u16 = 1;
/// The [`Inode::format`] of an extended inode whose data directly follows its extended attributes.
pub const FLAT_INLINE: u16 = 1 | 2 << 1;
/// The [`Inode::format`] of an extended inode whose table of chunks directly follows its extended attributes.
///
/// The superblock has a flag for such inodes, which Smolder leaves unset. Linux 5.15 and later read the inodes
/// without it, and Linux 5.14 would refuse the whole filesystem instead of only these files.
pub const CHUNK_BASED: u16 = 1 | 4 << 1;
/// The [`Inode::format`] of a compressed file or a fragment, whose index or header follows its extended attributes at the next multiple of 8 bytes.
pub const COMPRESSED_FULL: u16 = 1 | 1 << 1;
/// The [`Inode::format`] of a file that EROFS cannot express. Its highest bit is one that EROFS does not
/// define, so the kernel answers a lookup of the file with `EOPNOTSUPP`, and never shows wrong contents.
pub const UNREADABLE: u16 = FLAT_PLAIN | 1 << 15;

/// The logarithm of the most blocks in a chunk.
pub const MAX_CHUNK_BITS: u8 = 31;
/// The size of an entry in a table of chunks.
pub const CHUNK_ADDRESS_BYTES: u64 = 4;
/// The entry for a chunk that is a hole.
pub const NULL_ADDRESS: u32 = u32::MAX;

// A volume name gives the version of Smolder's conventions on top of EROFS. Version 2 adds sparse files, any
// depth of directories, and saved uppers of more than `MAX_BLOCKS`. Version 3 adds compressed files and fragments. A filesystem is
// written in the lowest version that has all it needs.

/// The volume names of a blob, in versions 1 to 3.
pub const BLOB_NAMES: [[u8; 16]; 3] = [*b"smolder-layer-1\0", *b"smolder-layer-2\0", *b"smolder-layer-3\0"];
/// The volume names of a disk, in versions 1 to 3.
pub const DISK_NAMES: [[u8; 16]; 3] = [*b"smolder-image-1\0", *b"smolder-image-2\0", *b"smolder-image-3\0"];

/// What a filesystem is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Volume {
    /// A blob that is a layer of images.
    Layer,
    /// A blob that holds a guest's upper. No guest is given it as a disk, so it may exceed [`MAX_BLOCKS`].
    SavedUpper,
    Disk,
}

// The next three extended attributes are markers in a blob. A tar stream cannot forge them, since its
// `trusted.` attributes are dropped.

/// Marks a directory that hides the directories at its path in lower layers, as in overlayfs.
pub const OPAQUE_XATTR: &[u8] = b"trusted.overlay.opaque";
/// Marks a directory that inherits attributes from lower layers. The value is `xattrs`, `all` or
/// `all-or-group`.
pub const INHERIT_XATTR: &[u8] = b"trusted.smolder.inherit";
/// Marks an empty file that stands for a hard link into the lower layers. The value is the target's path.
pub const LINK_XATTR: &[u8] = b"trusted.smolder.link";
/// The namespace of Smolder's own markers.
pub const MARKER_XATTR_PREFIX: &[u8] = b"trusted.smolder.";

pub const ACCESS_ACL: &[u8] = b"system.posix_acl_access";
pub const DEFAULT_ACL: &[u8] = b"system.posix_acl_default";

/// The namespaces of extended attributes that EROFS can store, each with its [`XattrEntry::prefix_index`].
pub const XATTR_PREFIXES: [(u8, &[u8]); 5] =
    [(1, b"user."), (2, ACCESS_ACL), (3, DEFAULT_ACL), (4, b"trusted."), (6, b"security.")];
/// The size of the header that precedes an inode's extended attributes.
pub const XATTR_HEADER: usize = 12;

/// Splits the name of an extended attribute into the index of its prefix and the rest. Returns `None` if
/// EROFS cannot store the name.
pub fn split_xattr_name(name: &[u8]) -> Option<(u8, &[u8])> {
    XATTR_PREFIXES.iter().find_map(|&(index, prefix)| {
        let rest = name.strip_prefix(prefix)?;
        // A namespace such as `user.` needs a name after it, and the name of an ACL must match in full.
        let needs_suffix = prefix.ends_with(b".");
        (rest.is_empty() != needs_suffix).then_some((index, rest))
    })
}

/// Returns the kernel's 32-bit encoding of a device number, or `None` if the number does not fit.
pub fn encode_device(major: u64, minor: u64) -> Option<u32> {
    if major >= 1 << 12 || minor >= 1 << 20 {
        return None;
    }
    u32::try_from((minor & 0xff) | major << 8 | (minor & !0xff) << 12).ok()
}

/// Converts the kernel's 32-bit encoding of a device number to a `dev_t`.
pub fn decode_device(encoded: u32) -> u64 {
    let major = encoded >> 8 & 0xfff;
    let minor = encoded & 0xff | encoded >> 12 & !0xff;
    rustix::fs::makedev(major, minor)
}

/// The beginning of `struct erofs_super_block`. The fields that follow are zero, unless there are
/// [`Lz4Settings`] or further devices.
#[derive(Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Superblock {
    pub magic: U32,
    pub checksum: U32,
    pub compatible_features: U32,
    pub block_bits: u8,
    pub extra_slots: u8,
    pub root_nid: U16,
    pub inodes: U64,
    pub build_time: [u8; 12],
    pub blocks: U32,
    pub metadata_block: U32,
    pub shared_xattr_block: U32,
    pub uuid: [u8; 16],
    pub volume_name: [u8; 16],
}

/// What follows [`Superblock`] in a filesystem with compressed files: the rest of `struct erofs_super_block`, and then
/// `struct z_erofs_lz4_cfgs` after its length.
#[derive(IntoBytes, Immutable)]
#[repr(C)]
pub struct Lz4Settings {
    incompatible_features: U32,
    /// A bit for each algorithm that is used.
    algorithms: U16,
    unused: [u8; 10],
    packed_nid: U64,
    rest_of_superblock: [u8; 24],
    length: U16,
    max_distance: U16,
    max_stored_blocks: U16,
    reserved: [u8; 10],
}

impl Lz4Settings {
    /// `max_stored_blocks` is the most blocks that a compressed extent takes. `packed_nid` is the packed inode, if there is one.
    pub fn new(max_stored_blocks: u8, packed_nid: Option<u64>) -> Self {
        const ZERO_PADDING: u32 = 1;
        const BIG_PHYSICAL_CLUSTERS: u32 = 2;
        const FRAGMENTS: u32 = 0x20;
        Self {
            incompatible_features: (ZERO_PADDING
                | BIG_PHYSICAL_CLUSTERS
                | packed_nid.map_or(0, |_| FRAGMENTS))
            .into(),
            algorithms: 1.into(),
            unused: [0; 10],
            packed_nid: packed_nid.unwrap_or(0).into(),
            rest_of_superblock: [0; 24],
            length: 14.into(),
            max_distance: u16::MAX.into(),
            max_stored_blocks: u16::from(max_stored_blocks).into(),
            reserved: [0; 10],
        }
    }
}

/// An inode, as `struct erofs_inode_extended`.
#[derive(Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Inode {
    pub format: U16,
    /// Zero if the inode has no extended attributes. Otherwise one more than the number of 4-byte words that
    /// follow the attributes' header.
    pub xattr_count: U16,
    pub mode: U16,
    pub reserved: U16,
    pub size: U64,
    /// The first block of the data, the logarithm of the blocks in a chunk, the blocks of a compressed file, or the encoded number of a device.
    pub block_or_device: U32,
    /// A number that is unique among the filesystem's inodes, for 32-bit `stat`.
    pub serial: U32,
    pub uid: U32,
    pub gid: U32,
    pub mtime: U64,
    pub mtime_nanos: U32,
    pub link_count: U32,
    pub padding: [u8; 16],
}

/// The header of one extended attribute, as `struct erofs_xattr_entry`. The name without its prefix follows,
/// and then the value.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct XattrEntry {
    pub name_length: u8,
    pub prefix_index: u8,
    pub value_length: U16,
}

/// A directory entry, as `struct erofs_dirent`. A directory block holds a run of these, sorted by name, and
/// then their names.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Dirent {
    pub nid: U64,
    pub name_offset: U16,
    pub file_type: u8,
    pub reserved: u8,
}

/// The bits of [`Inode::mode`].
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
