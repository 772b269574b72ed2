//! How snapshots get their blobs, and when blobs go. A blob is named by its content, so equal
//! layers are one file, and it is kept exactly as long as a record names it.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use smolder_store::layout::snapshot;
use tempfile::NamedTempFile;

use super::error::{Doing, Error, Result};
use super::images::Keep;
use super::record::{Layer, Record, State};
use super::{Store, host_mount, layout, saved};
use crate::unpack::{self, Unpacked};

impl Store {
    /// The key of the snapshot that has this upper and is there to be unpacked into.
    pub fn unpacking_into(&self, upper: &Path) -> Option<String> {
        let index = self.index();
        let mut unpacking =
            index.records.values().filter(|record| matches!(record.state, State::Unpacking(_)));
        unpacking.find(|record| self.layout.upper(record.id) == upper).map(|record| record.key.clone())
    }

    pub fn apply(&self, key: &str, layer: impl Read + Send) -> Result<Unpacked> {
        let draft = self.layout.draft()?;
        let unpacked = unpack::unpack(layer, draft.as_file(), self.limits)?;
        if unpacked.summary.links_down {
            let mut blobs = self.open_blobs(&self.blobs_beneath(&self.stat(key)?)?)?;
            blobs.push(draft.reopen().doing("open", draft.path())?);
            smolder_erofs::check_chain(&blobs, self.limits)?;
        }
        let name = format!("tar-{}", unpacked.diff_id);
        self.adopt(key, draft, unpacked.digest, name, unpacked.summary.inodes, |state, layer| match state {
            State::Unpacking(None) => Some(State::Unpacking(Some(layer))),
            _ => None,
        })?;
        Ok(unpacked)
    }

    pub(super) fn seal_in_background(self: &Arc<Self>, key: String) {
        let store = Arc::clone(self);
        std::thread::spawn(move || match store.seal(&key) {
            Ok(()) | Err(Error::NotFound(_)) => {}
            // The upper stays, and whoever needs the layer tries again and gets the error.
            Err(error) => tracing::warn!("cannot make a layer of {key:?}: {error}"),
        });
    }

    /// Turns a committed snapshot's upper into a blob, or waits for whoever is doing so.
    pub(super) fn seal(&self, key: &str) -> Result<()> {
        let record @ Record { id, state: State::Sealing, .. } = self.stat(key)? else { return Ok(()) };
        let _turn = self.turns.take(&self.layout.snapshot(id).to_string_lossy());
        if self.stat(key)?.state != State::Sealing {
            return Ok(());
        }
        if !self.layout.upper(id).exists() {
            return Err(Error::WrongState(
                key.into(),
                "was in a tmpfs, and the host restarted before it was stored",
            ));
        }
        let draft = self.layout.draft()?;
        let folder = self.layout.snapshot(id);
        saved::refresh(&folder)?;
        let uppers: Vec<_> = [self.layout.upper(id)].into_iter().chain(saved::mount(&folder)?).collect();
        let pieces = smolder_upper::Pieces::of(&uppers).doing("read the upper in", &folder)?;
        let summary = smolder_erofs::blob_from_upper(pieces, draft.as_file(), self.limits)?;
        let digest = layout::digest(&draft)?;
        let name = format!("dir-{}", hex::encode(digest));
        self.adopt(key, draft, digest, name, summary.inodes, |_, layer| Some(State::Committed(layer)))?;
        self.drop_uppers(&record)?;
        // A build commits step after step, and has no more use for the disk of the one before.
        record.parent.map_or(Ok(()), |parent| self.release_image(&parent.image, Keep::WhileMounted))
    }

    /// Removes what a committed snapshot had while it was active.
    pub(super) fn drop_uppers(&self, record: &Record) -> Result<()> {
        let (folder, writable) = (self.layout.snapshot(record.id), self.layout.writable(record.id));
        saved::discard(&folder)?;
        host_mount::unmount(&writable).doing("unmount", &writable)?;
        [writable, folder.join(snapshot::LOWER), folder.join(snapshot::DISK)]
            .iter()
            .try_for_each(|path| layout::delete(path))
    }

    /// Stores the draft, unless an equal blob is there, and moves the snapshot to its next state.
    fn adopt(
        &self,
        key: &str,
        draft: NamedTempFile,
        digest: [u8; 32],
        blob: String,
        inodes: u64,
        next: impl FnOnce(&State, Layer) -> Option<State>,
    ) -> Result<()> {
        let path = self.layout.blob(&blob);
        let adopted = {
            let _turn = self.turns.take(&path.to_string_lossy());
            if !path.exists() {
                layout::publish_sealed(draft, digest, &path)?;
            }
            let bytes = path.metadata().doing("read", &path)?.blocks() * 512;
            let mut index = self.index();
            index.get(key).cloned().and_then(|record| {
                let state = next(&record.state, Layer { blob, bytes, inodes });
                let state = state.ok_or(Error::WrongState(key.into(), "already has a layer"))?;
                let record = Record { state, ..record };
                self.layout.save(&record)?;
                index.records.insert(key.into(), record);
                Ok(())
            })
        };
        adopted.or_else(|error| self.release_blob(&path).and(Err(error)))
    }

    /// The blobs of all its ancestors, lowest first.
    pub(super) fn blobs_beneath(&self, record: &Record) -> Result<Vec<PathBuf>> {
        let mut paths = Vec::new();
        {
            let index = self.index();
            let mut record = record;
            while let Some(parent) = &record.parent {
                record = index.get(&parent.key)?;
                paths.extend(record.layer().map(|layer| self.layout.blob(&layer.blob)));
            }
        }
        paths.reverse();
        Ok(paths)
    }

    /// Nothing is made from a blob that has changed, if the configuration says so: its own digest would then vouch for that.
    pub(super) fn open_blobs(&self, paths: &[PathBuf]) -> Result<Vec<File>> {
        let open = |path: &PathBuf| {
            let blob = File::open(path).doing("open", path)?;
            if self.verifies {
                smolder_store::integrity::require(&blob).doing("use", path)?;
            }
            Ok(blob)
        };
        paths.iter().map(open).collect()
    }

    pub(super) fn release_blob(&self, path: &Path) -> Result<()> {
        let _turn = self.turns.take(&path.to_string_lossy());
        let name = path.file_stem().unwrap_or_default();
        let used = self.index().records.values().filter_map(Record::layer).any(|layer| *layer.blob == *name);
        if used { Ok(()) } else { layout::delete(path) }
    }

    pub(super) fn sweep_blobs(&self) -> Result<()> {
        layout::list(&self.layout.blobs())?.iter().try_for_each(|path| self.release_blob(path))
    }
}
