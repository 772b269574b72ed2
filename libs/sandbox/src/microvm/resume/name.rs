//! A pod's exclusive hold on the name in its `smolder.resume`.

use std::fmt::Display;
use std::fs::File;
use std::time::{Duration, UNIX_EPOCH};

use smolder_store::time::now_millis;
use smolder_vm_snapshot::transfer::Job;
use smolder_vm_snapshot::{StateDir, StateRecord};
use tokio::time::Instant;

use crate::bucket::Bucket;
use crate::error::{Context, Error, Result};
use crate::log::Operation;
use crate::microvm::resources::SandboxSpec;
use crate::task::blocking;
use crate::text::printable;

/// In the annotation, this text stands for the pod's own name.
const POD_NAME: &str = "$(POD_NAME)";
/// How long to wait before a failed push is tried again.
const RETRY_DELAY: Duration = Duration::from_secs(5);

/// A name that no other pod on this node can take. After [`Self::claim`], no pod on another node can either.
pub struct ClaimedName {
    dir: StateDir,
    bucket: Option<Bucket>,
    _lock: File,
}

impl ClaimedName {
    /// Locks the name that `annotation` gives.
    pub async fn lock(spec: &SandboxSpec, annotation: &str) -> Result<Self> {
        let name = spec.checkpoint_name(&annotation.replace(POD_NAME, spec.short_name()));
        let dir = StateDir::new(
            &spec.config,
            name.map_err(|error| Error::Invalid(format!("smolder.resume: {error}")))?,
        );
        let bucket = spec.bucket.clone();
        let lock = move || {
            let lock = dir.lock()?;
            dir.settle()?;
            Ok(Self { _lock: lock, dir, bucket })
        };
        blocking(lock).await.map_err(Error::Store)
    }

    pub fn dir(&self) -> &StateDir {
        &self.dir
    }

    /// Takes the name in the bucket. Afterwards the directory has the name's latest state, unless there is none or it has expired.
    pub async fn claim(&self, spec: &SandboxSpec) -> Result<()> {
        let dir = self.dir.clone();
        let settings = spec.config.resume.clone();
        let remove_expired = move || match dir.record() {
            Ok(Some(record)) if settings.has_expired(record.unix_millis) => dir.remove_state(),
            _ => Ok(()),
        };
        blocking(remove_expired).await.context("remove an expired state")?;

        let Some(bucket) = &self.bucket else {
            let dir = self.dir.clone();
            return blocking(move || dir.detach_from_bucket()).await.context("take the pod's state");
        };
        let name = self.dir.name().to_string();
        let log = Operation::begin("claim", "request").checkpoint(&name);
        let claimed = bucket.run(&Job::Claim { name: name.clone(), pod: spec.short_name().into() }).await;
        log.end(claimed).map_err(|cause| Error::Transition(format!("cannot take the state {name}: {cause}")))
    }

    /// Makes sure, durably, that no other pod continues the state.
    pub async fn spend(&self) -> Result<()> {
        let dir = self.dir.clone();
        blocking(move || dir.spend()).await.context("mark the pod's state as used")
    }

    /// Removes the state that the pod has continued, and the pod's files, so that nothing brings the pod back.
    pub async fn remove_used_and_files(&self) -> Result<()> {
        let dir = self.dir.clone();
        blocking(move || dir.remove_used_and_files()).await.context("remove the pod's last state")
    }

    /// Returns a warning for a pod that has no guest to continue, if a crash has lost directories or has left a recoverable state. `state` is the
    /// files-only state that the pod continues, if there is one.
    pub async fn crash_warning(&self, state: Option<&StateRecord>) -> Option<String> {
        let dir = self.dir.clone();
        let recoverable = blocking(move || dir.recoverable_record()).await.ok().flatten();
        let mut remarks = Vec::new();
        if let Some(state) = state.filter(|state| !state.lost_directories.is_empty()) {
            remarks.push(format!(
                "some or all of the files in these directories were deleted with that pod: {:.500}",
                state.lost_directories.join(", ")
            ));
        }
        if let Some(recoverable) = recoverable {
            let time = describe_time(&recoverable);
            remarks
                .push(format!("`smolder state recover {}` brings back the state of {time}", self.dir.name()));
        }
        (!remarks.is_empty())
            .then(|| printable(&format!("an earlier pod of this name has crashed; {}", remarks.join("; "))))
    }

    /// Pushes the directory's state, and lets any pod take the name. If that still fails after `patience`, only a pod on this node can
    /// take the name, until `smolder tidy` has pushed the state.
    pub async fn release(self, patience: Duration) {
        let dir = self.dir.clone();
        if let Err(error) = blocking(move || dir.settle()).await {
            // The name stays with this node, because a pod on another node would start without the files.
            return tracing::error!("the name is not released until `smolder tidy` succeeds: {error}");
        }
        let Some(bucket) = &self.bucket else { return };
        let name = self.dir.name().to_string();
        let deadline = Instant::now() + patience;
        loop {
            let log = Operation::begin("push-state", "stop").checkpoint(&name);
            if log.end(bucket.run(&Job::Release(name.clone())).await).is_ok()
                || Instant::now() + RETRY_DELAY > deadline
            {
                return;
            }
            tokio::time::sleep(RETRY_DELAY).await;
        }
    }
}

/// Returns when a state was saved. Its record may have come from the bucket, so the time is kept in range.
fn describe_time(state: &StateRecord) -> impl Display {
    humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_millis(state.unix_millis.min(now_millis())))
}
