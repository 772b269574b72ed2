//! Reads the snapshots' records at start-up, and decides what must be kept for the sake of damaged ones.
//!
//! A snapshot whose record is unreadable is logged and left out of the index, and its directory is not
//! touched. Nobody knows which parent, blob and image such a record names, so all candidates are pinned until
//! the next start. Restoring the record and restarting therefore brings the snapshot back whole.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use super::error::Result;
use super::index::Index;
use super::layout::{self, Layout};
use super::record::State;

/// What the directory of snapshots holds.
pub struct Scan {
    /// The snapshots that can be served.
    pub index: Index,
    pub pins: Pins,
    /// The directories of snapshots whose creation or removal a crash cut short.
    pub leftovers: Vec<PathBuf>,
}

/// The paths of the blobs, images and committed snapshots that a damaged snapshot may need.
///
/// A record can only name what existed before the snapshotter started, so nothing that is made later is
/// pinned.
#[derive(Default)]
pub struct Pins(HashSet<PathBuf>);

impl Pins {
    /// Pins everything that a snapshot with an ID of up to `max_damaged_id` may need.
    fn new(layout: &Layout, index: &Index, max_damaged_id: u64) -> Result<Self> {
        let mut paths = HashSet::new();
        paths.extend(layout::list(&layout.blobs_dir())?);
        paths.extend(layout::list(&layout.images_dir())?);
        for record in index.records() {
            // A parent always has a lower ID than its children.
            if record.id < max_damaged_id && matches!(record.state, State::Committed(_)) {
                paths.insert(layout.snapshot_dir(record.id));
            }
        }
        Ok(Self(paths))
    }

    /// Returns whether the blob, image directory or snapshot directory at `path` must be kept.
    pub fn contains(&self, path: &Path) -> bool {
        self.0.contains(path)
    }
}

/// Reads all records. Fails only if one of the store's own directories cannot be listed.
pub fn scan(layout: &Layout) -> Result<Scan> {
    let mut index = Index::default();
    let mut leftovers = Vec::new();
    let mut damaged_ids = Vec::new();
    for id in snapshot_ids(layout)? {
        match layout.load_record(id) {
            Ok(Some(record)) => {
                // A key can be taken again while its first record is unreadable. Clients know the newer one.
                if let Some(older) = index.insert(record) {
                    let path = layout.record(older.id);
                    tracing::error!(
                        key = older.key,
                        ?path,
                        "not serving a snapshot whose key a newer one has"
                    );
                    damaged_ids.push(older.id);
                }
            }
            Ok(None) => leftovers.push(layout.snapshot_dir(id)),
            Err(error) => {
                tracing::error!(id, %error, "not serving a snapshot whose record is unreadable");
                damaged_ids.push(id);
            }
        }
    }

    let orphan_ids = orphan_ids(layout, &index);
    if !orphan_ids.is_empty() {
        // No crash removes a parent before its children, so a directory without a record may be that parent.
        leftovers.clear();
        damaged_ids.extend(orphan_ids);
    }

    let Some(&max_damaged_id) = damaged_ids.iter().max() else {
        return Ok(Scan { index, pins: Pins::default(), leftovers });
    };
    tracing::warn!(
        ids = ?damaged_ids,
        "keeping all existing layers and images for damaged snapshots; \
         restore their records or remove their directories, and restart the snapshotter"
    );
    let pins = Pins::new(layout, &index, max_damaged_id)?;
    Ok(Scan { index, pins, leftovers })
}

/// Returns the IDs of the snapshots' directories in ascending order, and logs any other entry beside them.
fn snapshot_ids(layout: &Layout) -> Result<Vec<u64>> {
    let mut ids = Vec::new();
    for path in layout::list(&layout.snapshots_dir())? {
        let id = path.file_name().and_then(|name| name.to_str()?.parse().ok());
        match id {
            // An entry that cannot be inspected may be a snapshot, so only a known file counts as stray.
            Some(id) if layout.snapshot_dir(id) == path && !path.is_file() => ids.push(id),
            _ => tracing::warn!(?path, "ignoring an entry that is not a snapshot's directory"),
        }
    }
    ids.sort_unstable();
    Ok(ids)
}

/// Logs the snapshots whose parent is not in the index, and returns their IDs.
///
/// These snapshots are still served, since they work as long as the disk of their image exists.
fn orphan_ids(layout: &Layout, index: &Index) -> Vec<u64> {
    let mut ids = Vec::new();
    for record in index.records() {
        if let Err(error) = index.parent_of(record) {
            tracing::error!(path = ?layout.record(record.id), %error, "found a snapshot without its parent");
            ids.push(record.id);
        }
    }
    ids
}
