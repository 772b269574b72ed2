//! Writes one commit.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use prost::Message;
use smolder_erofs::{DataDevices, Run};
use smolder_proto::change::Kind;
use smolder_proto::{Change, DiskRun, Extent};
use smolder_store::AtomicFile;
use smolder_upper::change_size_bound;
use xxhash_rust::xxh64::xxh64;

use crate::error::Error;
use crate::format::{
    BLOCK, BLOCK_BYTES, FIRST_BLOCK, FORMAT_NAME, Header, Record, StoredRun, Usage, offset_of_block,
};

/// The largest size that Linux allows a file.
const MAX_FILE_BYTES: u64 = i64::MAX as u64;
/// The memory that an inode takes in a loaded tree, beyond what its changes encode.
const INODE_BYTES: u64 = 256;
/// What a commit is charged as metadata. This makes a journal of many small commits due for a compaction.
const COMMIT_BYTES: u64 = 64 << 10;

/// A commit that is being written. Dropping it leaves the journal as it was, and frees the commit's space.
pub struct Transaction {
    file: File,
    /// For the first commit, the file that replaces the journal when the commit is complete.
    replacement: Option<AtomicFile>,
    parent: u64,
    header_block: u32,
    next_block: u32,
    records: Vec<u8>,
    /// The latest write, which is not in `records` yet because the next write may extend it.
    open_run: Option<(u64, Run)>,
    usage: Usage,
    limit: Usage,
    is_committed: bool,
}

impl Transaction {
    /// Begins the first commit of a new journal in `replacement`.
    pub(crate) fn first(replacement: AtomicFile, limit: Usage) -> io::Result<Self> {
        let mut transaction = Self::first_in(replacement.file().try_clone()?, limit)?;
        transaction.replacement = Some(replacement);
        Ok(transaction)
    }

    /// Begins the first commit of a new journal in the empty file `file`.
    pub(crate) fn first_in(file: File, limit: Usage) -> io::Result<Self> {
        file.write_all_at(FORMAT_NAME, 0)?;
        Ok(Self::new(file, 0, FIRST_BLOCK, Usage::default(), limit))
    }

    /// Begins a commit after `last`, the journal's last commit, with changes that are relative to `parent`.
    pub(crate) fn after(file: File, last: &Header, parent: u64, limit: Usage) -> io::Result<Self> {
        // A crash may have left an unfinished commit.
        file.set_len(offset_of_block(last.end_block.get()))?;
        Ok(Self::new(file, parent, last.end_block.get(), last.usage(), limit))
    }

    fn new(file: File, parent: u64, header_block: u32, usage: Usage, limit: Usage) -> Self {
        Self {
            file,
            replacement: None,
            parent,
            header_block,
            next_block: header_block + 1,
            records: Vec::new(),
            open_run: None,
            usage: Usage { metadata_bytes: usage.metadata_bytes + COMMIT_BYTES, ..usage },
            limit,
            is_committed: false,
        }
    }

    /// Adds a change from a guest.
    pub fn append(&mut self, change: Change) -> Result<(), Error> {
        match &change.kind {
            None => Err(Error::InvalidChange),
            Some(Kind::Attributes(entry)) if entry.size > MAX_FILE_BYTES => Err(Error::InvalidChange),
            Some(Kind::Write(extent)) => self.write(change.inode, extent),
            Some(_) => {
                self.close_run()?;
                self.push(Record { change, run: None })
            }
        }
    }

    /// Adds a run of a file to an index.
    pub(crate) fn refer(
        &mut self,
        inode: u64,
        DiskRun { file_block, disk_block, length }: DiskRun,
    ) -> Result<(), Error> {
        let is_on_device = disk_block.saturating_add(length) < DataDevices::MAX_BLOCKS;
        if length == 0 || !is_on_device || file_block > MAX_FILE_BYTES / BLOCK_BYTES {
            return Err(Error::InvalidChange);
        }
        self.usage.data_bytes += offset_of_block(length);
        self.open_run = Some((inode, Run { file_block, block: disk_block, length }));
        self.close_run()
    }

    /// Adds a run of a file whose data lies in another journal, `source`.
    pub(crate) fn copy(&mut self, inode: u64, run: Run, source: &File) -> Result<(), Error> {
        let target = self.allocate(inode, run.file_block, run.length)?;
        let range = offset_of_block(run.block)..offset_of_block(run.block + run.length);
        for extent in smolder_sparse::extents(source, range.clone()) {
            let extent = extent?;
            self.usage.data_bytes += extent.end - extent.start;
        }
        Ok(smolder_sparse::copy_range(source, range, &self.file, offset_of_block(target))?)
    }

