//! Copies the data of deleted files into a state and out of it, a piece at a time. Holes take no space.

use std::fs::File;
use std::io::{self, Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use xxhash_rust::xxh64::Xxh64;

use super::format::{Extent, Reader, SavedContents, Writer};
use crate::error::StateError;

const PIECE_BYTES: u64 = 256 << 10;

/// Where the data of one deleted file is: in that file itself, or in a saved state.
pub struct Contents {
    /// The file that holds the data. It may be `None` if there are no extents.
    source: Option<Arc<File>>,
    size: u64,
    extents: Vec<Extent>,
    /// The checksum that the data must have, if it is in a saved state.
    checksum: Option<u64>,
}

impl Contents {
    /// Finds the data of a file that is `size` bytes long.
    pub fn of(file: File, size: u64) -> io::Result<Self> {
        let extents = smolder_sparse::extents(&file, 0..size).map(|range| {
            range.map(|range| Extent {
                offset: range.start,
                bytes: range.end - range.start,
                position: range.start,
            })
        });
        Ok(Self {
            extents: extents.collect::<io::Result<_>>()?,
            source: Some(file.into()),
            size,
            checksum: None,
        })
    }

    /// Returns how many bytes of data there are.
    pub fn bytes(&self) -> u64 {
        self.extents.iter().fold(0, |sum, extent| sum.saturating_add(extent.bytes))
    }

    /// Appends the data to a state, and adds its description to the record that is being written.
    pub fn write(&self, writer: &mut Writer) -> io::Result<()> {
        let mut extents = self.extents.clone();
        let mut position = writer.begin_data(self.bytes())?;
        for extent in &mut extents {
            extent.position = position;
            position = position.saturating_add(extent.bytes);
        }
        let checksum = self.for_each_piece(|_, piece| writer.write_data(piece))?;
        writer.write(&SavedContents { size: self.size, checksum })?;
        writer.write_list(&extents)
    }

    /// Reads the description that [`Self::write`] has added to a record. The data stays in the state's file.
    pub fn read(reader: &mut Reader) -> Result<Self, StateError> {
        let SavedContents { size, checksum } = reader.read()?;
        let contents = Self { extents: reader.read_list()?, source: None, size, checksum: Some(checksum) };
        Ok(Self { source: reader.take_data(contents.bytes())?, ..contents })
    }

    /// Gives an empty file the data and the size.
    pub fn copy_to(&self, mut file: &File) -> io::Result<()> {
        file.set_len(self.size)?;
        let write =
            |offset, piece: &[u8]| file.seek(SeekFrom::Start(offset)).and_then(|_| file.write_all(piece));
        self.for_each_piece(write).map(drop)
    }

    /// Passes each piece of the data to `take` with its offset in the deleted file, and returns the checksum of all pieces.
    fn for_each_piece(&self, mut take: impl FnMut(u64, &[u8]) -> io::Result<()>) -> io::Result<u64> {
        let mut hash = Xxh64::new(0);
        let mut piece = Vec::new();
        for extent in &self.extents {
            let source = self.source.as_ref().ok_or(StateError::Damaged("a deleted file has no data"))?;
            let mut done = 0;
            while done < extent.bytes {
                let length = PIECE_BYTES.min(extent.bytes - done);
                piece.resize(length.try_into().expect("a piece is short"), 0);
                source.read_exact_at(&mut piece, extent.position.saturating_add(done))?;
                hash.update(&piece);
                take(extent.offset.saturating_add(done), &piece)?;
                done += length;
            }
        }
        if self.checksum.is_some_and(|checksum| checksum != hash.digest()) {
            return Err(StateError::Damaged("the checksum of a deleted file is wrong").into());
        }
        Ok(hash.digest())
    }
}
