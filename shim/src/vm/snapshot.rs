//! A sandbox's snapshot, and the work on it that neither a sleep nor a wake waits for.
//!
//! Once a guest is asleep, a thread merges its changed pages, gives back its freed ones, syncs, and
//! empties the page cache. A wake that comes meanwhile waits for the merge alone. After a checkpoint a
//! thread merges that, while the guest runs on.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::fs::{Advice, fadvise};
use smolder_sparse::unshared_bytes;
use smolder_vm_snapshot::files::STATE;
use smolder_vm_snapshot::{Checkpoint, SnapshotDir};
use tokio::sync::watch;
use tokio::task::JoinHandle;

use crate::error::{Context, Result, blocking};

pub struct Snapshot {
    pub files: SnapshotDir,
    /// What the guest used of its memory just after it last woke.
    pub(super) touched: Arc<[Range<u64>]>,
    progress: watch::Sender<Progress>,
    is_wanted: Arc<AtomicBool>,
    spending: Option<JoinHandle<io::Result<()>>>,
}

#[derive(Clone)]
pub enum Progress {
    /// It has no memory file of its own.
    Template,
    Merging,
    Syncing,
    Settled {
        bytes: u64,
    },
    Failed(String),
}

fn settle(
    files: &SnapshotDir,
    progress: &watch::Sender<Progress>,
    is_wanted: impl Fn() -> bool,
) -> io::Result<Progress> {
    if files.is_unchanged() {
        return Ok(Progress::Template);
    }
    let memory = files.merge()?;
    memory.punch_free_pages(&is_wanted)?;
    progress.send_replace(Progress::Syncing);
    files.commit_merge(&memory)?;
    let mut bytes = files.path(STATE).metadata()?.len();
    for file in [&memory.pages, &memory.checksums] {
        bytes += unshared_bytes(file)?;
        if !is_wanted() {
            fadvise(file, 0, None, Advice::DontNeed)?;
        }
    }
    Ok(Progress::Settled { bytes })
}

impl Snapshot {
    pub fn new(folder: PathBuf) -> Self {
        let (progress, (touched, is_wanted, spending)) =
            (watch::Sender::new(Progress::Template), Default::default());
        Self { files: SnapshotDir(folder), touched, progress, is_wanted, spending }
    }

    pub fn progress(&self) -> watch::Receiver<Progress> {
        self.progress.subscribe()
    }

    async fn until(&self, reached: impl FnMut(&Progress) -> bool) -> Progress {
        self.progress().wait_for(reached).await.expect("the sender is here").clone()
    }

    /// Begins that work. No VMM may have the snapshot.
    pub async fn settle(&self) {
        self.quiesce().await;
        self.begin(false);
    }

    fn begin(&self, is_wanted: bool) {
        self.is_wanted.store(is_wanted, Ordering::Relaxed);
        self.progress.send_replace(Progress::Merging);
        let (files, progress, is_wanted) =
            (self.files.clone(), self.progress.clone(), Arc::clone(&self.is_wanted));
        tokio::task::spawn_blocking(move || {
            let settled = settle(&files, &progress, || is_wanted.load(Ordering::Relaxed));
            let settled = settled.inspect_err(|error| tracing::error!("cannot finish the snapshot: {error}"));
            progress.send_replace(settled.unwrap_or_else(|error| Progress::Failed(error.to_string())));
        });
    }

    /// Returns when that work has ended, and whether the memory file is sound.
    pub async fn quiesce(&self) -> bool {
        self.is_wanted.store(true, Ordering::Relaxed);
        let ended = self.until(|progress| !matches!(progress, Progress::Merging | Progress::Syncing));
        !matches!(ended.await, Progress::Failed(_))
    }

    /// Returns when it can be loaded, and has begun to read what the guest will need first.
    pub async fn ready(&self) -> Result<()> {
        self.is_wanted.store(true, Ordering::Relaxed);
        if matches!(*self.progress.borrow(), Progress::Failed(_)) {
            self.begin(true);
        }
        match self.until(|progress| !matches!(progress, Progress::Merging)).await {
            Progress::Failed(cause) => Err(io::Error::other(cause)).context("finish the snapshot")?,
            Progress::Settled { .. } | Progress::Template if !self.files.is_verified() => {
                self.verify().await?
            }
            _ => {}
        }
        let (path, touched) = (self.files.memory_path(), Arc::clone(&self.touched));
        if !touched.is_empty() {
            tokio::task::spawn_blocking(move || {
                smolder_vm_snapshot::memory::working_set::read_ahead(&File::open(path)?, &touched)
            });
        }
        Ok(())
    }

