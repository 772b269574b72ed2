//! The format `smolder-shares-2`.
//!
//! A file has the line `smolder-shares-2`, a [`Layout`], the data of the deleted files, and the records. The records are a [`Header`],
//! items that each follow a [`tag`], and a checksum of all that. A node comes before its handles, and those come before its locks. A
//! list is its length and then its items. Numbers are in the host's byte order, as the guest's memory is. A file that has data is
//! padded to whole pages, so that an export can carry it as it does a disk.
//!
//! `smolder-shares-1` is read too. Its records follow its first line, which the checksum covers. It has no [`SavedDatabase`] and no
//! deleted nodes, and [`SavedHandle::is_unmappable`] is always 0.

use std::fs::File;
use std::io::{self, Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::deleted::DeletedFile;
use crate::error::StateError;
use crate::wire::plain_structs;

const MAGIC: &[u8] = b"smolder-shares-";
const FIRST_LINE: &[u8] = b"smolder-shares-2\n";
const FIRST_LINE_OF_VERSION_1: &[u8] = b"smolder-shares-1\n";
const DATA_OFFSET: u64 = (FIRST_LINE.len() + size_of::<Layout>()) as u64;
const PAGE_BYTES: u64 = 4096;
const CUT_SHORT: StateError = StateError::Damaged("it is cut short");

const FNV_OFFSET_BASIS: u64 = 0xcbf2_9ce4_8422_2325;
const FNV_PRIME: u64 = 0x100_0000_01b3;

/// The byte that says what kind of record follows.
pub mod tag {
    pub const NODE: u8 = 1;
    pub const HANDLE: u8 = 2;
    pub const OWNER: u8 = 3;
    pub const DATABASE: u8 = 4;
    /// A node whose file has no name. The path that it last had is followed by its attributes and its [`SavedContents`](super::SavedContents).
    pub const DELETED_NODE: u8 = 5;
}

plain_structs! {
    /// Where the file has its records.
    pub struct Layout {
        pub records_offset: u64,
        pub records_bytes: u64,
    }

    /// The size of a deleted file, and the XXH64 checksum of its data. The list of its extents follows.
    pub struct SavedContents {
        pub size: u64,
        pub checksum: u64,
    }

    /// A part of a deleted file that is not a hole.
    pub struct Extent {
        /// The part's offset in the deleted file.
        pub offset: u64,
        pub bytes: u64,
        /// The part's offset in the file that holds the data now.
        pub position: u64,
    }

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
    pub fn write(&self, writer: &mut Writer) -> io::Result<()> {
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

/// Writes a state. The data goes to the file at once, and the records wait in memory until the end.
pub struct Writer {
    file: File,
    data_end: u64,
    spare_data_bytes: u64,
    records: Vec<u8>,
}

impl Writer {
    /// Takes an empty file.
    pub fn new(mut file: File, max_data_bytes: u64) -> io::Result<Self> {
        Ok(Self {
            data_end: file.seek(SeekFrom::Start(DATA_OFFSET))?,
            spare_data_bytes: max_data_bytes,
            file,
            records: Vec::new(),
        })
    }

    /// Announces `bytes` of data, and returns the offset at which [`Self::write_data`] will write them. Fails if they are too many.
    pub fn begin_data(&mut self, bytes: u64) -> io::Result<u64> {
        self.spare_data_bytes = self.spare_data_bytes.checked_sub(bytes).ok_or(rustix::io::Errno::NOSPC)?;
        Ok(self.data_end)
    }

    pub fn write_data(&mut self, data: &[u8]) -> io::Result<()> {
        self.data_end += data.len() as u64;
        self.file.write_all(data)
    }

    pub fn write(&mut self, value: &(impl IntoBytes + Immutable + ?Sized)) -> io::Result<()> {
        self.records.write_all(value.as_bytes())
    }

    pub fn write_record(&mut self, tag: u8, record: &(impl IntoBytes + Immutable)) -> io::Result<()> {
        self.write(&tag)?;
        self.write(record)
    }

    pub fn write_list(&mut self, items: &[impl IntoBytes + Immutable]) -> io::Result<()> {
        self.write(&(items.len() as u64))?;
        self.write(items)
    }

    /// Writes the records, and then the start of the file.
    pub fn finish(mut self) -> io::Result<()> {
        self.write(&update_checksum(FNV_OFFSET_BASIS, &self.records))?;
        let layout = Layout { records_offset: self.data_end, records_bytes: self.records.len() as u64 };
        self.file.write_all(&self.records)?;
        if self.data_end > DATA_OFFSET {
            self.file.set_len((layout.records_offset + layout.records_bytes).next_multiple_of(PAGE_BYTES))?;
        }
        self.file.rewind()?;
        self.file.write_all(&[FIRST_LINE, layout.as_bytes()].concat())
    }
}

/// A state whose records have been read and checked.
pub struct SavedState {
    records: Vec<u8>,
    /// The file stays open only if it has data, because the restore may need every descriptor that the process can have.
    data_file: Option<Arc<File>>,
    data_bytes: u64,
}

impl SavedState {
    pub fn read(file: File) -> io::Result<Self> {
        let length = file.metadata()?.len();
        let read = |offset: u64, bytes: u64| -> io::Result<Vec<u8>> {
            let fits = offset.checked_add(bytes).is_some_and(|end| end <= length);
            let mut buffer = vec![0; usize::try_from(bytes).ok().filter(|_| fits).ok_or(CUT_SHORT)?];
            file.read_exact_at(&mut buffer, offset).map(|()| buffer)
        };
        let start = read(0, DATA_OFFSET)?;
        let (first_line, layout) = start.split_at(FIRST_LINE.len());
        let (layout, checksum) = match first_line {
            FIRST_LINE => (Layout::read_from_bytes(layout).or(Err(CUT_SHORT))?, FNV_OFFSET_BASIS),
            FIRST_LINE_OF_VERSION_1 => {
                let records_offset = first_line.len() as u64;
                let layout = Layout { records_offset, records_bytes: length - records_offset };
                (layout, update_checksum(FNV_OFFSET_BASIS, first_line))
            }
            line if line.starts_with(MAGIC) => return Err(StateError::UnknownVersion.into()),
            _ => return Err(StateError::Damaged("it has no header").into()),
        };

        let mut records = read(layout.records_offset, layout.records_bytes)?;
        let (checked, stored_checksum) = records.split_last_chunk().ok_or(CUT_SHORT)?;
        if update_checksum(checksum, checked) != u64::from_ne_bytes(*stored_checksum) {
            return Err(StateError::Damaged("its checksum is wrong").into());
        }
        records.truncate(checked.len());
        let data_bytes = layout.records_offset.saturating_sub(DATA_OFFSET);
        Ok(Self { records, data_file: (data_bytes > 0).then(|| file.into()), data_bytes })
    }

    pub fn reader(&self) -> Reader<'_> {
        Reader { unread: &self.records, data_file: self.data_file.clone(), spare_data_bytes: self.data_bytes }
    }
}

/// Reads the records of a state.
pub struct Reader<'a> {
    unread: &'a [u8],
    data_file: Option<Arc<File>>,
    spare_data_bytes: u64,
}

impl<'a> Reader<'a> {
    /// Reads records that an earlier reader has checked, and among which there is no node.
    pub fn of_records(records: &'a [u8]) -> Self {
        Self { unread: records, data_file: None, spare_data_bytes: 0 }
    }

    /// Counts `bytes` of data for one deleted file, and returns the state's file if that has data. The count keeps a small forged state from
    /// filling a disk with copies of the same data.
    pub fn take_data(&mut self, bytes: u64) -> Result<Option<Arc<File>>, StateError> {
        self.spare_data_bytes = self.spare_data_bytes.checked_sub(bytes).ok_or(CUT_SHORT)?;
        Ok(self.data_file.clone())
    }

    pub fn unread(&self) -> &'a [u8] {
        self.unread
    }

    /// Reads the tag of the next record. Returns `None` after the last record.
    pub fn read_tag(&mut self) -> Option<u8> {
        self.unread.split_off_first().copied()
    }

    pub fn read<T: FromBytes>(&mut self) -> Result<T, StateError> {
        let (value, rest) =
            T::read_from_prefix(self.unread).or(Err(StateError::Damaged("a record is cut short")))?;
        self.unread = rest;
        Ok(value)
    }

    pub fn read_list<T: FromBytes>(&mut self) -> Result<Vec<T>, StateError> {
        (0..self.read::<u64>()?).map(|_| self.read()).collect()
    }
}
