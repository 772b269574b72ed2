//! The files that a new guest was given from a commit. The host has their data, so the first save need not send it.

use std::collections::HashMap;

use smolder_proto::{Extent, Piece, piece};

use crate::chunks::{CHUNK_BYTES, Hashes, hash};

/// A smaller file is not hashed when it is restored, and is sent whole at its first change.
const MIN_HASHED_BYTES: u64 = 1 << 20;

/// What is known of the restored files. A restore fills this in, and hands it to the [`Tracker`](crate::Tracker).
#[derive(Default)]
pub struct Restored {
    /// The files by their inode numbers in the tmpfs.
    files: HashMap<u64, RestoredFile>,
    /// The size and the hashes of each large file, by its number in the commit.
    data: HashMap<u64, (u64, Hashes)>,
    hashing: Option<Hashing>,
}

#[derive(Clone, Copy)]
pub(crate) struct RestoredFile {
    /// The file's number in the commit.
    pub number: u64,
    /// Whether the file may no longer have the data that it was restored with.
    pub is_written: bool,
}

/// The large file whose extents are arriving.
struct Hashing {
    number: u64,
    size: u64,
    hashes: Hashes,
    /// The index of the chunk that is being put together.
    index: u64,
    /// The bytes of that chunk that have arrived so far.
    chunk: Vec<u8>,
}

impl Restored {
    /// Takes note of the next piece of the restore.
    pub fn note_piece(&mut self, piece: &Piece) {
        match &piece.kind {
            Some(piece::Kind::Entry(entry)) => {
                self.finish_file();
                // Only the first name of a file comes with its extents.
                if entry.inode != 0 && entry.size >= MIN_HASHED_BYTES && !self.data.contains_key(&entry.inode)
                {
                    let (number, size) = (entry.inode, entry.size);
                    self.hashing =
                        Some(Hashing { number, size, hashes: Hashes::new(), index: 0, chunk: Vec::new() });
                }
            }
            Some(piece::Kind::Extent(extent)) => self.hashing.iter_mut().for_each(|file| file.add(extent)),
            _ => {}
        }
    }

    /// Takes note of restored files, each as its inode's number in the tmpfs and its number in the commit.
    pub fn note_files(&mut self, files: Vec<(u64, u64)>) {
        let file = |(inode, number)| (inode, RestoredFile { number, is_written: false });
        self.files.extend(files.into_iter().map(file));
    }

    pub(crate) fn finish_file(&mut self) {
        if let Some(mut file) = self.hashing.take() {
            file.finish_chunk();
            self.data.insert(file.number, (file.size, file.hashes));
        }
    }

    pub(crate) fn get(&self, inode: u64) -> Option<RestoredFile> {
        self.files.get(&inode).copied()
    }

    /// Returns the size and the hashes that a large file has in the commit.
    pub(crate) fn data(&self, file: RestoredFile) -> Option<(u64, Hashes)> {
        self.data.get(&file.number).cloned()
    }

    pub(crate) fn mark_written(&mut self, inode: u64) {
        self.files.entry(inode).and_modify(|file| file.is_written = true);
    }
}

impl Hashing {
    fn add(&mut self, Extent { offset, bytes }: &Extent) {
        let (mut offset, mut rest) = (*offset, &bytes[..]);
        while !rest.is_empty() {
            if offset / CHUNK_BYTES != self.index {
                self.finish_chunk();
                self.index = offset / CHUNK_BYTES;
            }
            self.pad_to(offset % CHUNK_BYTES);
            let room = usize::try_from(CHUNK_BYTES - offset % CHUNK_BYTES).expect("a chunk is small");
            let (part, later) = rest.split_at(room.min(rest.len()));
            self.chunk.extend_from_slice(part);
            (offset, rest) = (offset + part.len() as u64, later);
        }
    }

    fn finish_chunk(&mut self) {
        self.pad_to(self.size.saturating_sub(self.index * CHUNK_BYTES).min(CHUNK_BYTES));
        self.hashes.extend(hash(&self.chunk).map(|hash| (self.index, hash)));
        self.chunk.clear();
    }

    /// Fills a hole in the chunk with zeros.
    fn pad_to(&mut self, length: u64) {
        self.chunk.resize(length.try_into().expect("a chunk is small"), 0);
    }
}
