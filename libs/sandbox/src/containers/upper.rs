//! Copies a container's upper between the guest and the container's containerd snapshot.
//!
//! The upper is saved when the task ends, and when the snapshotter is asked for that snapshot's mounts. A guest whose
//! changes are tracked sends only those, and does so in the background too. Any other guest sends each tree (the root,
//! and each staged directory) whole. Nothing from the guest is ever extracted on the host. In the other direction, a
//! new guest is given the saved files, and a new or woken guest is given what programs on the host have written to the
//! snapshot.

use std::cell::Cell;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use smolder_config::{Config, VmSize};
use smolder_journal::{Journal, SavedUppers};
use smolder_proto::request::Kind;
use smolder_proto::{Piece, Root, Track, WriteUpper};
use smolder_rootfs::{ConvertedRoot, HostWrites};
use smolder_store::layout::{proc_fd_path, snapshot};
use smolder_store::reserve::Reserve;
use smolder_upper::{Pieces, batch};
use tokio::net::UnixListener;

use super::budget::journal_limit;
use super::journal::{JournalState, JournalWriter, SaveIf, SaveTarget, room_bytes, sync_millis};
use super::whole::{self, Data};
use crate::agent::AgentClient;
use crate::error::{Context, Error, Result};
use crate::rootfs::{HostUpper, Rootfs};
use crate::task::blocking;

/// The number of the tree that is the container's root. The staged directories follow it.
const ROOT_TREE: u32 = 0;

/// One container's upper. The methods that need a guest take the client to use, so that they also work with an
/// inspection VM.
pub struct Upper {
    snapshot_dir: PathBuf,
    /// Where programs on the host write. A read-only root filesystem has no such place, and nothing is saved for it.
    host_upper: Option<HostUpper>,
    /// Whether programs on the host may have written files that the guest has not been given. Looking for them in a
    /// converted root filesystem takes long, so that is done only after a stop or a pause.
    expects_host_writes: Cell<bool>,
    /// Keeps a converted root filesystem in the cache.
    _converted: Option<Arc<ConvertedRoot>>,
    /// The task's directory within the containerd snapshot.
    task_dir: PathBuf,
    vm_size: VmSize,
    staged_dirs: usize,
    /// The most entries that an image or the staged directories may have.
    image_entries: u32,
    timeout: Duration,
    reserve: Reserve,
    /// The most time by which the host's copy may lag, if that copy follows the guest.
    sync_interval: Option<Duration>,
    journal: Rc<JournalState>,
}

impl Upper {
    pub(super) fn new(
        rootfs: &Rootfs,
        task_dir: PathBuf,
        vm_size: &VmSize,
        staged_dirs: usize,
        sync_interval: Option<Duration>,
        config: &Config,
    ) -> Self {
        Self {
            snapshot_dir: rootfs.snapshot_dir.clone(),
            host_upper: rootfs.host_upper.clone(),
            expects_host_writes: true.into(),
            _converted: rootfs.converted.clone(),
            task_dir,
            vm_size: *vm_size,
            staged_dirs,
            image_entries: config.limits.image_entries,
            timeout: config.timeouts.snapshot.0,
            sync_interval: sync_interval.filter(|_| rootfs.host_upper.is_some()),
            reserve: Reserve::new(config),
            journal: Rc::default(),
        }
    }

    pub fn size(&self) -> &smolder_config::Upper {
        &self.vm_size.upper
    }

    pub fn vm_size(&self) -> &VmSize {
        &self.vm_size
    }

    pub fn set_size(&mut self, vm_size: &VmSize) {
        self.vm_size = *vm_size;
    }

    pub fn snapshot_dir(&self) -> &Path {
        &self.snapshot_dir
    }

    pub fn task_dir(&self) -> &Path {
        &self.task_dir
    }

    /// Returns whether an earlier task has saved files for this container.
    pub fn has_been_saved(&self) -> bool {
        let forms = [snapshot::JOURNAL, snapshot::UPPER_INDEX, &snapshot::blob_name(ROOT_TREE)];
        self.host_upper.is_some() && forms.iter().any(|name| self.snapshot_dir.join(name).exists())
    }

    pub fn sync_interval(&self) -> Option<Duration> {
        self.sync_interval
    }

