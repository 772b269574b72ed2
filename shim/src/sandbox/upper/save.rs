//! From the guest to the snapshot: when the task ends, and when the snapshotter is asked for the
//! snapshot's mounts meanwhile. Each tree is one EROFS blob that appears by rename, so nothing from
//! the guest is extracted.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::Path;

use smolder_erofs::Limits;
use smolder_proto::{Piece, ReadUpper, piece, request};
use smolder_store::layout::{proc_fd_path, snapshot};
use tokio::io::AsyncWriteExt;
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::mpsc;

use super::{Room, Upper, blob_name};
use crate::error::{Context, Error, Result, blocking, with_timeout};
use crate::rootfs::Writable;
use crate::sandbox::OWN;
use crate::sandbox::owner::{Machine, Sandbox};
use crate::vm;

impl Sandbox {
    pub async fn save_for(&mut self, key: &str, mut snapshotter: UnixStream) {
        let saved = match self.machine {
            Machine::Awake(_) => self.fetch_stilled(key).await,
            _ => self.fetch_asleep(key).await,
        };
        let line = format!("{}\n", saved.err().map(|error| error.to_string()).unwrap_or_default());
        let _ = snapshotter.write_all(line.as_bytes()).await;
    }

    /// Nobody waits for this save, so its failure is left for the snapshotter to report.
    /// Returns whether it succeeded.
    pub async fn save_at_the_end(&mut self) -> bool {
        let saved = match self.machine {
            Machine::Awake(_) => self.containers[OWN].upper.fetch_all().await,
            _ => self.fetch_asleep(OWN).await.map_err(|error| {
                Error::Guest(format!("{error}; its snapshot is kept, and the next start continues that"))
            }),
        };
        if let Err(error) = &saved {
            tracing::error!("the container's latest files are not saved: {error}");
            self.containers[OWN].upper.note_failure(&error.to_string());
        }
        saved.is_ok()
    }

    /// A running process could hold a file's lock while it waits for a bind mount, and so for the agent.
    async fn fetch_stilled(&self, key: &str) -> Result<()> {
        let fetched = async {
            self.stand_still().await?;
            self.containers[key].upper.fetch(0).await
        };
        let fetched = fetched.await;
        self.link.send(vm::wake(Vec::new())?);
        fetched
    }

    async fn fetch_asleep(&mut self, key: &str) -> Result<()> {
        if matches!(&self.machine, Machine::Asleep { saved, .. } if !saved.contains(key)) {
            self.peek(self.containers[key].upper.fetch_all()).await?;
        }
        if let Machine::Asleep { saved, .. } = &mut self.machine {
            saved.insert(key.into());
        }
        Ok(())
    }
}

impl Upper {
    pub fn listen(&self) -> Result<UnixListener> {
        let listen = |folder| UnixListener::bind(proc_fd_path(&folder, snapshot::SAVE_SOCKET));
        File::open(&self.sandbox_folder).and_then(listen).context("listen for the snapshotter")
    }

    /// Written now, so that a full disk can still be told of at the end.
    pub fn reserve_failure_note(&self) -> Result<()> {
        let Some(writable) = &self.writable else { return Ok(()) };
        fs::write(writable.dir.join(snapshot::SAVE_FAILURE), [b' '; 4096]).context("write to the snapshot")
    }

    /// Has the snapshotter refuse the next use of the snapshot, since that would see older files.
    pub fn note_failure(&self, cause: &str) {
        if let Some(Writable { dir: folder, .. }) = &self.writable {
            let note = File::options()
                .write(true)
                .create(true)
                .truncate(false)
                .open(folder.join(snapshot::SAVE_FAILURE));
            let _ = note.and_then(|mut note| io::Write::write_all(&mut note, cause.as_bytes()));
        }
    }

    /// One that cannot be saved does not cost the others their files.
    async fn fetch_all(&self) -> Result<()> {
        let all = async {
            let mut outcome = Ok(());
            for tree in self.trees() {
                outcome = outcome.and(self.fetch(tree).await);
            }
            outcome
        };
        with_timeout(self.timeout, "reading the container's files", all).await
    }

    pub(super) async fn fetch(&self, tree: u32) -> Result<()> {
        let Some(writable) = self.writable.clone() else { return Ok(()) };
        let (sender, batches) = mpsc::channel(1);
        let draft = self.sandbox_folder.join("upper.erofs");
        let limits = self.blob_limits();
        let stored = blocking(move || store(batches, &draft, &writable, tree, limits));

        let mut room = Room(self.room());
        let fetched = with_timeout(self.timeout, "reading the container's files", async move {
            for from_start in std::iter::once(true).chain(std::iter::repeat(false)) {
                let pieces =
                    self.link.call(request::Kind::ReadUpper(ReadUpper { from_start, tree })).await?.pieces;
                room.take(&pieces)?;
                let is_last = pieces.is_empty();
                if sender.send(pieces).await.is_err() || is_last {
                    break;
                }
            }
            Ok(())
        });
        let (fetched, stored) = tokio::join!(fetched, stored);
        fetched.and(stored.context("save the container's files"))
    }
}

/// The pieces are whole if an empty batch ends them.
fn store(
    mut batches: mpsc::Receiver<Vec<Piece>>,
    draft: &Path,
    writable: &Writable,
    tree: u32,
    limits: Limits,
) -> io::Result<()> {
    let mut root = None;
    let pieces = std::iter::from_fn(|| match batches.blocking_recv() {
        None => Some(vec![Err(io::ErrorKind::UnexpectedEof.into())]),
        Some(batch) => (!batch.is_empty()).then(|| batch.into_iter().map(Ok).collect()),
    });
    let pieces = pieces.flatten().inspect(|piece| {
        if let (None, Ok(Piece { kind: Some(piece::Kind::Entry(entry)) })) = (root, piece) {
            root = Some((entry.uid, entry.gid, entry.mode & 0o7777));
        }
    });
    let blob = File::create(draft)?;
    let written = smolder_erofs::blob_from_upper(pieces, &blob, limits).map_err(io::Error::other);
    if let Err(error) = written.and_then(|_| blob.sync_all()) {
        return fs::remove_file(draft).and(Err(error));
    }
    fs::rename(draft, writable.dir.join(blob_name(tree)))?;
    // An overlay's root has the attributes of its upper's.
    if let Some((uid, gid, mode)) = root.filter(|_| tree == 0) {
        chown(&writable.upper, Some(uid), Some(gid))?;
        fs::set_permissions(&writable.upper, Permissions::from_mode(mode))?;
    }
    File::open(&writable.dir)?.sync_all()
}
