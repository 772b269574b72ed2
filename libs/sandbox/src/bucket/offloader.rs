//! Moves the memory of a sandbox that has slept for long to the bucket, and brings it back.

use std::io;
use std::time::Duration;

use smolder_vm_snapshot::transfer::Job;
use smolder_vm_snapshot::{SnapshotDir, offload};
use tokio::sync::watch;

use super::Bucket;
use crate::error::{Context, Error, Result};
use crate::log::Operation;

/// After a failure, the next attempt comes at least this much later.
const MIN_RETRY_DELAY: Duration = Duration::from_secs(60);

/// The offloading of one snapshot.
pub struct Offloader {
    bucket: Option<Bucket>,
    dir: SnapshotDir,
    /// The background task has the only receiver, and ends at the next message.
    stop: watch::Sender<()>,
}

impl Offloader {
    /// Without a `bucket`, nothing is ever offloaded.
    pub fn new(bucket: Option<Bucket>, dir: SnapshotDir) -> Self {
        Self { bucket, dir, stop: watch::Sender::new(()) }
    }

    /// Offloads the snapshot after the configured time, and not before `compacted` is done. Then calls `on_offloaded`. The caller
    /// must call [`Self::stop`] before it uses the snapshot again.
    pub fn schedule(
        &self,
        compacted: impl Future<Output = ()> + 'static,
        on_offloaded: impl FnOnce() + 'static,
    ) {
        let Some((bucket, delay)) =
            self.bucket.clone().zip(self.bucket.as_ref().and_then(|bucket| bucket.offload_after))
        else {
            return;
        };
        let job = Job::Offload { namespace: bucket.namespace.clone(), dir: self.dir.0.clone() };
        let mut stop = self.stop.subscribe();
        tokio::task::spawn_local(async move {
            tokio::select! {
                biased;
                _ = stop.changed() => return,
                _ = async { tokio::join!(compacted, tokio::time::sleep(delay)) } => {}
            }
            while let Some(result) = attempt(&bucket, &job, &mut stop).await {
                if result.is_ok() {
                    return on_offloaded();
                }
                if tokio::time::timeout(delay.max(MIN_RETRY_DELAY), stop.changed()).await.is_ok() {
                    return;
                }
            }
        });
    }

    /// Cancels the offloading, and waits until it can change no file any more.
    pub async fn stop(&self) {
        self.stop.send_replace(());
        self.stop.closed().await;
    }

    /// Returns the ID under which the bucket has the snapshot's memory, if the snapshot lacks that memory.
    pub fn id(&self) -> Result<Option<String>> {
        offload::id(&self.dir).context("read the snapshot")
    }

    /// Cancels the offloading, and brings back what has been offloaded.
    pub async fn fetch(&self) -> Result<()> {
        self.stop().await;
        let Some(id) = self.id()? else { return Ok(()) };
        let fail = |cause| {
            Error::Store(io::Error::other(format!(
                "its memory is in the bucket, and cannot be fetched: {cause}"
            )))
        };
        let bucket =
            self.bucket.as_ref().ok_or_else(|| fail("the configuration has no [remote]".to_owned()))?;
        let log = Operation::begin("fetch", "offloaded");
        let fetched =
            bucket.run(&Job::Fetch { namespace: bucket.namespace.clone(), dir: self.dir.0.clone() }).await;
        log.end(fetched).map_err(|error| fail(error.to_string()))?;
        bucket.discard(id);
        Ok(())
    }

    /// Gives up the offloaded memory of a snapshot that will never be loaded.
    pub fn abandon(&self) -> Result<()> {
        let Some(id) = self.id()? else { return Ok(()) };
        offload::forget(&self.dir).context("give the snapshot up")?;
        self.bucket.iter().for_each(|bucket| bucket.discard(id.clone()));
        Ok(())
    }
}

/// Runs `job` once. Returns `None` if it was stopped.
async fn attempt(bucket: &Bucket, job: &Job, stop: &mut watch::Receiver<()>) -> Option<Result<()>> {
    let log = Operation::begin("offload", "sleep");
    let mut transfer = match bucket.start(job) {
        Ok(transfer) => transfer,
        Err(error) => return Some(log.end(Err(error))),
    };
    tokio::select! {
        result = transfer.finish() => Some(log.end(result)),
        _ = stop.changed() => {
            transfer.end().await;
            None
        }
    }
}
