//! Keeps the chunks of a checkpoint for a while after it has been forgotten.
//!
//! Another host may still be fetching the checkpoint, and a clone that is paging it in would be killed at the first missing chunk. Such a
//! host may lack the permission to write, so it cannot take a lock. A copy of the manifest therefore stays at `forgotten/ID-NAME`, and a
//! collection spares its chunks until the copy has expired.

use chrono::{DateTime, Utc};
use futures_util::TryStreamExt;
use object_store::{ObjectMeta, PutMode};

use crate::error::Error;
use crate::manifest::Manifest;
use crate::repository::Repository;

const FORGOTTEN: &str = "forgotten";

/// Copies the manifest of a checkpoint that is about to be forgotten. A manifest that is damaged or has another key is not copied, so that
/// it can still be forgotten.
pub async fn keep(repository: &Repository, name: &str) -> Result<(), Error> {
    if repository.keep_forgotten().is_zero() {
        return Ok(());
    }
    let manifest = match repository.manifest(name).await {
        Ok(Some(manifest)) => manifest,
        Ok(None) | Err(Error::Damaged { .. } | Error::OtherKey { .. }) => return Ok(()),
        Err(error) => return Err(error),
    };
    let copy = format!("{}-{name}", smolder_vm_snapshot::random_id());
    repository.put_document(FORGOTTEN, &copy, &manifest, PutMode::Overwrite).await.map(drop)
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

/// Returns the manifest in a copy, unless the copy is damaged. If the copy has expired, this deletes it instead. `now` is the time by the
/// store's clock.
pub async fn read_or_expire(
    repository: &Repository,
    copy: &ObjectMeta,
    now: DateTime<Utc>,
) -> Result<Option<Manifest>, Error> {
    let age = (now - copy.last_modified).to_std().unwrap_or_default();
    if age >= repository.keep_forgotten() {
        return repository.delete(&copy.location).await.map(|()| None);
    }
    let file_name = copy.location.filename().unwrap_or_default();
    let document = unless_damaged(repository.get_document(FORGOTTEN, file_name).await)?.flatten();
    Ok(document.and_then(|(json, _)| Manifest::parse(&json, file_name.split_once('-')?.1)))
}

/// Returns `None` for a damaged object. An operator forgets a checkpoint to get rid of its damage, so that damage must not make a prune fail.
pub fn unless_damaged<T>(read: Result<T, Error>) -> Result<Option<T>, Error> {
    match read {
        Err(Error::Damaged { .. }) => Ok(None),
        read => read.map(Some),
    }
}
