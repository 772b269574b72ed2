//! Cuts the contents of an export into chunks, and builds its manifest.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};

use smolder_vm_snapshot::archive::Sink;
use tokio::sync::mpsc::Sender;

use crate::codec::{Codec, ID_BYTES, Id};
use crate::manifest::{CHUNK_BYTES, INDEXED_BYTES, Manifest};

pub struct Chunk {
    pub id: Id,
    pub contents: Vec<u8>,
    /// How many bytes of pages had been read when this chunk was complete, and how many there are at the most.
    pub progress: (u64, u64),
}

/// A chunk that is being filled, and its position among the chunks or the indexes of its file.
struct Partial {
    position: u64,
    contents: Vec<u8>,
}

/// Blocks while the receiver of the chunks is behind, so it needs a thread of its own.
pub struct Chunker {
    codec: Codec,
    chunks: Sender<Chunk>,
    manifest: Manifest,
    progress: (u64, u64),
    data: Option<Partial>,
    index: Option<Partial>,
    /// The finished indexes of the current file.
    indexes: BTreeMap<u32, Id>,
}

impl Partial {
    fn new(position: u64) -> Self {
        Self { position, contents: vec![0; CHUNK_BYTES] }
    }
}

impl Chunker {
    pub fn new(codec: Codec, chunks: Sender<Chunk>, manifest: Manifest) -> Self {
        Self { codec, chunks, manifest, progress: (0, 0), data: None, index: None, indexes: BTreeMap::new() }
    }

    pub fn finish(self) -> Manifest {
        self.manifest
    }

    fn send(&self, contents: Vec<u8>) -> io::Result<Id> {
        let id = self.codec.id(&contents);
        self.chunks
            .blocking_send(Chunk { id, contents, progress: self.progress })
            .or(Err(ErrorKind::BrokenPipe))?;
        Ok(id)
    }

    fn finish_data(&mut self) -> io::Result<()> {
        let Some(data) = self.data.take().filter(|data| data.contents != [0; CHUNK_BYTES]) else {
            return Ok(());
        };
        let offset = data.position * CHUNK_BYTES as u64;
        let position = offset / INDEXED_BYTES;
        if self.index.as_ref().is_some_and(|index| index.position != position) {
            self.finish_index()?;
        }
        let id = self.send(data.contents)?;
        let entry = small(offset % INDEXED_BYTES) / CHUNK_BYTES;
        let index = self.index.get_or_insert_with(|| Partial::new(position));
        index.contents[entry * ID_BYTES..][..ID_BYTES].copy_from_slice(&id.0);
        Ok(())
    }

    fn finish_index(&mut self) -> io::Result<()> {
        let Some(index) = self.index.take() else { return Ok(()) };
        let id = self.send(index.contents)?;
        self.indexes.insert(index.position.try_into().or(Err(ErrorKind::FileTooLarge))?, id);
        Ok(())
    }
}

impl Sink for Chunker {
    fn head(&mut self, bytes: &[u8], page_bytes: u64) -> io::Result<()> {
        self.progress = (0, page_bytes);
        self.manifest.head_bytes = bytes.len();
        for part in bytes.chunks(CHUNK_BYTES) {
            let mut contents = part.to_vec();
            contents.resize(CHUNK_BYTES, 0);
            let id = self.send(contents)?;
            self.manifest.head.push(id);
        }
        Ok(())
    }

    fn run(&mut self, mut offset: u64, mut pages: &[u8]) -> io::Result<()> {
        while !pages.is_empty() {
            let position = offset / CHUNK_BYTES as u64;
            if self.data.as_ref().is_some_and(|data| data.position != position) {
                self.finish_data()?;
            }
            let data = self.data.get_or_insert_with(|| Partial::new(position));
            let room = &mut data.contents[small(offset % CHUNK_BYTES as u64)..];
            let length = room.len().min(pages.len());
            room[..length].copy_from_slice(&pages[..length]);
            pages = &pages[length..];
            offset += length as u64;
            self.progress.0 += length as u64;
        }
        Ok(())
    }

    fn end_file(&mut self) -> io::Result<()> {
        self.finish_data()?;
        self.finish_index()?;
        self.manifest.files.push(std::mem::take(&mut self.indexes));
        Ok(())
    }
}

fn small(offset: u64) -> usize {
    offset.try_into().expect("an offset within an index's part fits")
}
