//! A sandbox's VM snapshot, and the work on it that is done in the background.
//!
//! After a suspend, a thread *compacts* the snapshot: it merges the diff file into the memory file, punches out the
//! pages that the guest had freed, syncs, and drops the files from the page cache. A wake that comes meanwhile starts
//! its VMM at once, and loads the snapshot as soon as it is merged. After a checkpoint, a thread merges the checkpoint while the guest runs on.
//!
//! With a bucket, a snapshot may lack its memory for a while. A clone's memory may still be arriving through a [`Pager`], and a long
//! sleeper's memory may have been moved away by the [`Offloader`].

use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::fs::{Advice, fadvise};
use smolder_sparse::unshared_bytes;
use smolder_store::backing::Claim;
use smolder_store::layout::snapshot::SUSPEND_RECORD;
use smolder_store::reserve::{Released, Reserve};
use smolder_vm_snapshot::files::STATE;
use smolder_vm_snapshot::memory::{Memory, working_set};
use smolder_vm_snapshot::{Checkpoint, SnapshotDir};
use tokio::sync::watch;
use tokio::task::JoinHandle;

use super::shared_memory::{OriginMemory, SharedMemory};
use crate::bucket::{Bucket, Offloader, Pager};
use crate::error::{Context, Result};
use crate::task::blocking;

/// A jail has its own copy of Firecracker.
const JAIL_BYTES: u64 = 32 << 20;

/// The files of one VM snapshot, with the state of the background work on them.
pub struct Snapshot {
    dir: SnapshotDir,
    reserve: Reserve,
    /// The ranges of its memory that the guest touched just after it was last restored.
    working_set: Arc<[Range<u64>]>,
    /// This is `None` if the guest cannot share memory with its origin. It is also `None` during a merge, so a failed merge ends the sharing.
    origin: watch::Sender<Option<OriginMemory>>,
    progress: watch::Sender<Progress>,
    /// Something is waiting for the compaction, which therefore skips its optional steps.
    is_awaited: Arc<AtomicBool>,
    invalidation: Option<JoinHandle<io::Result<()>>>,
    /// This is set while the snapshot has no memory file.
    pager: Option<Arc<Pager>>,
    offloader: Offloader,
}

/// How far the background work on a snapshot has got.
#[derive(Clone)]
pub enum Progress {
    /// The snapshot has no memory file of its own. It shares that of a template or a checkpoint.
    Shared,
    /// The diff file is being merged, so the snapshot cannot be loaded yet.
    Merging,
    /// The snapshot can be loaded, but its files are still being worked on.
    Syncing,
    /// The work is done, and the snapshot takes this much disk space that it shares with no other file.
    Compacted {
        bytes: u64,
    },
    Failed(Arc<io::Error>),
}

impl Progress {
    fn is_under_way(&self) -> bool {
        matches!(self, Self::Merging | Self::Syncing)
    }
}

/// Returns the disk space that a merged snapshot shares with no other file.
fn own_bytes(dir: &SnapshotDir, memory: &Memory) -> io::Result<u64> {
    Ok(dir.path(STATE).metadata()?.len()
        + unshared_bytes(&memory.pages)?
        + unshared_bytes(&memory.checksums)?)
}

fn compact(
    dir: &SnapshotDir,
    reserve: &Reserve,
    origin: &watch::Sender<Option<OriginMemory>>,
    progress: &watch::Sender<Progress>,
    is_awaited: impl Fn() -> bool,
) -> io::Result<Progress> {
    if dir.is_unchanged() {
        return Ok(Progress::Shared);
    }
    let with_diff = origin.send_replace(None).and_then(|origin| origin.with_diff(dir));
    let memory = dir.with_room_to_merge(reserve, || {
        let memory = dir.merge()?;
        memory.punch_free_pages(&is_awaited).map(|()| memory)
    })?;
    origin.send_replace(with_diff.and_then(|origin| origin.after_merge(&memory)));
    progress.send_replace(Progress::Syncing);
    dir.commit_merge(&memory)?;
    let bytes = own_bytes(dir, &memory)?;
    for file in [&memory.pages, &memory.checksums] {
        if !is_awaited() {
            fadvise(file, 0, None, Advice::DontNeed)?;
        }
    }
    Ok(Progress::Compacted { bytes })
}