    /// Returns [`Self::sync_interval`] as the guest agent takes it.
    pub fn sync_millis(&self) -> u64 {
        sync_millis(self.sync_interval)
    }

    pub fn journal_state(&self) -> &JournalState {
        &self.journal
    }

    /// Returns the writer for the changes of the guest behind `agent`, if that guest tracks them.
    pub fn journal_writer(&self, agent: &AgentClient) -> Option<JournalWriter> {
        self.sync_interval.filter(|_| agent.speaks_version_6())?;
        Some(JournalWriter {
            target: self.save_target()?,
            reserve: self.reserve.clone(),
            state: Rc::clone(&self.journal),
        })
    }

    /// Returns where to save the upper, unless the containerd snapshot is read-only.
    fn save_target(&self) -> Option<SaveTarget> {
        Some(SaveTarget {
            dir: self.snapshot_dir.clone(),
            host_upper: match self.host_upper.as_ref()? {
                HostUpper::Own(dir) => Some(dir.clone()),
                HostUpper::Converted(_) => None,
            },
            overlays: self.trees().last()? + 1,
            limit: journal_limit(&self.vm_size),
            timeout: self.timeout,
        })
    }

    /// Records that the container is about to run, so that its next task can tell if this one ends without a save.
    /// The marker's mtime is the task's start. A task that continues a suspended guest keeps the earlier time.
    pub fn mark_unsaved(&self, is_continued: bool) -> Result<()> {
        if self.host_upper.is_none() {
            return Ok(());
        }
        let path = self.snapshot_dir.join(snapshot::UNSAVED);
        let marker = File::options().write(true).create(true).truncate(!is_continued).open(path);
        marker.map(drop).context("write to the snapshot")
    }

    /// Records that the saved files are the last that the container had.
    pub fn mark_saved(&self) {
        if self.host_upper.is_some() {
            let _ = fs::remove_file(self.snapshot_dir.join(snapshot::UNSAVED));
        }
    }

    /// Returns the time that the container's files are from, if its last task ended without a save, and if that task
    /// left neither a suspended guest nor an upper on disk. This blocks briefly.
    pub fn time_of_files_after_crash(&self) -> Option<SystemTime> {
        self.host_upper.as_ref()?;
        let started_at = self.snapshot_dir.join(snapshot::UNSAVED).metadata().ok()?.modified().ok()?;
        if self.is_kept_on_disk() || self.task_dir.join(snapshot::SUSPEND_RECORD).exists() {
            return None;
        }
        SavedUppers::open(&self.snapshot_dir).ok()?.time().max(Some(started_at))
    }

    /// Returns whether the container has an upper disk that holds its files, from this task or an earlier one.
    pub fn is_kept_on_disk(&self) -> bool {
        self.snapshot_dir.join(snapshot::UPPER_DISK).exists()
    }

    /// Opens the socket on which the snapshotter asks for the upper to be saved.
    pub fn listen_for_snapshotter(&self) -> Result<UnixListener> {
        let listen = |dir| UnixListener::bind(proc_fd_path(&dir, snapshot::SAVE_SOCKET));
        File::open(&self.task_dir).and_then(listen).context("listen for the snapshotter")
    }

    /// Allocates the file for [`Self::note_failure`] now, so that it can still be written when the disk is full.
    pub fn reserve_failure_note(&self) -> Result<()> {
        if self.host_upper.is_none() {
            return Ok(());
        }
        fs::write(self.snapshot_dir.join(snapshot::SAVE_FAILURE), [b' '; 4096])
            .context("write to the snapshot")
    }

    /// Records why the upper was not saved. The snapshotter then refuses the next use of the containerd snapshot
    /// with that cause, since that use would see older files.
    pub fn note_failure(&self, cause: &str) {
        if self.host_upper.is_some() {
            let path = self.snapshot_dir.join(snapshot::SAVE_FAILURE);
            let note = File::options().write(true).create(true).truncate(false).open(path);
            let _ = note.and_then(|mut note| note.write_all(cause.as_bytes()));
        }
    }

    /// Saves every tree.
    pub async fn save_all(&self, agent: &AgentClient) -> Result<()> {
        if let Some(writer) = self.journal_writer(agent) {
            return writer.save(agent, SaveIf::Always).await.map(drop);
        }
        let Some(target) = self.save_target() else { return Ok(()) };
        whole::save(target, agent, Data::Copied).await
    }

