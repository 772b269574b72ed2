//! Stores a checkpoint in a repository. An interrupted push leaves only chunks, which the next push does not send again.

use std::io;

use futures_util::{StreamExt, TryStreamExt, stream};
use object_store::ObjectStoreExt;
use serde::Serialize;
use smolder_vm_snapshot::archive::Sink;
use tokio::sync::mpsc;

use crate::chunker::{Chunk, Chunker};
use crate::error::{Error, found};
use crate::lock::Lock;
use crate::manifest::{Manifest, Summary};
use crate::repository::{CHECKPOINTS, CONCURRENCY, Repository};

/// What a push has done.
#[derive(Debug, Default, Serialize)]
pub struct Pushed {
    /// How many chunks the checkpoint has.
    pub chunks: u64,
    /// How many of them the repository lacked.
    pub sent_chunks: u64,
    /// The size of those, as they are stored.
    pub sent_bytes: u64,
}

/// Stores the checkpoint that `source` gives to a sink. `progress` is told how many bytes of pages are stored, and how
/// many there are at the most.
///
/// Pushing a checkpoint that the repository has is no error, and replaces any of its chunks that are missing.
pub async fn push(
    repository: &Repository,
    summary: Summary,
    source: impl FnOnce(&mut dyn Sink) -> io::Result<()> + Send + 'static,
    progress: impl FnMut(u64, u64),
) -> io::Result<Pushed> {
    check_admissible(repository, &summary).await?;
    let (sender, mut receiver) = mpsc::channel(CONCURRENCY);
    let mut chunker = Chunker::new(repository.codec().clone(), sender, Manifest::new(summary));
    let reading = tokio::task::spawn_blocking(move || source(&mut chunker).map(|()| chunker.finish()));
    // The source may take minutes to open, during which nothing would renew a lock.
    let Some(first) = receiver.recv().await else {
        return Err(reading.await?.err().unwrap_or_else(|| io::ErrorKind::UnexpectedEof.into()));
    };
    let chunks = stream::iter([first]).chain(stream::poll_fn(move |context| receiver.poll_recv(context)));

    let mut lock = Lock::for_push(repository).await?;
    let work = async {
        let pushed = upload_all(repository, &mut lock, chunks, progress).await?;
        commit(repository, &mut lock, &reading.await??).await?;
        Ok(pushed)
    };
    let outcome = work.await;
    lock.release().await;
    outcome
}

/// Refuses a push before it sends anything, if its name is taken or if the repository has another key than this host.
async fn check_admissible(repository: &Repository, summary: &Summary) -> Result<(), Error> {
    if repository.manifest(&summary.name).await?.is_some_and(|stored| stored.summary != *summary) {
        return Err(Error::AlreadyExists(summary.name.clone()));
    }
    let Some(other) = repository.objects(CHECKPOINTS).try_next().await? else { return Ok(()) };
    match repository.manifest(other.location.filename().unwrap_or_default()).await {
        Ok(_) | Err(Error::Damaged { .. }) => Ok(()),
        Err(error) => Err(error),
    }
}

async fn upload_all(
    repository: &Repository,
    lock: &mut Lock<'_>,
    chunks: impl futures_util::Stream<Item = Chunk>,
    mut progress: impl FnMut(u64, u64),
) -> Result<Pushed, Error> {
    let upload =
        async |chunk: Chunk| Ok::<_, Error>((upload_if_missing(repository, &chunk).await?, chunk.progress));
    let mut uploads = std::pin::pin!(chunks.map(upload).buffered(CONCURRENCY));
    let mut pushed = Pushed::default();
    while let Some((sent_bytes, (done, total))) = uploads.try_next().await? {
        pushed.chunks += 1;
        pushed.sent_chunks += u64::from(sent_bytes > 0);
        pushed.sent_bytes += sent_bytes;
        progress(done, total);
        lock.renew_if_due().await?;
    }
    Ok(pushed)
}

/// Returns how many bytes it has sent.
async fn upload_if_missing(repository: &Repository, chunk: &Chunk) -> Result<u64, Error> {
    let key = repository.chunk_key(chunk.id);
    if found(repository.store().head(&key).await)?.is_some() {
        return Ok(0);
    }
    let object = repository.codec().encode(chunk.id, &chunk.contents);
    let length = object.len() as u64;
    repository.store().put(&key, object.into()).await?;
    Ok(length)
}

/// Writes the manifest. Its chunks are safe only if the lock has been held until the manifest exists.
async fn commit(repository: &Repository, lock: &mut Lock<'_>, manifest: &Manifest) -> Result<(), Error> {
    lock.renew().await?;
    let name = &manifest.summary.name;
    // If a reply is lost, the retry finds this push's own manifest.
    if !repository.create_manifest(manifest).await?
        && repository.manifest(name).await?.as_ref() != Some(manifest)
    {
        return Err(Error::AlreadyExists(name.clone()));
    }
    lock.renew().await
}
