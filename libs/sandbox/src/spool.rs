//! Holds a stream of file changes on the host, between a guest and a client.
//!
//! The guest and the client each work on the spool at their own pace and at different times. A client that is slow
//! or stopped therefore never keeps a container frozen, and never holds up other requests.

use std::collections::VecDeque;
use std::io::{self, Read, Seek, Write};
use std::path::Path;
use std::sync::{Arc, Mutex};

use prost::Message;
use smolder_proto::{Piece, WriteUpper};
use tempfile::SpooledTempFile;

use crate::error::{Context, Result};
use crate::task::blocking;

/// A spool that grows beyond this moves from memory to an unnamed file.
const MAX_MEMORY_BYTES: usize = 1 << 20;
/// In the file, this stands in the place of a batch's length to say that the next tree begins.
const TREE_MARKER: u32 = u32::MAX;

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
    trees: VecDeque<Tree>,
    file: Arc<Mutex<SpooledTempFile>>,
    /// The number of messages that have been written and not read.
    length: usize,
    is_being_read: bool,
}

impl ChangeSpool {
    /// Makes an empty spool, whose file will be in `dir`.
    pub(crate) fn new(dir: &Path) -> Self {
        let file = Arc::new(Mutex::new(tempfile::spooled_tempfile_in(MAX_MEMORY_BYTES, dir)));
        Self { trees: VecDeque::new(), file, length: 0, is_being_read: false }
    }

    pub(crate) async fn push(&mut self, changes: Changes) -> Result<()> {
        let (header, body) = match changes {
            Changes::Tree(tree) => {
                self.trees.push_back(tree);
                (TREE_MARKER, Vec::new())
            }
            Changes::Pieces(pieces) => {
                let body = WriteUpper { pieces }.encode_to_vec();
                (body.len().try_into().expect("a batch came in one message of a few MiB"), body)
            }
        };
        self.length += 1;
        let write = move |file: &mut SpooledTempFile| {
            file.write_all(&header.to_le_bytes())?;
            file.write_all(&body)
        };
        self.with_file(write).await.context("spool the changes")
    }

    /// Returns the next message, or `None` after the last.
    pub async fn next(&mut self) -> Result<Option<Changes>> {
        let Some(remaining) = self.length.checked_sub(1) else { return Ok(None) };
        self.length = remaining;
        let is_first = !std::mem::replace(&mut self.is_being_read, true);
        let read = move |file: &mut SpooledTempFile| {
            if is_first {
                file.rewind()?;
            }
            read_batch(file)
        };
        Ok(match self.with_file(read).await.context("read the spooled changes")? {
            Some(pieces) => Some(Changes::Pieces(pieces)),
            None => self.trees.pop_front().map(Changes::Tree),
        })
    }

    async fn with_file<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut SpooledTempFile) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let file = Arc::clone(&self.file);
        blocking(move || work(&mut file.lock().expect("a panic aborts the process"))).await
    }
}

/// Reads the next batch of pieces. Returns `None` for a tree's marker.
fn read_batch(file: &mut impl Read) -> io::Result<Option<Vec<Piece>>> {
    let mut header = [0; 4];
    file.read_exact(&mut header)?;
    let length = u32::from_le_bytes(header);
    if length == TREE_MARKER {
        return Ok(None);
    }
    let mut body = vec![0; length as usize];
    file.read_exact(&mut body)?;
    Ok(Some(WriteUpper::decode(&body[..])?.pieces))
}

#[cfg(test)]
mod tests {
    use smolder_proto::{Extent, piece};

    use super::*;

    #[tokio::test]
    async fn a_stream_larger_than_the_memory_limit_comes_back_in_order() {
        let dir = tempfile::tempdir().unwrap();
        let batch = |byte| {
            vec![Piece { kind: Some(piece::Kind::Extent(Extent { offset: 0, bytes: vec![byte; 400_000] })) }]
        };
        let mut spool = ChangeSpool::new(dir.path());
        for path in ["/", "/src"] {
            spool.push(Changes::Tree(Tree { path: path.into(), ..Tree::default() })).await.unwrap();
            for pieces in [batch(1), batch(2), Vec::new()] {
                spool.push(Changes::Pieces(pieces)).await.unwrap();
            }
        }
        assert!(spool.file.lock().unwrap().is_rolled());
        assert_eq!(dir.path().read_dir().unwrap().count(), 0);

        for path in ["/", "/src"] {
            assert!(matches!(spool.next().await, Ok(Some(Changes::Tree(tree))) if tree.path == path));
            for expected in [batch(1), batch(2), Vec::new()] {
                assert!(
                    matches!(spool.next().await, Ok(Some(Changes::Pieces(pieces))) if pieces == expected)
                );
            }
        }
        assert!(matches!(spool.next().await, Ok(None)));
    }
}
