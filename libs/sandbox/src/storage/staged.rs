//! A container's staged directories and their baseline. The baseline records the size and timestamps of the host's
//! files when they were staged, so that `smolder apply` can tell what the host has changed since.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use prost::Message;
use smolder_changes::Baseline;
use smolder_config::Config;
use smolder_proto::Applied;
use smolder_store::layout::snapshot::{APPLIED, BASELINE};
use smolder_store::{Staged, ignore_not_found};
use smolder_vm_snapshot::SnapshotDir;

use super::config::ConfigFile;
use crate::agent::AgentClient;
use crate::containers::Container;
use crate::error::{Context, Error, Result};
use crate::spec::Share;
use crate::task::blocking;

/// The most applied entries in one request to the guest.
const MAX_RELEASED_AT_ONCE: usize = 256;

pub struct StagedDirs {
    /// The directories' paths in the container, in the order of their tree numbers.
    paths: Vec<PathBuf>,
    /// The share beneath each directory, with its number, once a pod's guest has mounted the directories. They then
    /// outlast the pod's containers.
    pod_shares: Vec<(usize, Share)>,
    baseline: PathBuf,
    max_entries: usize,
}

impl StagedDirs {
    pub(super) fn new(snapshot_dir: &Path, paths: Vec<PathBuf>, config: &Config) -> Self {
        Self {
            paths,
            pod_shares: Vec::new(),
            baseline: snapshot_dir.join(BASELINE),
            max_entries: config.limits.image_entries as usize,
        }
    }

    pub fn paths(&self) -> &[PathBuf] {
        &self.paths
    }

    /// Returns the container's share beneath each directory, with its number. A pod's container may have none.
    pub fn shares_of(&self, container: &Container) -> Vec<(usize, Share)> {
        let find = |path: &PathBuf| container.shares.iter().rfind(|(_, share)| share.destination == *path);
        self.paths.iter().filter_map(find).cloned().collect()
    }

    pub fn pod_shares(&self) -> &[(usize, Share)] {
        &self.pod_shares
    }

    /// Records that a pod's guest has the staged directories on the shares of `container`.
    pub fn keep_for_pod(&mut self, container: &Container) {
        self.pod_shares = self.shares_of(container);
    }

    pub fn baseline(&self) -> &Path {
        &self.baseline
    }

    /// Returns the file with the entries that have been applied, and that the guest has yet to release.
    pub fn applied(&self) -> PathBuf {
        self.baseline.with_file_name(APPLIED)
    }

    /// Returns whether [`Self::release_applied`] has work to do. The guest agent of release 0.1.0 cannot release
    /// anything, so the entries then wait for the container's next guest.
    pub fn has_applied(&self, agent: &AgentClient) -> bool {
        !self.paths.is_empty() && agent.speaks_version_6() && self.applied().exists()
    }

    /// Has the guest release the entries that have been applied, so that their paths follow the host again.
    pub async fn release_applied(&self, agent: &AgentClient) -> Result<()> {
        if !self.has_applied(agent) {
            return Ok(());
        }
        let path = self.applied();
        let bytes = match blocking(move || fs::read(path)).await {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
            read => read.context("read the list of applied files")?,
        };
        for entries in
            Applied::decode(&bytes[..]).map_err(Error::invalid)?.entries.chunks(MAX_RELEASED_AT_ONCE)
        {
            agent.release(Applied { entries: entries.into() }).await?;
        }
        // If another apply has added to the file meanwhile, that apply asks for a release again.
        let path = self.applied();
        let remove = move || if fs::read(&path)? == bytes { fs::remove_file(path) } else { Ok(()) };
        ignore_not_found(blocking(remove).await).context("write to the snapshot")
    }

    /// Records the baseline for a new guest. If an earlier task has saved changes, they keep the baseline they had.
    pub async fn record_baseline(&self, config: &mut ConfigFile, container: &Container) -> Result<()> {
        let dirs = self.save_sources(config, container).await?;
        let has_saved_changes =
            self.baseline.exists() && (container.upper.has_been_saved() || container.upper.is_kept_on_disk());
        if dirs.is_empty() || has_saved_changes {
            return Ok(());
        }
        ignore_not_found(fs::remove_file(self.applied())).context("write to the snapshot")?;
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
        ignore_not_found(fs::remove_file(self.applied())).context("write to the snapshot")?;
        ignore_not_found(fs::hard_link(checkpoint.path(APPLIED), self.applied()))
            .context("write to the snapshot")?;
        let inherited = checkpoint.path(BASELINE);
        if inherited.exists() {
            ignore_not_found(fs::remove_file(&self.baseline)).context("write to the snapshot")?;
            fs::hard_link(inherited, &self.baseline).context("write to the snapshot")?;
        } else if !self.baseline.exists() {
            return self.record_baseline(config, container).await;
        }
        self.save_sources(config, container).await.map(drop)
    }

    /// Stores where the staged directories are on the host, for `smolder diff` to read when the container has no task.
    async fn save_sources(&self, config: &mut ConfigFile, container: &Container) -> Result<Vec<Staged>> {
        let shares = self.shares_of(container).into_iter();
        let dirs: Vec<_> =
            shares.map(|(_, share)| Staged { path: share.destination, source: share.source }).collect();
        config.update(|config| config.staged.clone_from(&dirs)).await?;
        Ok(dirs)
    }

    /// Has the guest mount each directory over the share that `container` has for it.
    pub async fn mount(&self, container: &Container) -> Result<()> {
        // Tree 0 is the container's root.
        for (tree, (share, _)) in (1..).zip(self.shares_of(container)) {
            container.agent.stage(tree, share.try_into().map_err(Error::invalid)?).await?;
        }
        Ok(())
    }
}
