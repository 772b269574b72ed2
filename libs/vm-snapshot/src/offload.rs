//! Takes the pages out of a sleeping sandbox's snapshot once the bucket has them, and puts them back.
//!
//! Only the blocks that the snapshot shares with no other file are moved, because removing the others would free nothing. The
//! memory's checksums stay, so a page that has not come back is noticed like any damage.
//!
//! The file `offloaded.json` exists from before the first page is removed until all of them are back.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};

use rustix::fs::{FallocateFlags, fallocate};
use serde::{Deserialize, Serialize};
use smolder_store::reserve::Reserve;
use smolder_store::write_atomically;

use crate::archive::{Sink, read_run, send_ranges};
use crate::files::{DIFF, MEMORY, SPILL, SnapshotDir};

const MARKER: &str = "offloaded.json";

#[derive(Serialize, Deserialize)]
#[serde(tag = "format", rename = "smolder-offload-1")]
struct Marker {
    id: String,
}

/// The parts of a snapshot's files that can be moved. No VMM may be using the snapshot.
pub struct OwnPages(Vec<(File, Vec<Range<u64>>)>);

impl OwnPages {
    /// Finds the parts. There are none if the snapshot is not merged.
    pub fn of(snapshot: &SnapshotDir) -> io::Result<Self> {
        if !snapshot.is_merged() || snapshot.dir().has(DIFF) {
            return Ok(Self(Vec::new()));
        }
        let with_ranges = |file: File| {
            let is_linked = file.metadata()?.nlink() > 1;
            let ranges = if is_linked { Vec::new() } else { smolder_sparse::unshared_ranges(&file)? };
            Ok((file, ranges))
        };
        open_files(snapshot)?.into_iter().map(with_ranges).collect::<io::Result<_>>().map(Self)
    }

    /// Returns the disk space that moving the parts would free.
    pub fn bytes(&self) -> u64 {
        self.0.iter().flat_map(|(_, ranges)| ranges).map(|range| range.end - range.start).sum()
    }

    /// Passes the parts to `sink`, after a head that is `id`.
    pub fn send(&self, id: &str, sink: &mut dyn Sink) -> io::Result<()> {
        sink.head(id.as_bytes(), self.bytes())?;
        self.0.iter().try_for_each(|(file, ranges)| send_ranges(file, ranges, sink))
    }

    /// Removes the parts from `snapshot`. The bucket must have them under `id`.
    pub fn remove(&self, snapshot: &SnapshotDir, id: &str) -> io::Result<()> {
        write_atomically(&snapshot.path(MARKER), &serde_json::to_vec(&Marker { id: id.into() })?)?;
        for (file, ranges) in &self.0 {
            for range in ranges {
                fallocate(
                    file,
                    FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE,
                    range.start,
                    range.end - range.start,
                )?;
            }
        }
        Ok(())
    }
}

/// Returns the ID under which the bucket has the snapshot's pages, if the snapshot lacks them.
pub fn id(snapshot: &SnapshotDir) -> io::Result<Option<String>> {
    match std::fs::read(snapshot.path(MARKER)) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        json => Ok(Some(serde_json::from_slice::<Marker>(&json?)?.id)),
    }
}

/// Puts back what [`OwnPages::send`] has sent under `id`, and which `frame` has in the form of an export's frame.
pub fn restore(snapshot: &SnapshotDir, id: &str, mut frame: impl Read, reserve: &Reserve) -> io::Result<()> {
    let mut head = vec![0; id.len()];
    frame.read_exact(&mut head)?;
    if head != id.as_bytes() {
        return Err(ErrorKind::InvalidData.into());
    }
    for file in open_files(snapshot)? {
        let length = file.metadata()?.len();
        while let Some((offset, pages)) = read_run(&mut frame)? {
            if offset.saturating_add(pages.len() as u64) > length {
                return Err(ErrorKind::InvalidData.into());
            }
            reserve.check_free_space()?;
            file.write_all_at(&pages, offset)?;
        }
        file.sync_data()?;
    }
    // The bucket's copy is given up only if the memory is right. Otherwise the next wake fetches it again.
    snapshot.verify()?;
    forget(snapshot)
}

/// Records durably that the snapshot needs nothing of the bucket.
pub fn forget(snapshot: &SnapshotDir) -> io::Result<()> {
    snapshot.dir().remove(MARKER)?;
    snapshot.sync_dir()
}

fn open_files(snapshot: &SnapshotDir) -> io::Result<Vec<File>> {
    let dir = snapshot.dir();
    [MEMORY].into_iter().chain(dir.has(SPILL).then_some(SPILL)).map(|name| dir.open(name)).collect()
}
