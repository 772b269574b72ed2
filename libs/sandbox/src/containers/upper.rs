//! Copies a container's upper between the guest and the container's containerd snapshot.
//!
//! The upper is saved when the task ends, and when the snapshotter is asked for that snapshot's mounts. Each tree
//! (the root, and each staged directory) is saved as one EROFS blob that appears by rename, so nothing from the
//! guest is ever extracted on the host. In the other direction, a new guest is given the saved blobs, and a new or
//! woken guest is given what programs on the host have written to the snapshot.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::{Path, PathBuf};
use std::time::Duration;

use smolder_config::Config;
use smolder_erofs::{Limits, Replay};
use smolder_proto::{Piece, piece};
use smolder_store::layout::{proc_fd_path, snapshot};
use smolder_store::{AtomicFile, ignore_not_found};
use smolder_upper::{Pieces, batch};
use tokio::net::UnixListener;
use tokio::sync::mpsc;

use super::budget::PieceBudget;
use crate::agent::AgentClient;
use crate::error::{Context, Error, Result};
use crate::rootfs::Rootfs;
use crate::task::{blocking, with_timeout};

/// The number of the tree that is the container's root. The staged directories follow it.
const ROOT_TREE: u32 = 0;

/// One container's upper. The methods that need a guest take the client to use, so that they also work with an
/// inspection VM.
pub struct Upper {
    snapshot_dir: PathBuf,
    /// The containerd snapshot's upper directory on the host. A read-only containerd snapshot has none, and nothing
    /// is saved to it.
    host_upper: Option<PathBuf>,
    /// The task's directory within the containerd snapshot.
    task_dir: PathBuf,
    size: smolder_config::Upper,
    /// The share that lies beneath each staged directory, in a guest that has booted for this task.
    staged_shares: Vec<usize>,
    blob_limits: Limits,
    timeout: Duration,
}

impl Upper {
    pub(super) fn new(
        rootfs: &Rootfs,
        task_dir: PathBuf,
        size: smolder_config::Upper,
        staged_shares: Vec<usize>,
        config: &Config,
    ) -> Self {
        Self {
            snapshot_dir: rootfs.snapshot_dir.clone(),
            host_upper: rootfs.host_upper.clone(),
            task_dir,
            size,
            staged_shares,
            // Holes cost nothing, so a blob's size is bounded only by the length of the stream that it is made from.
            blob_limits: Limits { layer_bytes: u64::MAX, entries: config.limits.image_entries },
            timeout: config.timeouts.snapshot.0,
        }
    }

    pub fn size(&self) -> &smolder_config::Upper {
        &self.size
    }

    pub fn set_size(&mut self, size: smolder_config::Upper) {
        self.size = size;
    }

    pub fn snapshot_dir(&self) -> &Path {
        &self.snapshot_dir
    }

    pub fn task_dir(&self) -> &Path {
        &self.task_dir
    }

    pub fn staged_shares(&self) -> &[usize] {
        &self.staged_shares
    }

    /// Returns whether an earlier task has saved files for this container.
    pub fn has_been_saved(&self) -> bool {
        self.host_upper.is_some() && self.blob_path(ROOT_TREE).exists()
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

    /// Saves every tree. A tree that cannot be saved does not keep the others from being saved.
    pub async fn save_all(&self, agent: &AgentClient) -> Result<()> {
        let save = async {
            let mut result = Ok(());
            for tree in self.trees() {
                result = result.and(self.save_tree(agent, tree).await);
            }
            result
        };
        with_timeout(self.timeout, "reading the container's files", save).await
    }

    /// Saves the container's root, without its staged directories.
    pub async fn save_root(&self, agent: &AgentClient) -> Result<()> {
        self.save_tree(agent, ROOT_TREE).await
    }

    /// Gives a new guest its staged directories, the saved files, and the files that the host has written.
    pub async fn restore(&self, agent: &AgentClient) -> Result<()> {
        for (tree, &share) in (ROOT_TREE + 1..).zip(&self.staged_shares) {
            agent.stage(tree, share.try_into().map_err(Error::invalid)?).await?;
        }
        if self.host_upper.is_none() {
            return Ok(());
        }
        let is_kept_on_disk = self.is_kept_on_disk();
        for tree in self.trees().filter(|_| !is_kept_on_disk) {
            let blob = match File::open(self.blob_path(tree)) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
                opened => opened.context("open the saved files")?,
            };
            let limits = self.blob_limits;
            let replay = blocking(move || Replay::open(blob, limits)).await.map_err(io::Error::other);
            self.send_pieces(agent, tree, replay.context("read the saved files")?).await?;
        }
        self.import_host_writes(agent).await
    }

    /// Returns whether programs on the host have written files to the containerd snapshot that the guest does not
    /// have.
    pub fn has_host_writes(&self) -> Result<bool> {
        Ok(self.host_writes()?.is_some())
    }

    /// Copies the host's writes into a guest, and leaves them in the containerd snapshot. This is for a guest that
    /// is only a copy of the sandbox's own.
    pub async fn copy_host_writes(&self, agent: &AgentClient) -> Result<()> {
        let Some(dir) = self.host_writes()? else { return Ok(()) };
        self.send_pieces(agent, ROOT_TREE, Pieces::open(&[dir]).context("read the snapshot")?).await
    }

