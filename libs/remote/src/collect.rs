//! Garbage collection: deletes the chunks that no checkpoint of a repository uses.

use std::collections::HashSet;
use std::io;
use std::time::SystemTime;

use chrono::{DateTime, Utc};
use futures_util::{StreamExt, TryStreamExt, stream};
use object_store::ObjectMeta;
use serde::Serialize;

use crate::codec::Id;
use crate::error::Error;
use crate::lock::{LIFETIME, Lock};
use crate::manifest::index_entries;
use crate::repository::{CHECKPOINTS, CHUNKS, CONCURRENCY, Repository};
use crate::{deadline, forgotten};

/// S3 deletes at most this many objects in one request.
const BATCH: usize = 1000;

/// What a collection has deleted.
#[derive(Debug, Default, PartialEq, Serialize)]
pub struct Collected {
    /// The number of chunks.
    pub chunks: u64,
    /// Their size, as they were stored.
    pub bytes: u64,
}

/// Returns `None`, and deletes nothing, if a push or another collection is under way. If a manifest or an index cannot be
/// read, this fails before it deletes anything. It stops early, and releases its lock, once `is_interrupted` returns true.
pub async fn collect(
    repository: &Repository,
    is_interrupted: impl Fn() -> bool,
) -> io::Result<Option<Collected>> {
    let Some(mut lock) = Lock::for_collection(repository).await? else { return Ok(None) };
    let now = lock.taken_at();
    let renew = async || {
        if is_interrupted() {
            return Err(Error::Interrupted);
        }
        lock.renew_if_due().await.map(|()| lock.stale_at())
    };
    let outcome = sweep(repository, renew, now).await;
    // A deletion that got no answer may still take effect, so pushes must wait for the lock to expire.
    if !matches!(outcome, Err(Error::Unanswered)) {
        lock.release().await;
    }
    Ok(Some(outcome?))
}

/// Deletes all but the checkpoint `name` from a repository. This takes no lock, so the caller must be the only writer.
pub async fn retain_only(repository: &Repository, name: &str) -> io::Result<()> {
    let kept = repository.key(CHECKPOINTS, name);
    let manifests: Vec<_> = repository.objects(CHECKPOINTS).try_collect().await?;
    for manifest in manifests.iter().filter(|manifest| manifest.location != kept) {
        repository.delete(&manifest.location).await?;
    }
    let mut renew = async || Ok(SystemTime::now() + LIFETIME);
    let used = used_chunks(repository, &mut renew).await?;
    Ok(delete_others(repository, &mut renew, &used).await.map(drop)?)
}

/// Renews the caller's lock if that is due, and returns the deadline for sending deletions.
trait Renewal: AsyncFnMut() -> Result<SystemTime, Error> {}
impl<F: AsyncFnMut() -> Result<SystemTime, Error>> Renewal for F {}

async fn sweep(
    repository: &Repository,
    mut renew: impl Renewal,
    now: DateTime<Utc>,
) -> Result<Collected, Error> {
    let mut used = used_chunks(repository, &mut renew).await?;
    // The copies are listed last, so that a checkpoint which is being forgotten meanwhile is found in one of the two places.
    add_forgotten_chunks(repository, &mut renew, &mut used, now).await?;
    delete_others(repository, &mut renew, &used).await
}

async fn add_forgotten_chunks(
    repository: &Repository,
    renew: &mut impl Renewal,
    used: &mut HashSet<Id>,
    now: DateTime<Utc>,
) -> Result<(), Error> {
    let mut indexes = HashSet::new();
    for copy in forgotten::list(repository).await? {
        let manifest = forgotten::read_or_expire(repository, &copy, now).await?.unwrap_or_default();
        indexes.extend(manifest.indexes());
        used.extend(manifest.indexes().chain(manifest.head.iter().copied()));
        renew().await?;
    }
    // Operators forget damaged checkpoints to get rid of them, so a damaged index must not make the collection fail.
    let read = async |id| match read_index(repository, id).await {
        Err(Error::Damaged { .. }) => Ok(Vec::new()),
        chunks => chunks,
    };
    let mut indexes = stream::iter(indexes).map(read).buffer_unordered(CONCURRENCY);
    while let Some(chunks) = indexes.try_next().await? {
        used.extend(chunks);
        renew().await?;
    }
    Ok(())
}

/// Returns the chunks that an index lists.
async fn read_index(repository: &Repository, id: Id) -> Result<Vec<Id>, Error> {
    let index = repository.decode_chunk(id, &repository.download_chunk(id).await?)?;
    Ok(index_entries(&index).into_iter().map(|(_, id)| id).collect())
}

async fn used_chunks(repository: &Repository, renew: &mut impl Renewal) -> Result<HashSet<Id>, Error> {
    let mut used = HashSet::new();
    let mut indexes = HashSet::new();
    let read_manifest =
        async |object: ObjectMeta| repository.manifest(object.location.filename().unwrap_or_default()).await;
    let mut manifests =
        repository.objects(CHECKPOINTS).map_ok(read_manifest).try_buffer_unordered(CONCURRENCY);
    while let Some(manifest) = manifests.try_next().await? {
        // A checkpoint may have been removed since the listing.
        let manifest = manifest.unwrap_or_default();
        indexes.extend(manifest.indexes());
        used.extend(manifest.indexes().chain(manifest.head.iter().copied()));
        renew().await?;
    }
    let mut indexes =
        stream::iter(indexes).map(|id| read_index(repository, id)).buffer_unordered(CONCURRENCY);
    while let Some(chunks) = indexes.try_next().await? {
        used.extend(chunks);
        renew().await?;
    }
    Ok(used)
}

async fn delete_others(
    repository: &Repository,
    renew: &mut impl Renewal,
    used: &HashSet<Id>,
) -> Result<Collected, Error> {
    let id_of = |object: &ObjectMeta| hex::FromHex::from_hex(object.location.filename()?).ok().map(Id);
    // The repository of another prefix may lie beneath this one, so the whole key must be that of a chunk.
    let is_unused = |object: &ObjectMeta| {
        id_of(object).is_some_and(|id| !used.contains(&id) && object.location == repository.chunk_key(id))
    };
    let mut collected = Collected::default();
    let mut pages = repository.objects(CHUNKS).try_chunks(BATCH);
    while let Some(mut objects) = pages.try_next().await.map_err(|failure| failure.1)? {
        objects.retain(is_unused);
        let deadline = renew().await?;
        collected.chunks += objects.len() as u64;
        collected.bytes += objects.iter().map(|object| object.size).sum::<u64>();
        let keys = stream::iter(objects).map(|object| Ok(object.location));
        deadline::until(deadline, repository.store().delete_stream(keys.boxed()).try_collect::<Vec<_>>())
            .await?;
    }
    Ok(collected)
}
