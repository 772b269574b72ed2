//! Keeps the chunks of a checkpoint for a while after it has been forgotten.
//!
//! Another host may still be fetching the checkpoint, and a clone that is paging it in would be killed at the first missing chunk. Such a
//! host may lack the permission to write, so it cannot take a lock. A copy of the manifest therefore stays at `forgotten/ID-NAME`, and a
//! collection spares its chunks until the copy has expired.

use chrono::{DateTime, Utc};
use futures_util::TryStreamExt;
use object_store::{ObjectMeta, ObjectStoreExt, PutMode};

use crate::error::Error;
use crate::manifest::Manifest;
use crate::repository::Repository;

const FORGOTTEN: &str = "forgotten";

/// Copies the manifest of a checkpoint that is about to be forgotten. If this host cannot read the manifest, it writes an empty object
/// instead. No collection in this repository deletes chunks until that object has expired.
pub async fn keep(repository: &Repository, name: &str) -> Result<(), Error> {
    if repository.keep_forgotten().is_zero() {
        return Ok(());
    }
    let copy = format!("{}-{name}", smolder_vm_snapshot::random_id());
    match repository.manifest(name).await {
        Ok(Some(manifest)) => {
            repository.put_document(FORGOTTEN, &copy, &manifest, PutMode::Overwrite).await?;
        }
        Ok(None) => {}
        Err(Error::Damaged { .. } | Error::OtherKey { .. }) => {
            repository.store().put(&repository.key(FORGOTTEN, &copy), "".into()).await?;
        }
        Err(error) => return Err(error),
    }
    Ok(())
}

/// Lists the copies.
pub async fn list(repository: &Repository) -> Result<Vec<ObjectMeta>, Error> {
    let mut copies: Vec<_> = repository.objects(FORGOTTEN).try_collect().await?;
    // The repository of another prefix may lie beneath this one.
    copies.retain(|copy| {
        copy.location == repository.key(FORGOTTEN, copy.location.filename().unwrap_or_default())
    });
    Ok(copies)
}

/// Returns the manifest in a copy, or fails if this host cannot read the manifest. An expired copy is deleted, and the result is `None`.
/// `now` is the time by the store's clock.
pub async fn read_or_expire(
    repository: &Repository,
    copy: &ObjectMeta,
    now: DateTime<Utc>,
) -> Result<Option<Manifest>, Error> {
    let age = (now - copy.last_modified).to_std().unwrap_or_default();
    let time_left = repository.keep_forgotten().saturating_sub(age);
    if time_left.is_zero() {
        return repository.delete(&copy.location).await.map(|()| None);
    }
    let file_name = copy.location.filename().unwrap_or_default();
    // Other tools may have put objects here, such as a marker for the directory.
    let Some((_, name)) = file_name.split_once('-') else { return Ok(None) };
    let manifest = match repository.get_document(FORGOTTEN, file_name).await {
        Ok(Some((json, _))) => Manifest::parse(&json, name),
        Ok(None) => return Ok(None),
        Err(Error::Damaged { .. } | Error::OtherKey { .. }) => None,
        Err(error) => return Err(error),
    };
    let minutes = time_left.as_secs().div_ceil(60).max(1);
    manifest.map(Some).ok_or_else(|| Error::UnreadableForgotten { name: name.into(), minutes })
}
