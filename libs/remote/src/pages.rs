//! Reads a checkpoint's memory from a repository chunk by chunk, in the order in which a guest touches it.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use object_store::PutMode;

use crate::codec::Id;
use crate::error::Error;
use crate::manifest::{CHUNK_BYTES, INDEXED_BYTES};
use crate::pull::Pull;
use crate::repository::WORKING_SETS;

/// A working set has at most this many chunks. Fetching more would delay a start for pages that the guest may not need.
const MAX_WORKING_SET: usize = (128 << 20) / CHUNK_BYTES;

/// The memory of one checkpoint. A chunk is known by its offset in the memory.
pub struct Pages {
    pull: Pull,
    /// The chunks that are not zeros.
    chunks: BTreeMap<u64, Id>,
    /// How many chunks the bucket's working set has.
    recorded_chunks: usize,
}

impl Pages {
    /// The position of the memory among a checkpoint's files.
    pub const FILE: usize = 0;

    /// Fetches the indexes of a memory of this size, and its working set.
    pub async fn open(mut pull: Pull, memory_bytes: u64) -> io::Result<Self> {
        let indexes = pull.manifest.files.get_mut(Self::FILE).ok_or(io::ErrorKind::InvalidData)?;
        if indexes.keys().any(|&position| u64::from(position) * INDEXED_BYTES >= memory_bytes) {
            return Err(io::Error::new(
                io::ErrorKind::InvalidData,
                "its manifest has pages beyond its memory",
            ));
        }
        pull.downloads.fetch_all(indexes.values().copied().map(Ok), || Ok(())).await?;
        let chunks = pull.chunks_of(Self::FILE).collect::<io::Result<_>>()?;
        let mut pages = Self { pull, chunks, recorded_chunks: 0 };

        let working_set = pages.working_set().await?;
        let ids = working_set.iter().filter_map(|offset| pages.chunks.get(offset).copied());
        pages.pull.downloads.fetch_all(ids.take(MAX_WORKING_SET).map(Ok), || Ok(())).await?;
        pages.recorded_chunks = working_set.len();
        Ok(pages)
    }

    /// Returns the offset of the first chunk from `offset` on that is not zeros, if there is one.
    pub fn next_data(&self, offset: u64) -> Option<u64> {
        self.chunks.range(offset..).next().map(|(&offset, _)| offset)
    }

    /// Returns the verified contents of a chunk that is not zeros.
    pub async fn read(&self, offset: u64) -> io::Result<Vec<u8>> {
        let id = *self.chunks.get(&offset).ok_or(io::ErrorKind::InvalidInput)?;
        // A full disk must not cost the guest its page.
        Ok(self.pull.downloads.fetch_and_try_to_store(id).await?.0)
    }

    /// Stores the chunks that a clone has touched as the checkpoint's working set. This replaces the bucket's set only if the new one is
    /// a quarter larger, which repairs a set from a clone that ended early.
    pub async fn record_working_set(&self, touched: &[u64]) -> io::Result<()> {
        let offsets: BTreeSet<_> = touched.iter().take(MAX_WORKING_SET).collect();
        if offsets.len() > self.recorded_chunks + self.recorded_chunks / 4 {
            let name = &self.pull.summary().name;
            self.pull
                .downloads
                .repository
                .put_document(WORKING_SETS, name, &offsets, PutMode::Overwrite)
                .await?;
        }
        Ok(())
    }

    /// A working set only saves time, so one that is damaged counts as empty.
    async fn working_set(&self) -> Result<BTreeSet<u64>, Error> {
        match self.pull.downloads.repository.get_document(WORKING_SETS, &self.pull.summary().name).await {
            Ok(Some((json, _))) => Ok(serde_json::from_slice(&json).unwrap_or_default()),
            Ok(None) | Err(Error::Damaged { .. } | Error::OtherKey { .. }) => Ok(BTreeSet::new()),
            Err(error) => Err(error),
        }
    }
}
