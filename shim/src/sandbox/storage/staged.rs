//! The survey of a container's staged directories, by which `smolder apply` knows what the host has changed.

use std::fs;
use std::path::PathBuf;

use smolder_changes::Baseline;
use smolder_store::Staged;
use smolder_store::layout::snapshot::{BASELINE, staged_blob};

use super::Storage;
use crate::error::{Context, Result, blocking};
use crate::host::ignore_not_found;
use crate::sandbox::OWN;
use crate::sandbox::checkpoints::Source;
use crate::sandbox::owner::Sandbox;

impl Storage {
    pub fn survey(&self) -> PathBuf {
        self.folder.join(BASELINE)
    }
}

impl Sandbox {
    async fn note_staged(&mut self) -> Result<Vec<Staged>> {
        let own = &self.containers[OWN];
        let shares = own.upper.staged.iter().map(|&share| &own.shares[share].1);
        let staged: Vec<_> = shares
            .map(|share| Staged { path: share.destination.clone(), source: share.source.clone() })
            .collect();
        self.rearrange(|arrangement| arrangement.staged.clone_from(&staged)).await.map(|()| staged)
    }

    /// Changes that an earlier task has saved keep the survey that they had.
    pub async fn survey_staged(&mut self) -> Result<()> {
        let (staged, file) = (self.note_staged().await?, self.storage.survey());
        if staged.is_empty() || (file.exists() && file.with_file_name(staged_blob(1)).exists()) {
            return Ok(());
        }
        let (mut survey, most) = (Baseline::default(), self.config.limits.image_entries as usize);
        let taken = blocking(move || {
            staged.iter().try_for_each(|Staged { path, source }| {
                survey.add(path, source, most).context(format_args!("stage {source:?}"))
            })?;
            survey.save(&file).context("write to the snapshot")
        });
        taken.await
    }

    /// An export has none. The container then keeps its own, and a new one takes the host's files as they are now.
    pub async fn inherit_survey(&mut self, source: &Source) -> Result<()> {
        let (theirs, ours) = (source.checkpoint.files.path(BASELINE), self.storage.survey());
        if theirs.exists() {
            ignore_not_found(fs::remove_file(&ours))
                .and_then(|()| fs::hard_link(theirs, ours))
                .context("write to the snapshot")?;
        } else if !ours.exists() {
            return self.survey_staged().await;
        }
        self.note_staged().await.map(drop)
    }
}
