//! A container's staged directories and their baseline. The baseline records the size and timestamps of the host's
//! files when they were staged, so that `smolder apply` can tell what the host has changed since.

use std::fs;
use std::path::{Path, PathBuf};

use smolder_changes::Baseline;
use smolder_config::Config;
use smolder_store::layout::snapshot::{BASELINE, staged_blob};
use smolder_store::{Staged, ignore_not_found};
use smolder_vm_snapshot::SnapshotDir;

use super::config::ConfigFile;
use crate::containers::Container;
use crate::error::{Context, Result};
use crate::task::blocking;

pub struct StagedDirs {
    /// The directories' paths in the container, in the order of their tree numbers.
    paths: Vec<PathBuf>,
    baseline: PathBuf,
    max_entries: usize,
}

impl StagedDirs {
    pub(super) fn new(snapshot_dir: &Path, paths: Vec<PathBuf>, config: &Config) -> Self {
        Self {
            paths,
            baseline: snapshot_dir.join(BASELINE),
            max_entries: config.limits.image_entries as usize,
        }
    }

    pub fn paths(&self) -> &[PathBuf] {
        &self.paths
    }

    pub fn baseline(&self) -> &Path {
        &self.baseline
    }

    /// Records the baseline for a new guest. If an earlier task has saved changes, they keep the baseline they had.
    pub async fn record_baseline(&self, config: &mut ConfigFile, container: &Container) -> Result<()> {
        let dirs = save_sources(config, container).await?;
        let has_saved_changes = self.baseline.exists()
            && (self.baseline.with_file_name(staged_blob(1)).exists() || container.upper.is_kept_on_disk());
        if dirs.is_empty() || has_saved_changes {
            return Ok(());
        }
        let file = self.baseline.clone();
        let max_entries = self.max_entries;
        blocking(move || {
            let mut baseline = Baseline::default();
            for Staged { path, source } in &dirs {
                baseline.add(path, source, max_entries).context(format_args!("stage {source:?}"))?;
            }
            baseline.save(&file).context("write to the snapshot")
        })
        .await
    }

    /// Takes a checkpoint's baseline. An imported checkpoint has none. The container then keeps its own baseline, or
    /// records one of the host's files as they are now.
    pub async fn inherit_baseline(
        &self,
        config: &mut ConfigFile,
        container: &Container,
        checkpoint: &SnapshotDir,
    ) -> Result<()> {
        let inherited = checkpoint.path(BASELINE);
        if inherited.exists() {
            ignore_not_found(fs::remove_file(&self.baseline)).context("write to the snapshot")?;
            fs::hard_link(inherited, &self.baseline).context("write to the snapshot")?;
        } else if !self.baseline.exists() {
            return self.record_baseline(config, container).await;
        }
        save_sources(config, container).await.map(drop)
    }
}

/// Stores where the staged directories are on the host, for `smolder diff` to read when the container has no task.
async fn save_sources(config: &mut ConfigFile, container: &Container) -> Result<Vec<Staged>> {
    let shares = container.upper.staged_shares().iter().map(|&index| &container.shares[index].1);
    let dirs: Vec<_> = shares
        .map(|share| Staged { path: share.destination.clone(), source: share.source.clone() })
        .collect();
    config.update(|config| config.staged.clone_from(&dirs)).await?;
    Ok(dirs)
}
