//! The blobs: one EROFS file for each layer.
//!
//! A blob is named by its content, so equal layers are one file. A blob is kept as long as a record names it.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use smolder_store::integrity;
use tempfile::NamedTempFile;

use super::error::{Context, Result};
use super::keyed_mutex::KeyedMutex;
use super::layout::{self, Layout};
use super::record::Layer;

/// The directory of blobs.
pub struct Blobs {
    layout: Layout,
    /// Whether a blob is checked against its recorded digest before it is used.
    verify: bool,
    /// Keeps a blob from being removed between its insertion and the saving of a record that names it.
    locks: KeyedMutex<PathBuf>,
}

/// A blob that is written but not yet stored.
pub struct NewBlob {
    pub name: String,
    pub file: NamedTempFile,
    pub digest: [u8; 32],
    pub inodes: u64,
}

impl Blobs {
    pub fn new(layout: Layout, verify: bool) -> Self {
        Self { layout, verify, locks: KeyedMutex::default() }
    }

    pub fn are_verified(&self) -> bool {
        self.verify
    }

    /// Stores `blob` unless an equal blob exists, and calls `save_record` while the blob cannot be removed.
    pub fn insert(&self, blob: NewBlob, save_record: impl FnOnce(Layer) -> Result<()>) -> Result<()> {
        let path = self.layout.blob(&blob.name);
        let _lock = self.locks.lock(path.clone());
        if !path.exists() {
            layout::publish(blob.file, blob.digest, &path)?;
        }
        let bytes = path.metadata().context("read", &path)?.blocks() * 512;
        save_record(Layer { blob: blob.name, bytes, inodes: blob.inodes })
    }

    /// Opens blobs to make something from them.
    ///
    /// If the configuration has `verify` on, a blob that has changed is refused. A disk that was made from
    /// such a blob would get a valid digest of its own, which would hide the change.
    pub fn open(&self, paths: &[PathBuf]) -> Result<Vec<File>> {
        let mut blobs = Vec::new();
        for path in paths {
            let blob = File::open(path).context("open", path)?;
            if self.verify {
                integrity::require(&blob).context("use", path)?;
            }
            blobs.push(blob);
        }
        Ok(blobs)
    }

    /// Removes the blob at `path` unless `is_used`, which is asked while the blob cannot gain a user.
    pub fn release(&self, path: &Path, is_used: impl FnOnce() -> bool) -> Result<()> {
        let _lock = self.locks.lock(path.into());
        if is_used() { Ok(()) } else { layout::delete(path) }
    }
}
