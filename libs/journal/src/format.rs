//! The format `smolder-journal-1`.
//!
//! ```text
//! | format name | commit | commit | ...
//! commit:  | header | file data | records |
//! ```
//!
//! Each part begins at a block of 4 KiB. A commit's header is written last, when the rest of the commit is durable,
//! so the journal ends at the first header that is missing or all zeros.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use prost::Message;
use smolder_proto::Change;
use xxhash_rust::xxh64::xxh64;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::error::Error;

pub const BLOCK: usize = 4096;
pub const BLOCK_BYTES: u64 = BLOCK as u64;
pub const FORMAT_NAME: &[u8; 18] = b"smolder-journal-1\n";
/// The block of the first commit's header.
pub const FIRST_BLOCK: u32 = 1;

/// What a journal, or a part of one, costs the host.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Usage {
    /// The disk space of the files' data.
    pub data_bytes: u64,
    /// An estimate of the memory that the records take once they have been read.
    pub metadata_bytes: u64,
}

/// One change as a commit stores it.
#[derive(Message)]
pub struct Record {
    /// For a write, this has only the inode's number, and `run` has the rest.
    #[prost(message, required, tag = 1)]
    pub change: Change,
    #[prost(message, optional, tag = 2)]
    pub run: Option<StoredRun>,
}

/// Blocks of a file that have been written, and where the journal has them.
#[derive(Message)]
pub struct StoredRun {
    #[prost(uint64, tag = 1)]
    pub file_block: u64,
    #[prost(uint32, tag = 2)]
    pub block: u32,
    #[prost(uint32, tag = 3)]
    pub length: u32,
}

/// The description of a commit. It fits in one sector, which a disk writes whole or not at all.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Header {
    /// The checksum of the other fields, seeded with the header's own block.
    pub checksum: U64,
    /// A random number that is not 0.
    pub id: U64,
    /// The ID of an earlier commit, or 0 for the first.
    pub parent: U64,
    /// When the guest had this tree.
    pub unix_millis: U64,
    /// The [`Usage`] of the whole journal, up to and including this commit.
    pub data_bytes: U64,
    pub metadata_bytes: U64,
    pub records_checksum: U64,
    /// The length of the records, each of which follows its own length as a varint.
    pub records_bytes: U64,
    pub records_block: U32,
    /// The block of the next commit's header.
    pub end_block: U32,
}

pub fn offset_of_block(block: u32) -> u64 {
    u64::from(block) * BLOCK_BYTES
}

impl Header {
    pub fn usage(&self) -> Usage {
        Usage { data_bytes: self.data_bytes.get(), metadata_bytes: self.metadata_bytes.get() }
    }

    /// Reads the header at `block`, or returns `None` if the journal ends there.
    pub fn read(file: &File, block: u32) -> Result<Option<Self>, Error> {
        let mut header = Self::new_zeroed();
        match file.read_exact_at(header.as_mut_bytes(), offset_of_block(block)) {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => return Ok(None),
            read => read?,
        }
        if header.as_bytes().iter().all(|&byte| byte == 0) {
            return Ok(None);
        }
        if header.checksum != header.expected_checksum(block) || header.end_block <= block {
            return Err(Error::Damaged("a commit's header does not match its checksum"));
        }
        Ok(Some(header))
    }

    pub fn write(mut self, file: &File, block: u32) -> io::Result<()> {
        self.checksum = self.expected_checksum(block).into();
        file.write_all_at(self.as_bytes(), offset_of_block(block))
    }

    /// Passes each of the commit's records to `apply`, in order.
    pub fn read_records(&self, file: &File, mut apply: impl FnMut(Record)) -> Result<(), Error> {
        const BAD_RECORDS: Error = Error::Damaged("a commit's records do not match their checksum");
        let mut bytes = vec![0; self.records_bytes.get().try_into().or(Err(BAD_RECORDS))?];
        file.read_exact_at(&mut bytes, offset_of_block(self.records_block.get()))?;
        if xxh64(&bytes, 0) != self.records_checksum.get() {
            return Err(BAD_RECORDS);
        }
        let mut rest = &bytes[..];
        while !rest.is_empty() {
            apply(Record::decode_length_delimited(&mut rest).or(Err(BAD_RECORDS))?);
        }
        Ok(())
    }

    fn expected_checksum(&self, block: u32) -> u64 {
        xxh64(&self.as_bytes()[size_of::<U64>()..], block.into())
    }
}

/// Reads the headers of all commits, oldest first. A journal has at least one.
pub fn read_headers(file: &File) -> Result<Vec<Header>, Error> {
    let mut name = [0; FORMAT_NAME.len()];
    if file.read_exact_at(&mut name, 0).is_err() || name != *FORMAT_NAME {
        return Err(Error::Damaged("it is not in format smolder-journal-1"));
    }
    let mut headers = Vec::new();
    let mut block = FIRST_BLOCK;
    while let Some(header) = Header::read(file, block)? {
        block = header.end_block.get();
        headers.push(header);
    }
    if headers.is_empty() || file.metadata()?.len() < offset_of_block(block) {
        return Err(Error::Damaged("it has been cut short"));
    }
    Ok(headers)
}
