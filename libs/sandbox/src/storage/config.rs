//! The storage configuration in a container's containerd snapshot, which lasts from one task to the next.

use std::path::{Path, PathBuf};

use smolder_store::StorageConfig;

use crate::error::{Context, Result};
use crate::task::blocking;

/// The configuration in memory, which is always equal to the one on disk.
pub struct ConfigFile {
    snapshot_dir: PathBuf,
    config: StorageConfig,
}

impl ConfigFile {
    pub(super) fn load(snapshot_dir: &Path) -> Result<Self> {
        let config = StorageConfig::load(snapshot_dir).context("read the snapshot")?;
        Ok(Self { snapshot_dir: snapshot_dir.into(), config })
    }

    pub fn get(&self) -> &StorageConfig {
        &self.config
    }

    /// Changes the configuration durably. After a failure it is as it was.
    pub async fn update(&mut self, change: impl FnOnce(&mut StorageConfig)) -> Result<()> {
        let mut next = self.config.clone();
        change(&mut next);
        if next != self.config {
            let dir = self.snapshot_dir.clone();
            self.config =
                blocking(move || next.save(&dir).map(|()| next)).await.context("write to the snapshot")?;
        }
        Ok(())
    }
}