    /// Makes the commit durable under the ID `id`. The guest had its tree at `unix_millis`.
    pub fn commit(mut self, id: u64, unix_millis: u64) -> Result<(), Error> {
        self.close_run()?;
        let records_block = self.next_block;
        self.advance(self.records.len().div_ceil(BLOCK).try_into().or(Err(Error::Overfull))?)?;
        self.file.write_all_at(&self.records, offset_of_block(records_block))?;
        self.file.set_len(offset_of_block(self.next_block))?;
        let header = Header {
            checksum: 0.into(),
            id: id.into(),
            parent: self.parent.into(),
            unix_millis: unix_millis.into(),
            data_bytes: self.usage.data_bytes.into(),
            metadata_bytes: self.usage.metadata_bytes.into(),
            records_checksum: xxh64(&self.records, 0).into(),
            records_bytes: (self.records.len() as u64).into(),
            records_block: records_block.into(),
            end_block: self.next_block.into(),
        };
        if let Some(replacement) = self.replacement.take() {
            header.write(&self.file, self.header_block)?;
            self.is_committed = true;
            return Ok(replacement.commit()?);
        }
        self.file.sync_data()?;
        header.write(&self.file, self.header_block)?;
        self.file.sync_data()?;
        self.is_committed = true;
        Ok(())
    }

    /// Stores the blocks of `extent`, of which those that are all zeros stay holes.
    fn write(&mut self, inode: u64, Extent { offset, bytes }: &Extent) -> Result<(), Error> {
        let length = u32::try_from(bytes.len().div_ceil(BLOCK)).or(Err(Error::InvalidChange))?;
        if length == 0 || !offset.is_multiple_of(BLOCK_BYTES) || *offset > MAX_FILE_BYTES {
            return Err(Error::InvalidChange);
        }
        let mut position = offset_of_block(self.allocate(inode, offset / BLOCK_BYTES, length)?);
        let is_zero = |block: &[u8]| *block == [0; BLOCK][..block.len()];
        let blocks: Vec<_> = bytes.chunks(BLOCK).collect();
        let mut rest = &bytes[..];
        for group in blocks.chunk_by(|a, b| is_zero(a) == is_zero(b)) {
            let part = rest.split_off(..rest.len().min(group.len() * BLOCK)).expect("the length is bounded");
            let group_bytes = group.len() as u64 * BLOCK_BYTES;
            if !is_zero(group[0]) {
                self.usage.data_bytes += group_bytes;
                self.check_usage()?;
                self.file.write_all_at(part, position)?;
            }
            position += group_bytes;
        }
        Ok(())
    }

    /// Gives the next blocks of the journal to a part of a file, and returns the first of them.
    fn allocate(&mut self, inode: u64, file_block: u64, length: u32) -> Result<u32, Error> {
        let block = self.next_block;
        self.advance(length)?;
        match &mut self.open_run {
            Some((open, run)) if *open == inode && run.file_blocks().end == file_block => {
                run.length += length
            }
            _ => {
                self.close_run()?;
                self.open_run = Some((inode, Run { file_block, block, length }));
            }
        }
        Ok(block)
    }

    fn advance(&mut self, blocks: u32) -> Result<(), Error> {
        let next = self.next_block.checked_add(blocks).filter(|&next| next < DataDevices::MAX_BLOCKS);
        self.next_block = next.ok_or(Error::Overfull)?;
        Ok(())
    }

    fn close_run(&mut self) -> Result<(), Error> {
        let Some((inode, Run { file_block, block, length })) = self.open_run.take() else { return Ok(()) };
        self.push(Record {
            change: Change { inode, kind: None },
            run: Some(StoredRun { file_block, block, length }),
        })
    }

    fn push(&mut self, record: Record) -> Result<(), Error> {
        self.usage.metadata_bytes += INODE_BYTES + 2 * change_size_bound(&record.change) as u64;
        self.check_usage()?;
        record.encode_length_delimited(&mut self.records).expect("a vector grows");
        Ok(())
    }

    fn check_usage(&self) -> Result<(), Error> {
        let fits = self.usage.data_bytes <= self.limit.data_bytes
            && self.usage.metadata_bytes <= self.limit.metadata_bytes;
        if fits { Ok(()) } else { Err(Error::Overfull) }
    }
}

impl Drop for Transaction {
    fn drop(&mut self) {
        if !self.is_committed {
            let _ = self.file.set_len(offset_of_block(self.header_block));
        }
    }
}