    /// Saves every tree for the last time. If that fails on the host, it is tried again with the store's reserve.
    pub async fn save_at_exit(&self, agent: &AgentClient) -> Result<()> {
        let error = match self.save_finally(agent).await {
            Err(error @ Error::Host(..)) => error,
            saved => return saved,
        };
        let reserve = self.reserve.clone();
        let most_bytes = self.size().size.0;
        // A backing file does not grow by itself while the snapshotter is stopped.
        let make_room = move || (reserve.claim(most_bytes), reserve.release());
        let (_claim, released) = blocking(make_room).await;
        let _released = released.map_err(|_| error)?;
        self.save_finally(agent).await
    }

    /// Saves a guest that will never run again. An upper on disk has been frozen by then, and only gets an index.
    async fn save_finally(&self, agent: &AgentClient) -> Result<()> {
        match self.save_target().filter(|_| self.is_kept_on_disk()) {
            Some(target) => whole::save(target, agent, Data::InPlace).await,
            None => self.save_all(agent).await,
        }
    }

    /// Returns how much the upper may grow before the host's disk could not take it, or 0 if there is no such bound.
    pub fn room_bytes(&self) -> u64 {
        match (self.sync_interval, self.size().memory) {
            (Some(_), _) => room_bytes(&self.reserve),
            // An upper without background saves needs the disk only for what it spills.
            (None, Some(in_memory)) => room_bytes(&self.reserve).saturating_add(in_memory.0),
            (None, None) => 0,
        }
    }

    /// Gives a new guest the saved files, and the files that the host has written.
    pub async fn restore(&self, agent: &AgentClient) -> Result<()> {
        let is_saved = self.has_been_saved() && !self.is_kept_on_disk();
        let base_commit =
            if is_saved { self.restore_from(self.snapshot_dir.clone(), agent).await? } else { 0 };
        // If the upper stays empty, tracking begins with the container's creation instead, which saves a request.
        if self.sync_interval.is_some() && (is_saved || self.has_host_writes().await?) {
            agent.execute(Kind::Track(Track { sync_millis: self.sync_millis(), base_commit })).await?;
        }
        self.import_host_writes(agent).await
    }

    /// Sends the files that are saved in `dir`, and returns the ID of their commit, or 0 if they are not from a journal.
    pub async fn restore_from(&self, dir: PathBuf, agent: &AgentClient) -> Result<u64> {
        let trees = self.trees();
        let open = move || -> io::Result<_> {
            let saved = SavedUppers::open(&dir)?;
            Ok((saved.commit(), trees.map(|tree| saved.upper(tree)).collect::<io::Result<Vec<_>>>()?))
        };
        let (commit, uppers) = blocking(open).await.context("read the saved files")?;
        // Deleting a directory of the host's from a staged directory takes an inode for each of its entries for a
        // moment, so an upper that was full may need more inodes to be restored than it had.
        self.fit_inode_limit(agent, 2 * self.size().inodes + u64::from(self.image_entries)).await?;
        for (tree, upper) in self.trees().zip(uppers) {
            let Some(upper) = upper else { continue };
            let pieces = blocking(move || upper.pieces()).await.context("read the saved files")?;
            self.send_pieces(agent, tree, true, pieces).await?;
        }
        self.fit_inode_limit(agent, self.size().inodes).await?;
        Ok(commit.unwrap_or(0))
    }

    /// Limits an upper in a tmpfs to `inodes`, or to the inodes that are in use if those are more.
    async fn fit_inode_limit(&self, agent: &AgentClient, inodes: u64) -> Result<()> {
        if self.size().is_on_disk {
            return Ok(());
        }
        let upper_bytes = self.size().size.0;
        let root = Root { upper_bytes, upper_inodes: inodes, fits_inodes: true, ..Root::default() };
        agent.execute(Kind::ResizeUpper(root)).await
    }

    /// Returns whether programs on the host have written files to the containerd snapshot that the guest does not
    /// have.
    pub async fn has_host_writes(&self) -> Result<bool> {
        Ok(self.host_writes().await?.is_some())
    }

    /// Copies the host's writes into a guest, and leaves them in the containerd snapshot. This is for a guest that
    /// is only a copy of the sandbox's own.
    pub async fn copy_host_writes(&self, agent: &AgentClient) -> Result<()> {
        let Some(pieces) = self.host_writes().await? else { return Ok(()) };
        self.send_pieces(agent, ROOT_TREE, false, pieces).await
    }

