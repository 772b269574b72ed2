//! Finds out where a file's data lies on its disk.

use std::collections::VecDeque;
use std::fs::File;
use std::io;

use smolder_proto::DiskRun;
use smolder_sparse::{PhysicalExtent, next_physical_extents};

const BLOCK_BYTES: u64 = 4096;

/// A cursor over the runs of one file, which must have no unwritten changes.
pub struct DiskRuns {
    file: File,
    /// The offset from which to ask for further extents, unless the last one has been found.
    position: Option<u64>,
    queued: VecDeque<PhysicalExtent>,
}

impl DiskRuns {
    pub fn new(file: File) -> Self {
        Self { file, position: Some(0), queued: VecDeque::new() }
    }

    /// Returns the next run. Fails if the disk does not hold that part of the file as plain blocks.
    pub fn next(&mut self) -> io::Result<Option<DiskRun>> {
        loop {
            if let Some(extent) = self.queued.pop_front() {
                if extent.is_unwritten() {
                    continue;
                }
                let unknown = || io::Error::other("the place of a file's data on its disk is not known");
                return to_run(&extent).ok_or_else(unknown).map(Some);
            }
            let Some(position) = self.position else { return Ok(None) };
            self.queued = next_physical_extents(&self.file, position)?.into();
            self.position =
                self.queued.back().filter(|last| !last.is_last()).map(|last| last.offset + last.bytes());
        }
    }
}

fn to_run(extent: &PhysicalExtent) -> Option<DiskRun> {
    let is_aligned =
        [extent.offset, extent.range.start].iter().all(|start| start.is_multiple_of(BLOCK_BYTES));
    (extent.is_plain() && is_aligned).then_some(DiskRun {
        file_block: extent.offset / BLOCK_BYTES,
        disk_block: (extent.range.start / BLOCK_BYTES).try_into().ok()?,
        length: extent.bytes().div_ceil(BLOCK_BYTES).try_into().ok()?,
    })
}