/// Merges `checkpoint` if that is worth its cost, and then makes `dir` share the result in place of its memory
/// layers.
fn merge_and_rebase(dir: &SnapshotDir, checkpoint: &Checkpoint) -> io::Result<()> {
    let merge = || -> io::Result<bool> {
        let is_worth_merging = dir.is_worth_merging()?;
        if is_worth_merging {
            checkpoint.make_loadable()?;
        }
        Ok(is_worth_merging)
    };
    match merge() {
        Ok(true) => return dir.rebase(&checkpoint.files),
        Ok(false) => {}
        // The checkpoint is complete without the merge, which is tried again when the checkpoint is first used.
        Err(error) => tracing::warn!("cannot merge the checkpoint yet: {error}"),
    }
    Ok(())
}

impl Snapshot {
    /// With a `bucket`, the snapshot can be offloaded.
    pub fn new(path: PathBuf, reserve: Reserve, bucket: Option<Bucket>) -> Self {
        Self {
            pager: None,
            offloader: Offloader::new(bucket, SnapshotDir(path.clone())),
            dir: SnapshotDir(path),
            reserve,
            working_set: Arc::default(),
            origin: watch::Sender::new(None),
            progress: watch::Sender::new(Progress::Shared),
            is_awaited: Arc::default(),
            invalidation: None,
        }
    }

    pub fn dir(&self) -> &SnapshotDir {
        &self.dir
    }

    pub fn reserve(&self) -> &Reserve {
        &self.reserve
    }

    pub fn progress(&self) -> watch::Receiver<Progress> {
        self.progress.subscribe()
    }

    pub(super) fn set_working_set(&mut self, ranges: Vec<Range<u64>>) {
        self.working_set = ranges.into();
    }

    /// Begins to compact the snapshot in the background. No VMM may be using the snapshot.
    pub async fn compact(&self) {
        self.wait_until_idle().await;
        self.spawn_compaction(false);
        self.schedule_offload();
    }

    /// Has the snapshot offloaded after the configured time, unless it is used before. No VMM may be using the snapshot.
    pub fn schedule_offload(&self) {
        let dir = self.dir.clone();
        let progress = self.progress.clone();
        self.offloader.schedule(self.compacted(), move || {
            progress.send_modify(|progress| {
                if let Progress::Compacted { bytes } = progress {
                    *bytes = dir.memory().and_then(|memory| own_bytes(&dir, &memory)).unwrap_or(*bytes);
                }
            });
        });
    }

    /// Waits for the background work to end, without hurrying it.
    pub fn compacted(&self) -> impl Future<Output = ()> + use<> {
        let mut progress = self.progress();
        async move { drop(progress.wait_for(|progress| !progress.is_under_way()).await) }
    }

    pub fn offloader(&self) -> &Offloader {
        &self.offloader
    }

    /// Returns the pager, while the snapshot has no memory file.
    pub fn pager(&self) -> Option<&Arc<Pager>> {
        self.pager.as_ref()
    }

    /// Waits for the rest of the memory that a pager is fetching, and makes that memory the snapshot's base.
    pub async fn finish_paging(&mut self) -> Result<()> {
        if let Some(pager) = &self.pager {
            self.dir.rebase(&pager.finish().await?).context("link to the checkpoint")?;
        }
        self.pager = None;
        Ok(())
    }

    /// Waits for the background work to end, and returns whether it has left the memory file valid.
    pub async fn wait_until_idle(&self) -> bool {
        self.is_awaited.store(true, Ordering::Relaxed);
        self.offloader.stop().await;
        let progress = self.wait_for(|progress| !progress.is_under_way());
        !matches!(progress.await, Progress::Failed(_))
    }

    /// Notes that the snapshot has just been linked to `source`, with which the guest can share memory after a sleep.
    pub fn set_origin(&self, source: &SnapshotDir) {
        self.origin.send_replace(OriginMemory::new(source, &self.dir));
    }

    /// Has the guest wake from its own memory file from now on.
    pub(super) fn forget_origin(&self) {
        self.origin.send_replace(None);
    }

