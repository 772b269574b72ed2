//! Holds a stream of file changes on the host, between a guest and a client.
//!
//! The guest and the client each work on the spool at their own pace and at different times. A client that is slow
//! or stopped therefore never keeps a container frozen, and never holds up other requests.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use prost::Message;
use smolder_proto::{Piece, WriteUpper};

use crate::error::{Context, Result};
use crate::task::blocking;

/// A spool keeps this much in memory, and the rest in an unnamed file.
const MEMORY_BYTES: usize = 1 << 20;
/// A spool keeps up to this much in memory while the disk is full. `smolder apply` is then the only way to get staged
/// changes out of the guest, and `smolder undo` may be what frees space.
const MAX_MEMORY_BYTES: usize = 512 << 20;

/// One overlay of a container: its root, or a staged directory.
#[derive(Clone, Default)]
pub struct Tree {
    /// The overlay's path in the container.
    pub path: String,
    /// The directory on the host that lies beneath the overlay's upper.
    pub base: String,
    /// For a staged directory, the file that records the size and timestamps of the host's files when the
    /// directory was staged.
    pub baseline: String,
    /// All of the container's mount points, as absolute paths.
    pub mount_points: Vec<Vec<u8>>,
    /// When changes are written, the space that the changes to all trees will take in the upper.
    pub bytes: u64,
}

/// One message of a stream of changes. Each tree is followed by its pieces, and then by an empty batch.
pub enum Changes {
    /// The tree that the following pieces belong to.
    Tree(Tree),
    /// The next pieces of that tree's upper.
    Pieces(Vec<Piece>),
}

/// A stream of [`Changes`] that is first written whole and then read once.
pub struct ChangeSpool {
    dir: PathBuf,
    /// The file is created when the first batch does not fit in memory.
    file: Option<Arc<File>>,
    messages: VecDeque<Spooled>,
    memory_bytes: usize,
    file_bytes: u64,
}

/// One message in a spool. A batch of pieces is kept encoded.
enum Spooled {
    Tree(Box<Tree>),
    InMemory(Vec<u8>),
    InFile { file: Arc<File>, offset: u64, length: usize },
}

impl ChangeSpool {
    /// Makes an empty spool, whose file will be in `dir`.
    pub(crate) fn new(dir: &Path) -> Self {
        Self { dir: dir.into(), file: None, messages: VecDeque::new(), memory_bytes: 0, file_bytes: 0 }
    }

    pub(crate) async fn push(&mut self, changes: Changes) -> Result<()> {
        let message = match changes {
            Changes::Tree(tree) => Spooled::Tree(Box::new(tree)),
            Changes::Pieces(pieces) => self
                .store(WriteUpper { pieces, ..WriteUpper::default() }.encode_to_vec())
                .await
                .context("spool the changes")?,
        };
        self.messages.push_back(message);
        Ok(())
    }

    /// Returns the next message, or `None` after the last.
    pub async fn next(&mut self) -> Result<Option<Changes>> {
        let batch = match self.messages.pop_front() {
            None => return Ok(None),
            Some(Spooled::Tree(tree)) => return Ok(Some(Changes::Tree(*tree))),
            Some(Spooled::InMemory(batch)) => Ok(batch),
            Some(Spooled::InFile { file, offset, length }) => {
                let mut batch = vec![0; length];
                blocking(move || file.read_exact_at(&mut batch, offset).map(|()| batch)).await
            }
        };
        let decoded = batch.and_then(|batch| Ok(WriteUpper::decode(&batch[..])?));
        Ok(Some(Changes::Pieces(decoded.context("read the spooled changes")?.pieces)))
    }

    async fn store(&mut self, batch: Vec<u8>) -> io::Result<Spooled> {
        let memory_bytes = self.memory_bytes + batch.len();
        if memory_bytes > MEMORY_BYTES {
            match self.append_to_file(batch.clone()).await {
                Err(error) if is_out_of_space(&error) && memory_bytes <= MAX_MEMORY_BYTES => {}
                stored => return stored,
            }
        }
        self.memory_bytes = memory_bytes;
        Ok(Spooled::InMemory(batch))
    }

    async fn append_to_file(&mut self, batch: Vec<u8>) -> io::Result<Spooled> {
        let file = match &self.file {
            Some(file) => Arc::clone(file),
            None => {
                let dir = self.dir.clone();
                Arc::clone(self.file.insert(Arc::new(blocking(move || tempfile::tempfile_in(dir)).await?)))
            }
        };
        let offset = self.file_bytes;
        let length = batch.len();
        let file = blocking(move || file.write_all_at(&batch, offset).map(|()| file)).await?;
        self.file_bytes += length as u64;
        Ok(Spooled::InFile { file, offset, length })
    }
}

fn is_out_of_space(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded)
}

#[cfg(test)]
mod tests {
    use smolder_proto::{Extent, piece};

    use super::*;

    const PATHS: [&str; 2] = ["/", "/src"];

    /// Returns the batches of one tree, which take 800 kB.
    fn batches() -> [Vec<Piece>; 3] {
        let batch = |byte| {
            vec![Piece { kind: Some(piece::Kind::Extent(Extent { offset: 0, bytes: vec![byte; 400_000] })) }]
        };
        [batch(1), batch(2), Vec::new()]
    }

    async fn assert_round_trip(spool: &mut ChangeSpool) {
        for path in PATHS {
            spool.push(Changes::Tree(Tree { path: path.into(), ..Tree::default() })).await.unwrap();
            for pieces in batches() {
                spool.push(Changes::Pieces(pieces)).await.unwrap();
            }
        }
        for path in PATHS {
            assert!(matches!(spool.next().await, Ok(Some(Changes::Tree(tree))) if tree.path == path));
            for expected in batches() {
                assert!(
                    matches!(spool.next().await, Ok(Some(Changes::Pieces(pieces))) if pieces == expected)
                );
            }
        }
        assert!(matches!(spool.next().await, Ok(None)));
    }

    #[tokio::test]
    async fn a_large_stream_goes_through_an_unnamed_file_and_comes_back_in_order() {
        let dir = tempfile::tempdir().unwrap();
        let mut spool = ChangeSpool::new(dir.path());
        assert_round_trip(&mut spool).await;
        assert!(spool.memory_bytes <= MEMORY_BYTES);
        assert_eq!(dir.path().read_dir().unwrap().count(), 0);
    }

    #[tokio::test]
    async fn a_large_stream_stays_in_memory_while_the_disk_is_full() {
        let full_disk = File::options().write(true).open("/dev/full").unwrap();
        let mut spool = ChangeSpool::new(Path::new("/nonexistent"));
        spool.file = Some(Arc::new(full_disk));
        assert_round_trip(&mut spool).await;
    }
}
