//! Which pages a guest's kernel had free at the instant of a snapshot.
//!
//! Linux keeps a record of each page, and marks the first page of each free piece with the piece's
//! size. Reading those from the snapshot, as crash dump tools do, takes none of the guest's time and
//! cannot race with it. A guest that forges them loses only its own memory.

use std::io;

use serde::{Deserialize, Serialize};
use zerocopy::FromBytes;

use crate::memory::{BLOCK_PAGES, Pages};

/// Where those records are. It holds for a template and all that descends from it. The default
/// knows of no free page.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct PageMap {
    pub(crate) record_bytes: u8,
    /// Where a record has the mark, and what that is.
    pub(crate) mark_at: u8,
    pub(crate) mark: i32,
    /// Where it has the size, as a power of two.
    pub(crate) order_at: u8,
    /// For each block, the offset of its records in the memory file.
    pub(crate) blocks: Vec<Option<u64>>,
}

impl PageMap {
    pub fn is_known(&self) -> bool {
        !self.blocks.is_empty()
    }

    pub(crate) fn free_in(
        &self,
        block: u64,
        read: impl FnOnce(&mut [u8], u64) -> io::Result<()>,
    ) -> io::Result<Pages> {
        let mut free = [false; BLOCK_PAGES];
        let Some(&Some(at)) = usize::try_from(block).ok().and_then(|block| self.blocks.get(block)) else {
            return Ok(free);
        };
        let size = usize::from(self.record_bytes);
        let mut records = vec![0; size * BLOCK_PAGES];
        read(&mut records, at)?;
        let mut page = 0;
        while page < BLOCK_PAGES {
            let piece = self.piece(&records[page * size..][..size]).filter(|&pages| page % pages == 0);
            free[page..page + piece.unwrap_or(0)].fill(true);
            page += piece.unwrap_or(1);
        }
        Ok(free)
    }

    /// The number of free pages that begin at this record's.
    fn piece(&self, record: &[u8]) -> Option<usize> {
        let (mark, _) = i32::read_from_prefix(record.get(self.mark_at.into()..)?).ok()?;
        let (order, _) = u64::read_from_prefix(record.get(self.order_at.into()..)?).ok()?;
        (mark == self.mark && order <= BLOCK_PAGES.ilog2().into()).then(|| 1 << order)
    }
}