    /// Waits until the snapshot can be loaded, and begins to read the guest's working set into the page cache. Returns the memory that
    /// the guest can share, if there is any.
    pub(super) async fn prepare_load(&self) -> Result<Option<SharedMemory>> {
        if self.pager.is_some() {
            return Ok(None);
        }
        self.wait_until_loadable().await?;
        let shared = self.origin.borrow().as_ref().and_then(|origin| origin.open(&self.dir));
        shared.iter().for_each(SharedMemory::read_ahead);
        if !self.working_set.is_empty() {
            let memory =
                shared.as_ref().map_or_else(|| self.dir.memory_path(), |shared| shared.origin_path().into());
            let ranges = Arc::clone(&self.working_set);
            tokio::task::spawn_blocking(move || working_set::read_ahead(&File::open(memory)?, &ranges));
        }
        Ok(shared)
    }

    pub(super) fn is_merging(&self) -> bool {
        matches!(*self.progress.borrow(), Progress::Merging)
    }

    pub(super) fn has_room_for_jail(&self) -> bool {
        self.reserve.has_room(JAIL_BYTES)
    }

    /// Releases the store's reserve until the result is dropped, if the disk is too full for a new jail.
    pub(super) async fn make_room_for_jail(&self) -> Option<Released> {
        if self.has_room_for_jail() {
            return None;
        }
        let reserve = self.reserve.clone();
        blocking(
            move || {
                if reserve.make_room(JAIL_BYTES).unwrap_or(false) { None } else { reserve.release().ok() }
            },
        )
        .await
    }

    /// Has the store's backing file grow for a snapshot of up to `bytes`, because Firecracker can write faster than the snapshotter
    /// grows that file. A failure is only logged, since the snapshot may be smaller.
    pub(super) async fn claim_room(&self, bytes: u64) -> Option<Claim> {
        /// Many snapshots of this size fit at once in the space that a backing file keeps free.
        const SMALL_BYTES: u64 = 64 << 20;
        if bytes <= SMALL_BYTES && self.reserve.has_room(4 * SMALL_BYTES) {
            return None;
        }
        let reserve = self.reserve.clone();
        let claim = blocking(move || reserve.claim(bytes)).await;
        claim.inspect_err(|error| tracing::warn!("cannot make room for the snapshot: {error}")).ok()?
    }

    /// Waits until a new snapshot can be written, and returns whether a diff snapshot is enough.
    pub(super) async fn prepare_write(&mut self) -> Result<bool> {
        self.finish_paging().await?;
        // Without this wait, a power cut could leave the last suspend record beside half of the next snapshot.
        self.wait_for_invalidation().await?;
        let is_valid = self.wait_until_idle().await;
        if self.dir.has_exact_holes().context("begin the snapshot")? {
            return Ok(is_valid);
        }
        self.forget_origin();
        let dir = self.dir.clone();
        blocking(move || dir.reset_base()).await.context("begin the snapshot")?;
        Ok(false)
    }

    /// Checks every page against its checksum. This is for a snapshot that another process has left or written to.
    pub async fn verify(&self) -> Result<()> {
        self.offloader.fetch().await?;
        let dir = self.dir.clone();
        let reserve = self.reserve.clone();
        let verified = blocking(move || {
            dir.manifest()?.check_host()?;
            unshared_bytes(&dir.with_room_to_merge(&reserve, || dir.verify())?.pages)
        });
        let bytes = verified.await.context(format_args!("use the snapshot in {}", self.dir.0.display()))?;
        self.progress.send_replace(Progress::Compacted { bytes });
        Ok(())
    }

    /// Replaces the snapshot with links to a checkpoint, which is loadable or whose memory comes from `pager`. No guest may be
    /// running on the snapshot.
    pub async fn link_from(&mut self, checkpoint: &Checkpoint, pager: Option<Arc<Pager>>) -> Result<()> {
        self.discard().await?;
        let link =
            if pager.is_some() { SnapshotDir::link_all_but_memory_from } else { SnapshotDir::link_from };
        link(&self.dir, &checkpoint.files).context("link to the checkpoint")?;
        self.set_origin(&checkpoint.files);
        self.pager = pager;
        Ok(())
    }

