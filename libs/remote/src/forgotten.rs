//! Keeps the chunks of a checkpoint for a while after it has been forgotten.
//!
//! Another host may still be fetching the checkpoint, and a clone that is paging it in would be killed at the first missing chunk. Such a
//! host may lack the permission to write, so it cannot take a lock. A copy of the manifest therefore stays at `forgotten/ID-NAME`, and a
//! collection spares its chunks until the copy has expired.

use std::time::SystemTime;

use futures_util::TryStreamExt;
use object_store::{ObjectMeta, PutMode};

use crate::error::Error;
use crate::manifest::Manifest;
use crate::repository::Repository;

const FORGOTTEN: &str = "forgotten";

/// Copies the manifest of a checkpoint that is about to be forgotten. No host can be using a manifest that cannot be read.
pub async fn keep(repository: &Repository, name: &str) -> Result<(), Error> {
    if !repository.keep_forgotten().is_zero()
        && let Some(manifest) = unless_unreadable(repository.manifest(name).await)?.flatten()
    {
        let copy = format!("{}-{name}", smolder_vm_snapshot::random_id());
        repository.put_document(FORGOTTEN, &copy, &manifest, PutMode::Overwrite).await?;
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

/// Returns the manifest in a copy, unless that is unreadable. If the copy has expired, this deletes it instead.
pub async fn read_or_expire(repository: &Repository, copy: &ObjectMeta) -> Result<Option<Manifest>, Error> {
    let age = SystemTime::from(copy.last_modified).elapsed().unwrap_or_default();
    if age >= repository.keep_forgotten() {
        return repository.delete(&copy.location).await.map(|()| None);
    }
    let file_name = copy.location.filename().unwrap_or_default();
    let document = unless_unreadable(repository.get_document(FORGOTTEN, file_name).await)?.flatten();
    Ok(document.and_then(|(json, _)| Manifest::parse(&json, file_name.split_once('-')?.1)))
}

/// Returns `None` for a damaged object. Forgetting a checkpoint is how an operator gets rid of such objects, so they must stop nothing.
pub fn unless_unreadable<T>(read: Result<T, Error>) -> Result<Option<T>, Error> {
    match read {
        Err(Error::Damaged { .. } | Error::OtherKey { .. }) => Ok(None),
        read => read.map(Some),
    }
}
