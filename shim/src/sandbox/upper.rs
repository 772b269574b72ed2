//! The guest's upper, and its copy in the container's snapshot.
//!
//! The copy is made when the task ends, and when the snapshotter is asked for the snapshot's mounts
//! meanwhile. It is one EROFS blob that appears by rename, so nothing from the guest is extracted.
//! What host tools then write to the snapshot goes into the guest when it next starts or resumes.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::{Path, PathBuf};

use smolder_config::names::snapshot;
use smolder_erofs::Limits;
use smolder_proto::{Piece, ReadUpper, WriteUpper, piece, request};
use smolder_upper::{Pieces, batch, weight};
use tokio::io::AsyncWriteExt;
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::mpsc;

use super::owner::{Machine, Sandbox};
use crate::containerd::rootfs::Writable;
use crate::error::{Doing, Error, Result, blocking, within};
use crate::host::short_path;
use crate::vm::Vm;

/// The snapshotter connects to this to have the upper saved. It then reads why that failed, if it did.
pub fn listen(folder: &Path) -> Result<UnixListener> {
    let listen = |folder| UnixListener::bind(short_path(&folder, snapshot::SAVE_SOCKET));
    File::open(folder).and_then(listen).doing("listen for the snapshotter")
}

fn has_entries(folder: &Path) -> Result<bool> {
    Ok(fs::read_dir(folder).doing("read the snapshot")?.next().is_some())
}

impl Sandbox {
    pub async fn save_for(&mut self, mut snapshotter: UnixStream) {
        if let Err(error) = self.save().await {
            let _ = snapshotter.write_all(error.to_string().as_bytes()).await;
        }
    }

    /// A sleeping guest is restored only to be read. Its container stays frozen, and its snapshot stays.
    pub async fn save(&mut self) -> Result<()> {
        let snapshot = match &self.machine {
            Machine::Awake(_) => return self.fetch().await,
            Machine::Asleep { snapshot, saved: false, .. } if self.writable.is_some() => snapshot.clone(),
            Machine::Asleep { .. } | Machine::Gone => return Ok(()),
        };
        self.network.plug(&self.host, false).await?;
        let looked = async {
            let vm = Vm::restore(snapshot, &self.disk, &self.host, &self.link).await?;
            let fetched = self.fetch().await;
            let snapshot = vm.end().await;
            fetched.and(blocking(move || snapshot.evict()).await)
        };
        let looked = looked.await;
        if let Machine::Asleep { saved, .. } = &mut self.machine {
            *saved = looked.is_ok();
        }
        self.network.plug(&self.host, true).await.and(looked)
    }

    async fn fetch(&self) -> Result<()> {
        let Some(writable) = self.writable.clone() else { return Ok(()) };
        let (sender, batches) = mpsc::channel(1);
        let draft = self.host.footprint.folder.join("upper.erofs");
        // Holes cost nothing, so only the size of the stream and of the blob's address space are bounded.
        let limits = Limits { layer_bytes: u64::MAX, entries: self.config.limits.image_entries };
        let stored = blocking(move || store(batches, &draft, &writable, limits));

        // Names, and the pieces themselves, are not charged to the tmpfs.
        let mut room =
            self.shape.upper.size.0 + (self.shape.upper.inodes + self.shape.upper.size.0 / 4096) * 1024;
        let fetched = within(self.config.timeouts.snapshot.0, "reading the container's files", async move {
            for from_start in std::iter::once(true).chain(std::iter::repeat(false)) {
                let pieces = self.link.call(request::Kind::ReadUpper(ReadUpper { from_start })).await?.pieces;
                let rest = room.checked_sub(pieces.iter().map(weight).sum::<usize>() as u64);
                room =
                    rest.ok_or_else(|| Error::Guest("the guest sent more than its upper can hold".into()))?;
                let is_last = pieces.is_empty();
                if sender.send(pieces).await.is_err() || is_last {
                    break;
                }
            }
            Ok(())
        });
        let (fetched, stored) = tokio::join!(fetched, stored);
        fetched.and(stored.doing("save the container's files"))
    }

    /// Gives the guest what the host has written to the snapshot, over the saved upper if it is `new`.
    /// Returns whether the host had written anything.
    pub async fn seed(&self, new: bool) -> Result<bool> {
        let Some(Writable { upper, saved, .. }) = self.writable.clone() else { return Ok(false) };
        let (written, saved) = (has_entries(&upper)?, saved.filter(|_| new));
        if !written && saved.is_none() {
            return Ok(false);
        }
        let layers: Vec<PathBuf> = [upper].into_iter().chain(saved).collect();
        let mut rest = Pieces::of(&layers).doing("read the snapshot")?;
        loop {
            let pieces;
            (pieces, rest) = blocking(move || (batch(&mut rest), rest)).await;
            // Half an upper must not be taken for the start of the next.
            let (pieces, read) =
                pieces.map_or_else(|error| (Vec::new(), Err(error)), |pieces| (pieces, Ok(())));
            let is_last = pieces.is_empty();
            self.link.call(request::Kind::WriteUpper(WriteUpper { pieces })).await.map_err(|error| {
                Error::Guest(format!(
                    "cannot give the guest the container's files (see smolder.upper.size): {error}"
                ))
            })?;
            if is_last {
                return read.map(|()| written).doing("read the snapshot");
            }
        }
    }

    /// Once the guest has the host's writes, they would only hide its later changes to the same files.
    pub async fn absorb(&mut self) -> Result<()> {
        let Some(Writable { upper, .. }) = self.writable.clone() else { return Ok(()) };
        self.save().await?;
        let clear = move || {
            fs::read_dir(upper)?.try_for_each(|entry| match entry? {
                entry if entry.file_type()?.is_dir() => fs::remove_dir_all(entry.path()),
                entry => fs::remove_file(entry.path()),
            })
        };
        blocking(clear).await.doing("clear the snapshot's upper")
    }
}

/// The pieces are whole if an empty batch ends them.
fn store(
    mut batches: mpsc::Receiver<Vec<Piece>>,
    draft: &Path,
    writable: &Writable,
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
    fs::rename(draft, writable.folder.join(snapshot::SAVED_BLOB))?;
    // An overlay's root has the attributes of its upper's.
    if let Some((uid, gid, mode)) = root {
        chown(&writable.upper, Some(uid), Some(gid))?;
        fs::set_permissions(&writable.upper, Permissions::from_mode(mode))?;
    }
    File::open(&writable.folder)?.sync_all()
}
