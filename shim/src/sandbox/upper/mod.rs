//! A container's upper in the guest, and its copy in the container's snapshot. What host tools write
//! to the snapshot goes into the guest when it next starts or resumes.

mod save;
mod seed;

use std::path::PathBuf;
use std::time::Duration;

use smolder_erofs::Limits;
use smolder_proto::Piece;
use smolder_store::layout::snapshot;
use smolder_upper::weight;

use crate::agent::AgentClient;
use crate::error::{Error, Result};
use crate::rootfs::Writable;

/// The way between one container's upper and its snapshot.
#[derive(Clone)]
pub struct Upper {
    pub link: AgentClient,
    /// `None` for a view.
    pub writable: Option<Writable>,
    /// In that snapshot.
    pub sandbox_folder: PathBuf,
    pub size: smolder_config::Upper,
    /// The share of each staged directory, in a guest that has booted for this task.
    pub staged: Vec<usize>,
    pub most_entries: u32,
    pub timeout: Duration,
}

/// What a guest's pieces may still come to.
pub struct Room(pub u64);

impl Room {
    pub fn take(&mut self, pieces: &[Piece]) -> Result<()> {
        let rest = self.0.checked_sub(pieces.iter().map(weight).sum::<usize>() as u64);
        self.0 = rest.ok_or_else(|| Error::Guest("the guest sent more than its upper can hold".into()))?;
        Ok(())
    }
}

impl Upper {
    /// Holes cost nothing, so a blob's size is bounded by its address space and by the stream's length.
    fn blob_limits(&self) -> Limits {
        Limits { layer_bytes: u64::MAX, entries: self.most_entries }
    }

    /// The most that its pieces can come to. Names, and the pieces themselves, are not charged to its size.
    pub fn room(&self) -> u64 {
        self.size.size.0 + (self.size.inodes + self.size.size.0 / 4096) * 1024
    }

    /// Its root's, and those of its staged directories.
    fn trees(&self) -> impl Iterator<Item = u32> + use<> {
        (0..).take(self.staged.len() + 1)
    }

    /// Whether the container has files of its own from an earlier task.
    pub fn has_been_saved(&self) -> bool {
        self.writable.as_ref().is_some_and(|writable| writable.dir.join(snapshot::SAVED_BLOB).exists())
    }
}

fn blob_name(tree: u32) -> String {
    if tree == 0 { snapshot::SAVED_BLOB.into() } else { snapshot::staged_blob(tree) }
}