    /// Moves the host's writes into the guest. If they stayed in the containerd snapshot, they would hide the
    /// guest's later changes to the same files. The upper is saved before they are removed, so that no failure
    /// loses them.
    pub async fn import_host_writes(&self, agent: &AgentClient) -> Result<()> {
        let Some(pieces) = self.host_writes().await? else { return Ok(()) };
        self.send_pieces(agent, ROOT_TREE, false, pieces).await?;
        self.save_all(agent).await?;
        self.discard_host_writes().await?;
        // This write-back records the imported files, so that deleting one in the guest later also removes it on the host.
        if let Err(error) = self.write_back(false).await {
            tracing::warn!("{error}");
        }
        Ok(())
    }

    pub async fn discard_host_writes(&self) -> Result<()> {
        let Some(host_upper) = self.host_upper.clone() else { return Ok(()) };
        blocking(move || host_upper.discard_writes()).await.context("clear the snapshot's upper")
    }

    /// Says whether programs on the host may write to a converted root filesystem from now on.
    pub fn expect_host_writes(&self, are_expected: bool) {
        self.expects_host_writes.set(are_expected);
    }

    /// Returns the root filesystem to which the saved files are written back, if the container has one.
    pub fn written_back_to(&self) -> Option<&Arc<ConvertedRoot>> {
        match &self.host_upper {
            Some(HostUpper::Converted(root)) => Some(root),
            _ => None,
        }
    }

    /// Writes the saved files to a converted root filesystem. Smolder's own snapshotter shows them with no copy.
    pub async fn write_back(&self, has_ended: bool) -> Result<()> {
        let Some(root) = self.written_back_to().cloned() else { return Ok(()) };
        blocking(move || if has_ended { root.write_back_at_exit() } else { root.write_back() })
            .await
            .context("write the container's files back to its root filesystem")
    }

    /// Removes the saved files and the host's writes, so that a reset brings none of them back.
    pub async fn discard_all(&self) -> Result<()> {
        if let Some(SaveTarget { dir, overlays, .. }) = self.save_target().filter(|_| self.has_been_saved()) {
            let remove = move || Journal::lock(&dir)?.remove_all_but(None, overlays);
            blocking(remove).await.context("remove the saved files")?;
        }
        self.discard_host_writes().await
    }

    fn trees(&self) -> impl Iterator<Item = u32> + use<> {
        (ROOT_TREE..).take(self.staged_dirs + 1)
    }

    async fn host_writes(&self) -> Result<Option<Pieces>> {
        let writes = match &self.host_upper {
            Some(HostUpper::Own(dir)) => HostUpper::own_writes(dir),
            Some(HostUpper::Converted(root)) if self.expects_host_writes.get() => {
                let root = Arc::clone(root);
                blocking(move || root.host_writes()?.as_ref().map(HostWrites::source).transpose()).await
            }
            _ => Ok(None),
        };
        Ok(writes.context("read the snapshot")?.map(|source| Pieces::new(vec![source])))
    }

    async fn send_pieces(
        &self,
        agent: &AgentClient,
        tree: u32,
        is_restore: bool,
        mut source: impl Iterator<Item = io::Result<Piece>> + Send + 'static,
    ) -> Result<()> {
        // One batch can delete a whole tree of the image.
        let agent = agent.with_timeout(self.timeout);
        let mut from_start = true;
        loop {
            let pieces;
            (pieces, source) = blocking(move || (batch(&mut source), source)).await;
            let pieces = pieces.context("read the snapshot")?;
            let is_last = pieces.is_empty();
            if is_last && from_start {
                return Ok(());
            }
            let sent = match tree {
                ROOT_TREE => agent.execute(Kind::WriteUpper(WriteUpper { pieces, is_restore })).await,
                _ => agent.write_files(tree, from_start, pieces).await,
            };
            from_start = false;
            sent.map_err(|error| match error {
                Error::Guest(cause) => Error::Guest(format!(
                    "cannot give the guest the container's files: {cause} (if a file that was copied in is too \
                     large for smolder.upper.size, copy an empty one over it)"
                )),
                error => error,
            })?;
            if is_last {
                return Ok(());
            }
        }
    }
}
