//! Fetches a checkpoint from a repository, and presents it as the frame of an export.
//!
//! The chunks are kept in a directory as they arrive, so an interrupted pull goes on where it stopped.

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, Cursor, Read, Write};
use std::path::PathBuf;
use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt, stream};
use smolder_vm_snapshot::archive::{end_runs, without_zero_pages, write_run};

use crate::codec::Id;
use crate::error::Error;
use crate::manifest::{CHUNK_BYTES, INDEXED_BYTES, Manifest, Summary, index_entries};
use crate::repository::{CONCURRENCY, Repository};

type Items<T> = Box<dyn Iterator<Item = io::Result<T>>>;

/// A checkpoint whose manifest and head have been fetched.
#[derive(Clone)]
pub struct Pull {
    pub(crate) manifest: Manifest,
    pub(crate) downloads: Arc<Downloads>,
}

/// The directory of fetched chunks. Each is checked whenever it is read.
pub struct Downloads {
    pub repository: Repository,
    dir: PathBuf,
}

/// Reads a series of pieces as one stream.
struct Frame {
    piece: Cursor<Vec<u8>>,
    rest: Items<Vec<u8>>,
}

impl Pull {
    /// Fetches enough of a checkpoint for its header to be read. Other pulls may share `dir`.
    pub async fn start(repository: &Repository, name: &str, dir: PathBuf) -> io::Result<Self> {
        let manifest = repository.manifest(name).await?.ok_or_else(|| Error::NotFound(name.into()))?;
        let downloads = Arc::new(Downloads { repository: repository.clone(), dir });
        downloads.fetch_all(manifest.head.iter().copied().map(Ok), || Ok(())).await?;
        Ok(Self { manifest, downloads })
    }

    /// Leaves out the runs of the file at this position in the frame.
    pub fn omit(&mut self, file: usize) {
        self.manifest.files.iter_mut().skip(file).take(1).for_each(BTreeMap::clear);
    }

    /// Returns the same pull with another client of the same repository, for use under another async runtime.
    pub fn with_repository(self, repository: Repository) -> Self {
        Self { downloads: Arc::new(Downloads { repository, dir: self.downloads.dir.clone() }), ..self }
    }

    /// Returns what a listing shows of the checkpoint.
    pub fn summary(&self) -> &Summary {
        &self.manifest.summary
    }

    /// Fetches the rest, unless that is more than `max_bytes`. After each chunk, `proceed` receives the bytes fetched and the
    /// total, and can stop the pull.
    pub async fn finish(
        &self,
        max_bytes: u64,
        mut proceed: impl FnMut(u64, u64) -> io::Result<()>,
    ) -> io::Result<()> {
        self.downloads.fetch_all(self.manifest.indexes().map(Ok), || proceed(0, 0)).await?;
        let mut total_bytes = 0;
        for chunk in self.data_chunks() {
            chunk?;
            total_bytes += CHUNK_BYTES as u64;
            if total_bytes > max_bytes {
                return Err(Error::TooLarge.into());
            }
        }
        let mut done_bytes = 0;
        let count = || {
            done_bytes += CHUNK_BYTES as u64;
            proceed(done_bytes, total_bytes)
        };
        self.downloads.fetch_all(self.data_chunks(), count).await
    }

    /// Returns the frame. What follows its head can be read only after [`Self::finish`].
    pub fn frame(&self) -> impl Read + use<> {
        let downloads = self.downloads.clone();
        let head = self.manifest.head.clone().into_iter().map(move |id| downloads.read(id));
        let mut files: Vec<Items<Vec<u8>>> = Vec::new();
        for file in 0..self.manifest.files.len() {
            let downloads = self.downloads.clone();
            let runs = self.chunks_of(file).map(move |chunk| {
                let (offset, id) = chunk?;
                let mut piece = Vec::new();
                for (offset, pages) in without_zero_pages(&downloads.read(id)?, offset) {
                    write_run(&mut piece, offset, pages)?;
                }
                Ok(piece)
            });
            let mut end = Vec::new();
            files.push(Box::new(runs.chain([end_runs(&mut end).map(|()| end)])));
        }
        let frame = |rest| Frame { piece: Cursor::default(), rest };
        frame(Box::new(head))
            .take(self.manifest.head_bytes as u64)
            .chain(frame(Box::new(files.into_iter().flatten())))
    }

    fn data_chunks(&self) -> impl Iterator<Item = io::Result<Id>> {
        (0..self.manifest.files.len()).flat_map(|file| self.chunks_of(file)).map(|chunk| Ok(chunk?.1))
    }

    /// Returns the offset and the ID of each chunk of a file. Each index is read only when it is reached.
    pub(crate) fn chunks_of(&self, file: usize) -> Items<(u64, Id)> {
        let downloads = self.downloads.clone();
        Box::new(self.manifest.files[file].clone().into_iter().flat_map(move |(position, index)| {
            let start = u64::from(position) * INDEXED_BYTES;
            match downloads.read(index) {
                Ok(index) => {
                    index_entries(&index).into_iter().map(|(offset, id)| Ok((start + offset, id))).collect()
                }
                Err(error) => vec![Err(error)],
            }
        }))
    }
}

impl Downloads {
    fn read(&self, id: Id) -> io::Result<Vec<u8>> {
        Ok(self.repository.decode_chunk(id, &fs::read(self.dir.join(id.to_string()))?)?)
    }

    pub async fn fetch_all(
        &self,
        ids: impl Iterator<Item = io::Result<Id>>,
        mut after_each: impl FnMut() -> io::Result<()>,
    ) -> io::Result<()> {
        let mut fetches =
            stream::iter(ids).map(async |id| self.fetch(id?).await).buffer_unordered(CONCURRENCY);
        while fetches.try_next().await?.is_some() {
            after_each()?;
        }
        Ok(())
    }

    /// Makes sure that the directory has the chunk.
    async fn fetch(&self, id: Id) -> io::Result<()> {
        let (_, stored) = self.fetch_and_try_to_store(id).await?;
        stored
    }

    /// Returns a chunk's contents, and the outcome of storing the chunk in the directory.
    pub async fn fetch_and_try_to_store(&self, id: Id) -> io::Result<(Vec<u8>, io::Result<()>)> {
        if let Ok(contents) = self.read(id) {
            return Ok((contents, Ok(())));
        }
        let object = self.repository.download_chunk(id).await?;
        Ok((self.repository.decode_chunk(id, &object)?, self.store(id, &object)))
    }

    /// The file needs no sync, because one that a crash has damaged is fetched again.
    fn store(&self, id: Id, object: &[u8]) -> io::Result<()> {
        // Another pull may be reading the file, so it is replaced and not overwritten.
        let mut file = tempfile::NamedTempFile::new_in(&self.dir)?;
        file.write_all(object)?;
        Ok(file.persist(self.dir.join(id.to_string())).map(drop)?)
    }
}

impl Read for Frame {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.piece.position() == self.piece.get_ref().len() as u64 {
            let Some(piece) = self.rest.next() else { break };
            self.piece = Cursor::new(piece?);
        }
        self.piece.read(buffer)
    }
}