    /// Moves the host's writes into the guest. If they stayed in the containerd snapshot, they would hide the
    /// guest's later changes to the same files. The upper is saved before they are removed, so that no failure
    /// loses them.
    pub async fn import_host_writes(&self, agent: &AgentClient) -> Result<()> {
        if !self.has_host_writes()? {
            return Ok(());
        }
        self.copy_host_writes(agent).await?;
        self.save_root(agent).await?;
        self.discard_host_writes().await
    }

    pub async fn discard_host_writes(&self) -> Result<()> {
        let Some(dir) = self.host_writes()?.map(Path::to_owned) else { return Ok(()) };
        blocking(move || clear_dir(&dir)).await.context("clear the snapshot's upper")
    }

    /// Removes the saved files and the host's writes, so that a reset brings none of them back.
    pub async fn discard_all(&self) -> Result<()> {
        if self.host_upper.is_some() {
            for tree in self.trees() {
                ignore_not_found(fs::remove_file(self.blob_path(tree))).context("remove the saved files")?;
            }
        }
        self.discard_host_writes().await
    }

    fn trees(&self) -> impl Iterator<Item = u32> + use<> {
        (ROOT_TREE..).take(self.staged_shares.len() + 1)
    }

    fn blob_path(&self, tree: u32) -> PathBuf {
        match tree {
            ROOT_TREE => self.snapshot_dir.join(snapshot::SAVED_BLOB),
            _ => self.snapshot_dir.join(snapshot::staged_blob(tree)),
        }
    }

    /// Returns the containerd snapshot's upper directory, if there is anything in it.
    fn host_writes(&self) -> Result<Option<&Path>> {
        let Some(dir) = &self.host_upper else { return Ok(None) };
        Ok(fs::read_dir(dir).context("read the snapshot")?.next().map(|_| dir.as_path()))
    }

    async fn save_tree(&self, agent: &AgentClient, tree: u32) -> Result<()> {
        let Some(host_upper) = &self.host_upper else { return Ok(()) };
        let (sender, batches) = mpsc::channel(1);
        let writer = BlobWriter {
            temporary: self.task_dir.join("upper.erofs"),
            path: self.blob_path(tree),
            host_upper: (tree == ROOT_TREE).then(|| host_upper.clone()),
            limits: self.blob_limits,
        };
        let mut budget = PieceBudget::for_upper(&self.size);
        let read = async move {
            let mut from_start = true;
            loop {
                let pieces = agent.read_upper(tree, std::mem::take(&mut from_start)).await?;
                budget.take_from_guest(&pieces)?;
                let is_last = pieces.is_empty();
                // If the writer has stopped listening, it has failed and gives the cause.
                if sender.send(pieces).await.is_err() || is_last {
                    return Ok(());
                }
            }
        };
        let (read, written) = tokio::join!(
            with_timeout(self.timeout, "reading the container's files", read),
            blocking(move || writer.write(batches))
        );
        read.and(written.context("save the container's files"))
    }

    async fn send_pieces(
        &self,
        agent: &AgentClient,
        tree: u32,
        mut source: impl Iterator<Item = io::Result<Piece>> + Send + 'static,
    ) -> Result<()> {
        let mut from_start = true;
        loop {
            let pieces;
            (pieces, source) = blocking(move || (batch(&mut source), source)).await;
            let pieces = pieces.context("read the snapshot")?;
            let is_last = pieces.is_empty();
            let sent = match tree {
                ROOT_TREE => agent.write_upper(pieces).await,
                _ => {
                    agent
                        .with_timeout(self.timeout)
                        .write_files(tree, std::mem::take(&mut from_start), pieces)
                        .await
                }
            };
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

/// Writes one tree's blob, on a thread that may block.
struct BlobWriter {
    temporary: PathBuf,
    path: PathBuf,
    /// For the root tree, the containerd snapshot's upper directory. An overlay's root has the owner and mode of
    /// its upper directory, so that directory is given those of the container's root.
    host_upper: Option<PathBuf>,
    limits: Limits,
}

impl BlobWriter {
    /// The stream is complete only if an empty batch ends it. Otherwise the last saved blob stays.
    fn write(self, mut batches: mpsc::Receiver<Vec<Piece>>) -> io::Result<()> {
        let batches = std::iter::from_fn(|| match batches.blocking_recv() {
            None => Some(vec![Err(io::ErrorKind::UnexpectedEof.into())]),
            Some(batch) => (!batch.is_empty()).then(|| batch.into_iter().map(Ok).collect()),
        });
        let mut root = None;
        let pieces = batches.flatten().inspect(|piece| {
            if let (None, Ok(Piece { kind: Some(piece::Kind::Entry(entry)) })) = (root, piece) {
                root = Some((entry.uid, entry.gid, entry.mode & 0o7777));
            }
        });
        let blob = AtomicFile::create_at(self.temporary, &self.path)?;
        smolder_erofs::blob_from_upper(pieces, blob.file(), self.limits).map_err(io::Error::other)?;
        if let (Some(dir), Some((uid, gid, mode))) = (&self.host_upper, root) {
            chown(dir, Some(uid), Some(gid))?;
            fs::set_permissions(dir, Permissions::from_mode(mode))?;
        }
        blob.commit()
    }
}

fn clear_dir(dir: &Path) -> io::Result<()> {
    fs::read_dir(dir)?.try_for_each(|entry| match entry? {
        entry if entry.file_type()?.is_dir() => fs::remove_dir_all(entry.path()),
        entry => fs::remove_file(entry.path()),
    })
}
