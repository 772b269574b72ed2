//! The format `smolder-shares-2`.
//!
//! A file is the line `smolder-shares-2`, a [`Header`], records that each follow a [`tag`], and a checksum of
//! all that. A node comes before its handles, and those come before its locks. A list is its length and then its items.
//! Numbers are in the host's byte order, as the guest's memory is.
//!
//! `smolder-shares-1` is read too. It has no [`SavedDatabase`] and no deleted nodes, and [`SavedHandle::is_unmappable`] is always 0.

use std::io::{self, BufWriter, Write};

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::deleted::DeletedFile;
use crate::error::StateError;
use crate::wire::plain_structs;

/// The first line is these two together.
const MAGIC: &str = "smolder-shares-";
const VERSION: &str = "2\n";
const READABLE_VERSIONS: [&str; 2] = ["1\n", VERSION];

const FNV_OFFSET_BASIS: u64 = 0xcbf2_9ce4_8422_2325;
const FNV_PRIME: u64 = 0x100_0000_01b3;

/// The byte that says what kind of record follows.
pub mod tag {
    pub const NODE: u8 = 1;
    pub const HANDLE: u8 = 2;
    pub const OWNER: u8 = 3;
    pub const DATABASE: u8 = 4;
    /// A node whose file has no name. The path that it last had is followed by its attributes and its contents.
    pub const DELETED_NODE: u8 = 5;
}

plain_structs! {
    /// The highest IDs that have been given out. The label follows, as a list of bytes.
    pub struct Header {
        pub last_node: u64,
        pub last_handle: u64,
    }

    /// A node. Its path from the root follows, as a list of bytes.
    pub struct SavedNode {
        pub id: u64,
        pub lookups: u64,
        /// The inode number that the client sees.
        pub client_number: u64,
        /// The index of the inode's device, which is part of that number.
        pub device_index: u32,
        /// The bits of the inode's mode that give its type.
        pub kind: u32,
    }

    /// A handle.
    pub struct SavedHandle {
        pub id: u64,
        pub node: u64,
        pub flags: u32,
        pub flock: i32,
        /// The errno with which every use of the handle fails, or 0.
        pub error: i32,
        /// 1 if the handle is open for reading and writing but the client may not map it, and otherwise 0.
        pub is_unmappable: u32,
    }

    /// An owner of record locks on a node. The list of its handles follows, and then that of its ranges.
    pub struct SavedOwner {
        pub node: u64,
        pub owner: u64,
    }

    /// An SQLite database that the client has open in WAL mode.
    pub struct SavedDatabase {
        /// The node of the file `NAME-shm`.
        pub wal_index: u64,
        pub main: FileVersion,
        pub wal: FileVersion,
    }

    /// A file's size and its time of modification. All are 0 for a file that does not exist.
    #[derive(PartialEq)]
    pub struct FileVersion {
        pub size: u64,
        pub seconds: i64,
        pub nanos: u64,
    }
}

/// A node with all that follows it in a state.
pub struct NodeRecord {
    pub node: SavedNode,
    pub path: Vec<u8>,
    /// This is set if the node's file has no name.
    pub deleted: Option<DeletedFile>,
}

impl NodeRecord {
    pub fn write(&self, writer: &mut Writer<impl Write>) -> io::Result<()> {
        writer
            .write_record(if self.deleted.is_some() { tag::DELETED_NODE } else { tag::NODE }, &self.node)?;
        writer.write_list(&self.path)?;
        self.deleted.iter().try_for_each(|file| file.write(writer))
    }

    /// Reads the record that follows `tag`.
    pub fn read(tag: u8, reader: &mut Reader) -> Result<Self, StateError> {
        let node = reader.read()?;
        let path = reader.read_list()?;
        let deleted = (tag == tag::DELETED_NODE).then(|| DeletedFile::read(reader)).transpose()?;
        Ok(Self { node, path, deleted })
    }
}

/// Adds `bytes` to an FNV-1a checksum.
fn update_checksum(checksum: u64, bytes: &[u8]) -> u64 {
    bytes.iter().fold(checksum, |checksum, &byte| (checksum ^ u64::from(byte)).wrapping_mul(FNV_PRIME))
}

/// Writes a state, and keeps its checksum.
pub struct Writer<W: Write> {
    output: BufWriter<W>,
    checksum: u64,
}

impl<W: Write> Writer<W> {
    /// Writes the first line.
    pub fn new(output: W) -> io::Result<Self> {
        let mut writer =
            Self { output: BufWriter::with_capacity(64 << 10, output), checksum: FNV_OFFSET_BASIS };
        writer.write(MAGIC)?;
        writer.write(VERSION)?;
        Ok(writer)
    }

    pub fn write(&mut self, value: &(impl IntoBytes + Immutable + ?Sized)) -> io::Result<()> {
        self.checksum = update_checksum(self.checksum, value.as_bytes());
        self.output.write_all(value.as_bytes())
    }

    pub fn write_record(&mut self, tag: u8, record: &(impl IntoBytes + Immutable)) -> io::Result<()> {
        self.write(&tag)?;
        self.write(record)
    }

    pub fn write_list(&mut self, items: &[impl IntoBytes + Immutable]) -> io::Result<()> {
        self.write(&(items.len() as u64))?;
        self.write(items)
    }

    /// Writes the checksum, and flushes the output.
    pub fn finish(mut self) -> io::Result<()> {
        self.output.write_all(self.checksum.as_bytes())?;
        self.output.flush()
    }
}

/// Reads a state. It holds the bytes that have not been read yet.
pub struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    /// Checks the first line and the checksum of a whole file.
    pub fn new(file: &'a [u8]) -> Result<Self, StateError> {
        let (contents, checksum) = file.split_last_chunk().ok_or(StateError::Damaged("it is cut short"))?;
        let after_magic =
            contents.strip_prefix(MAGIC.as_bytes()).ok_or(StateError::Damaged("it has no header"))?;
        let records = READABLE_VERSIONS
            .iter()
            .find_map(|version| after_magic.strip_prefix(version.as_bytes()))
            .ok_or(StateError::UnknownVersion)?;
        if update_checksum(FNV_OFFSET_BASIS, contents) != u64::from_ne_bytes(*checksum) {
            return Err(StateError::Damaged("its checksum is wrong"));
        }
        Ok(Self(records))
    }

    /// Reads records that an earlier reader has checked.
    pub fn of_records(records: &'a [u8]) -> Self {
        Self(records)
    }

    pub fn unread(&self) -> &'a [u8] {
        self.0
    }

    /// Reads the tag of the next record. Returns `None` after the last record.
    pub fn read_tag(&mut self) -> Option<u8> {
        self.0.split_off_first().copied()
    }

    pub fn read<T: FromBytes>(&mut self) -> Result<T, StateError> {
        let (value, rest) =
            T::read_from_prefix(self.0).or(Err(StateError::Damaged("a record is cut short")))?;
        self.0 = rest;
        Ok(value)
    }

    pub fn read_list<T: FromBytes>(&mut self) -> Result<Vec<T>, StateError> {
        (0..self.read::<u64>()?).map(|_| self.read()).collect()
    }
}
