//! Keeps a new clone from starting from a cached checkpoint whose name has since been pushed with other contents.
//!
//! A slow bucket gets all of `remote.timeout` to answer. A cached checkpoint needs no bucket, though, so once a request has failed, the
//! clones of the next few minutes wait only briefly.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::Path;
use std::time::Duration;

use smolder_config::Config;
use smolder_remote::Summary;
use smolder_store::ignore_not_found;
use smolder_vm_snapshot::Name;

use super::{cache, repository_of};
use crate::checkpoints::store::Store;
use crate::error::{Error, Result};

/// How long the bucket counts as down after a failed request. A successful request ends that time.
const OUTAGE_TIME: Duration = Duration::from_mins(5);
/// How long a clone waits for a bucket that counts as down.
const TIMEOUT_IN_OUTAGE: Duration = Duration::from_secs(3);

/// Does [`Job::Revalidate`](super::transfer::Job::Revalidate).
pub async fn revalidate(config: &Config, namespace: &str, name: &str) -> Result<()> {
    let name = Name::parse(name)?;
    let Some(stored) = fetch_summary(config, namespace, &name).await? else { return Ok(()) };
    let store = Store::open(config, namespace)?;
    let cached = store.checkpoints.open(&name).and_then(|cached| cached.record()).map(|record| record.origin);
    // A summary has no lineage, but one sandbox never makes two checkpoints in the same millisecond.
    if cached.is_ok_and(|origin| {
        origin.unix_millis != stored.created_unix_millis || origin.sandbox != stored.sandbox
    }) {
        cache::remove_checkpoint(&store, &name).await?;
    }
    Ok(())
}

async fn fetch_summary(config: &Config, namespace: &str, name: &Name) -> Result<Option<Summary>> {
    let repository = repository_of(config, namespace, name)?;
    let request = repository.summary(name.local());
    let outage_marker = config.bucket_outage_marker();
    let summary = if is_recent(&outage_marker) {
        let answer = tokio::time::timeout(TIMEOUT_IN_OUTAGE, request).await;
        answer.map_err(|_| Error::Unavailable("the bucket still does not answer".into()))??
    } else {
        let summary = request.await;
        // Any other kind of error, such as a damaged manifest, shows that the bucket is up.
        if summary.as_ref().is_err_and(|error| error.kind() == ErrorKind::Other) {
            File::create(&outage_marker)?;
        }
        summary?
    };
    ignore_not_found(fs::remove_file(outage_marker))?;
    Ok(summary)
}

fn is_recent(marker: &Path) -> bool {
    let modified = marker.metadata().and_then(|metadata| metadata.modified());
    modified.is_ok_and(|time| time.elapsed().is_ok_and(|age| age < OUTAGE_TIME))
}
