//! Follows the pages that a guest has changed, through snapshots that fail.
//!
//! Firecracker clears its record of dirty pages while it writes a snapshot. It puts the record back if a write fails,
//! but not if the sync afterwards fails, and only the wording of its error tells the two apart. So this module goes by
//! the diff files instead. If the record was lost, all writes had succeeded, and the failed diff file has every page
//! that was dirty. The next diff file is therefore complete if it has all of those pages again.

use std::fs::File;
use std::io;
use std::ops::Range;

use smolder_firecracker::ApiError;
use smolder_firecracker::models::SnapshotType;

/// What is known about the pages that differ from the snapshot's memory file and its layers.
#[derive(Debug, PartialEq)]
pub(super) enum DirtyPages {
    /// Firecracker's record has all of them.
    Tracked,
    /// Failed snapshots have written these sorted ranges, which the next diff file must have too.
    Unconfirmed(Vec<Range<u64>>),
    /// Some are only in the diff file that an unfinished snapshot has left, so the next snapshot must add to that.
    PartlyInDiffFile,
    /// They are not known, so the next snapshot must write every page.
    Unknown,
}

impl DirtyPages {
    /// Returns the kind of snapshot that saves all of the changed pages.
    pub fn snapshot_type(&self) -> SnapshotType {
        if *self == Self::Unknown { SnapshotType::Full } else { SnapshotType::Diff }
    }

    /// Returns what is known once Firecracker has given the answer `written` to a request for a snapshot. The snapshot
    /// is complete only if the result is [`Self::PartlyInDiffFile`].
    ///
    /// `diff` must have been opened before the request, because the kernel tells only such descriptors of a failed
    /// writeback that Firecracker has seen. This may block.
    pub fn after_snapshot(self, written: Result<(), &ApiError>, diff: &File, memory_bytes: u64) -> Self {
        let add_failed = |earlier| {
            // Pages whose writeback has failed may be missing from the file's extents.
            let ranges = diff.sync_data().and_then(|()| extents(diff, memory_bytes));
            ranges.map_or(Self::Unknown, |ranges| Self::Unconfirmed(union(earlier, ranges)))
        };
        match (self, written) {
            (Self::Unconfirmed(needed), Ok(())) => match extents(diff, memory_bytes) {
                Ok(saved) if union(needed, saved.clone()) == saved => Self::PartlyInDiffFile,
                _ => Self::Unknown,
            },
            (_, Ok(())) => Self::PartlyInDiffFile,
            (Self::Tracked, Err(ApiError::Fault(_))) => add_failed(Vec::new()),
            (Self::Unconfirmed(earlier), Err(ApiError::Fault(_))) => add_failed(earlier),
            // Either Firecracker may still be writing, or the diff file does not show what this snapshot wrote.
            (_, Err(_)) => Self::Unknown,
        }
    }
}

fn extents(diff: &File, memory_bytes: u64) -> io::Result<Vec<Range<u64>>> {
    smolder_sparse::extents(diff, 0..memory_bytes).collect()
}

fn union(ranges: Vec<Range<u64>>, more: Vec<Range<u64>>) -> Vec<Range<u64>> {
    smolder_sparse::merge_ranges(ranges.into_iter().chain(more))
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;
    use std::time::Duration;

    use super::DirtyPages::*;
    use super::*;

    const MEMORY_BYTES: u64 = 1 << 20;

    fn diff_of(pages: &[u64]) -> File {
        let diff = tempfile::tempfile().unwrap();
        diff.set_len(MEMORY_BYTES).unwrap();
        for page in pages {
            diff.write_all_at(&[0; 4096], page * 4096).unwrap();
        }
        diff
    }

    fn fail(before: DirtyPages, diff: &File) -> DirtyPages {
        before.after_snapshot(Err(&ApiError::Fault("Kein Platz".into())), diff, MEMORY_BYTES)
    }

    #[test]
    fn a_diff_after_failures_counts_only_if_it_has_every_page_that_they_wrote() {
        for (pages, expected) in [
            (&[1, 2, 3, 9][..], PartlyInDiffFile),
            (&[0, 1, 2, 3, 4, 9, 200], PartlyInDiffFile),
            (&[1, 3, 9], Unknown),
            (&[1, 2, 3], Unknown),
            (&[], Unknown),
        ] {
            let failures: [&[u64]; 3] = [&[1, 2, 9], &[], &[2, 3]];
            let failed = failures.into_iter().fold(Tracked, |before, pages| fail(before, &diff_of(pages)));
            assert!(matches!(failed.snapshot_type(), SnapshotType::Diff));
            assert_eq!(failed.after_snapshot(Ok(()), &diff_of(pages), MEMORY_BYTES), expected, "{pages:?}");
        }
    }

    #[test]
    fn a_failure_whose_pages_cannot_be_told_calls_for_a_full_snapshot() {
        // This file has no extents, and refuses a sync.
        let unsyncable = File::open("/proc/self/cmdline").unwrap();
        let timeout = ApiError::Timeout(Duration::ZERO);
        for after in [
            fail(Tracked, &unsyncable),
            fail(PartlyInDiffFile, &diff_of(&[1])),
            fail(Unknown, &diff_of(&[1])),
            Tracked.after_snapshot(Err(&timeout), &diff_of(&[1]), MEMORY_BYTES),
        ] {
            assert!(matches!(after.snapshot_type(), SnapshotType::Full), "{after:?}");
        }
    }
}