    /// Gives the snapshot up durably, so that another can be linked in its place.
    pub async fn discard(&mut self) -> Result<()> {
        if self.dir.path(SUSPEND_RECORD).exists() {
            self.invalidate()?;
            self.wait_for_invalidation().await?;
        }
        self.wait_until_idle().await;
        self.offloader.abandon()?;
        self.forget_origin();
        self.pager = None;
        self.progress.send_replace(Progress::Shared);
        Ok(())
    }

    /// Turns the diff file of a guest that keeps running into a *memory layer*: a file of changed pages that lies
    /// over the memory file until the two are merged.
    pub(super) async fn push_layer(&self) -> Result<()> {
        let origin = self.origin.send_replace(None);
        let dir = self.dir.clone();
        self.origin.send_replace(blocking(move || origin?.with_diff(&dir)).await);
        self.dir.push_layer().context("store the checkpoint")?;
        self.progress.send_replace(Progress::Shared);
        Ok(())
    }

    /// Makes a suspended guest's memory file read-only for good, so that a checkpoint can link to it.
    pub async fn share_as_base(&self) -> Result<()> {
        self.wait_until_loadable().await?;
        if let Progress::Failed(cause) =
            self.wait_for(|progress| !matches!(progress, Progress::Syncing)).await
        {
            return Err(io::Error::new(cause.kind(), cause)).context("finish the snapshot");
        }
        self.progress.send_replace(Progress::Shared);
        self.dir.share_as_base().context("store the checkpoint")
    }

    /// In the background, merges a checkpoint that was just made from this snapshot, and then shares the
    /// checkpoint's memory in place of this snapshot's memory layers.
    pub fn rebase_on(&self, checkpoint: Checkpoint) {
        self.progress.send_replace(Progress::Syncing);
        let dir = self.dir.clone();
        let progress = self.progress.clone();
        tokio::task::spawn_blocking(move || {
            let rebased = merge_and_rebase(&dir, &checkpoint);
            drop(checkpoint);
            progress.send_replace(
                rebased.map_or_else(|error| Progress::Failed(error.into()), |()| Progress::Shared),
            );
        });
    }

    /// Removes the suspend record, so that no later task continues this snapshot. The guest is about to run on, or
    /// has been killed. The removal becomes durable in the background.
    pub fn invalidate(&mut self) -> Result<()> {
        self.dir.invalidate().context("mark the snapshot as used")?;
        let dir = self.dir.clone();
        self.invalidation = Some(tokio::task::spawn_blocking(move || dir.sync_dir()));
        Ok(())
    }

    /// Waits until the last [`Self::invalidate`] is durable.
    pub async fn wait_for_invalidation(&mut self) -> Result<()> {
        let Some(invalidation) = self.invalidation.take() else { return Ok(()) };
        invalidation.await.expect("a panic aborts the process").context("mark the last snapshot as used")
    }

    async fn wait_until_loadable(&self) -> Result<()> {
        self.is_awaited.store(true, Ordering::Relaxed);
        self.offloader.fetch().await?;
        if matches!(*self.progress.borrow(), Progress::Failed(_)) {
            self.spawn_compaction(true);
        }
        match self.wait_for(|progress| !matches!(progress, Progress::Merging)).await {
            Progress::Failed(cause) => {
                Err(io::Error::new(cause.kind(), cause)).context("finish the snapshot")
            }
            Progress::Compacted { .. } | Progress::Shared if !self.dir.is_verified() => self.verify().await,
            _ => Ok(()),
        }
    }

    async fn wait_for(&self, is_reached: impl FnMut(&Progress) -> bool) -> Progress {
        self.progress().wait_for(is_reached).await.expect("`self` holds the sender").clone()
    }

    fn spawn_compaction(&self, is_awaited: bool) {
        self.is_awaited.store(is_awaited, Ordering::Relaxed);
        self.progress.send_replace(Progress::Merging);
        let dir = self.dir.clone();
        let progress = self.progress.clone();
        let reserve = self.reserve.clone();
        let origin = self.origin.clone();
        let is_awaited = Arc::clone(&self.is_awaited);
        tokio::task::spawn_blocking(move || {
            let compacted =
                compact(&dir, &reserve, &origin, &progress, || is_awaited.load(Ordering::Relaxed));
            progress.send_replace(compacted.unwrap_or_else(|error| {
                tracing::error!("cannot finish the snapshot: {error}");
                Progress::Failed(error.into())
            }));
        });
    }
}