    /// Reads all of a snapshot that another shim left, or that something else has written to.
    pub async fn verify(&self) -> Result<()> {
        let files = self.files.clone();
        let verified = blocking(move || {
            files.manifest()?.check_host()?;
            let memory = files.verify()?;
            io::Result::Ok(Progress::Settled { bytes: unshared_bytes(&memory.pages)? })
        });
        let verified =
            verified.await.context(format_args!("use the snapshot in {}", self.files.0.display()))?;
        self.progress.send_replace(verified);
        Ok(())
    }

    /// Makes this the snapshot that `checkpoint` is, which must be loadable. No VMM may have it.
    pub async fn become_like(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        self.abandon().await?;
        self.files.link_from(&checkpoint.files).context("link to the checkpoint")
    }

    /// Gives it up, for another to be linked in its place.
    pub async fn abandon(&mut self) -> Result<()> {
        if self.files.path(smolder_store::layout::snapshot::SUSPEND_RECORD).exists() {
            self.spend()?;
            self.await_spending().await?;
        }
        self.quiesce().await;
        self.progress.send_replace(Progress::Template);
        Ok(())
    }

    /// Makes the changes of a guest that runs on a layer.
    pub(super) fn stack(&self) -> Result<()> {
        self.files.push_layer().context("store the checkpoint")?;
        self.progress.send_replace(Progress::Template);
        Ok(())
    }

    /// Lets a checkpoint link to a sleeping guest's memory.
    pub async fn lend(&self) -> Result<()> {
        self.ready().await?;
        let ended = self.until(|progress| !matches!(progress, Progress::Syncing));
        if let Progress::Failed(cause) = ended.await {
            return Err(io::Error::other(cause)).context("finish the snapshot");
        }
        self.progress.send_replace(Progress::Template);
        self.files.share_as_base().context("store the checkpoint")
    }

    /// Merges a checkpoint that was just copied from it, and then stands on that in place of its layers.
    pub fn rebase_on(&self, checkpoint: Checkpoint) {
        self.progress.send_replace(Progress::Syncing);
        let (files, progress) = (self.files.clone(), self.progress.clone());
        tokio::task::spawn_blocking(move || {
            let merged =
                files.is_worth_merging().and_then(|is| is.then(|| checkpoint.make_loadable()).transpose());
            // The checkpoint is whole as it is, and is merged when it is first used.
            let merged =
                merged.inspect_err(|error| tracing::warn!("cannot merge the checkpoint yet: {error}"));
            let rebased = merged.ok().flatten().map_or(Ok(()), |()| files.rebase(&checkpoint.files));
            drop(checkpoint);
            progress.send_replace(
                rebased.map_or_else(|error| Progress::Failed(error.to_string()), |()| Progress::Template),
            );
        });
    }

    /// The guest is about to run on, or has been killed. Nothing waits for this to be durable.
    pub fn spend(&mut self) -> Result<()> {
        self.files.invalidate().context("mark the snapshot as used")?;
        let files = self.files.clone();
        self.spending = Some(tokio::task::spawn_blocking(move || files.sync_dir()));
        Ok(())
    }

    /// Returns when [`Self::spend`] is durable.
    pub async fn await_spending(&mut self) -> Result<()> {
        let Some(spending) = self.spending.take() else { return Ok(()) };
        spending.await.expect("a panic aborts the shim").context("mark the last snapshot as used")
    }

    /// Returns when a new snapshot can be written, and whether the changed pages are enough for it.
    pub(super) async fn make_way(&mut self) -> Result<bool> {
        // Else a power cut could leave the last record beside half of the next snapshot.
        self.await_spending().await?;
        Ok(self.quiesce().await && self.files.has_exact_holes().context("begin the snapshot")?)
    }
}
