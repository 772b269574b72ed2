//! A container's upper in the guest, and its copy in the container's snapshot.
//!
//! The copy is made when the task ends, and when the snapshotter is asked for the snapshot's mounts
//! meanwhile. It is one EROFS blob that appears by rename, so nothing from the guest is extracted.
//! What host tools then write to the snapshot goes into the guest when it next starts or resumes.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::{Path, PathBuf};
use std::time::Duration;

use smolder_config::names::{short_path, snapshot};
use smolder_erofs::{Limits, Replay};
use smolder_proto::{Piece, ReadUpper, Stage, WriteFiles, WriteUpper, errand, piece, request};
use smolder_upper::{Pieces, batch, weight};
use tokio::io::AsyncWriteExt;
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::mpsc;

use super::OWN;
use super::owner::{Machine, Sandbox};
use crate::containerd::rootfs::Writable;
use crate::error::{Doing, Error, Result, blocking, within};
use crate::host::absent;
use crate::link::Link;
use crate::vm;

/// The way between one container's upper and its snapshot.
#[derive(Clone)]
pub struct Upper {
    pub link: Link,
    /// `None` for a view.
    pub writable: Option<Writable>,
    /// In that snapshot.
    pub sandbox_folder: PathBuf,
    pub size: smolder_config::Upper,
    /// The share of each staged directory, in a guest that has booted for this task.
    pub staged: Vec<usize>,
    pub most_entries: u32,
    pub timeout: Duration,
}

/// What a guest's pieces may still come to.
pub struct Room(pub u64);

impl Room {
    pub fn take(&mut self, pieces: &[Piece]) -> Result<()> {
        let rest = self.0.checked_sub(pieces.iter().map(weight).sum::<usize>() as u64);
        self.0 = rest.ok_or_else(|| Error::Guest("the guest sent more than its upper can hold".into()))?;
        Ok(())
    }
}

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
        self.link.tell(vm::wake(Vec::new())?);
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
        let listen = |folder| UnixListener::bind(short_path(&folder, snapshot::SAVE_SOCKET));
        File::open(&self.sandbox_folder).and_then(listen).doing("listen for the snapshotter")
    }

    /// Has the snapshotter refuse the next use of the snapshot, since that would see older files.
    pub fn note_failure(&self, cause: &str) {
        if let Some(Writable { folder, .. }) = &self.writable {
            let note = File::options()
                .write(true)
                .create(true)
                .truncate(false)
                .open(folder.join(snapshot::SAVE_FAILURE));
            let _ = note.and_then(|mut note| io::Write::write_all(&mut note, cause.as_bytes()));
        }
    }

    /// Holes cost nothing, so a blob's size is bounded by its address space and by the stream's length.
    fn blob_limits(&self) -> Limits {
        Limits { layer_bytes: u64::MAX, entries: self.most_entries }
    }

    /// The most that its pieces can come to. Names, and the pieces themselves, are not charged to its size.
    pub fn room(&self) -> u64 {
        self.size.size.0 + (self.size.inodes + self.size.size.0 / 4096) * 1024
    }

    /// Its root's, and those of its staged directories.
    fn trees(&self) -> impl Iterator<Item = u32> + use<> {
        (0..).take(self.staged.len() + 1)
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
        within(self.timeout, "reading the container's files", all).await
    }

    async fn fetch(&self, tree: u32) -> Result<()> {
        let Some(writable) = self.writable.clone() else { return Ok(()) };
        let (sender, batches) = mpsc::channel(1);
        let draft = self.sandbox_folder.join("upper.erofs");
        let limits = self.blob_limits();
        let stored = blocking(move || store(batches, &draft, &writable, tree, limits));

        let mut room = Room(self.room());
        let fetched = within(self.timeout, "reading the container's files", async move {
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
        fetched.and(stored.doing("save the container's files"))
    }

    /// Written now, so that a full disk can still be told of at the end.
    pub fn reserve_failure_note(&self) -> Result<()> {
        let Some(writable) = &self.writable else { return Ok(()) };
        fs::write(writable.folder.join(snapshot::SAVE_FAILURE), [b' '; 4096]).doing("write to the snapshot")
    }

    /// Gives a new guest its staged directories, and all that is in the snapshot.
    pub async fn seed(&self) -> Result<()> {
        for (tree, &share) in (1..).zip(&self.staged) {
            let share = share.try_into().map_err(Error::invalid)?;
            self.link.errand(errand::Kind::Stage(Stage { tree, share })).await?;
        }
        let Some(writable) = &self.writable else { return Ok(()) };
        for tree in self.trees() {
            match File::open(writable.folder.join(blob_name(tree))) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                blob => {
                    let (blob, limits) = (blob.doing("open the saved files")?, self.blob_limits());
                    let replay = blocking(move || Replay::of(blob, limits)).await.map_err(io::Error::other);
                    self.send_upper(tree, replay.doing("read the saved files")?).await?;
                }
            }
        }
        if let Some(upper) = self.written_on_host()? {
            self.absorb(upper).await?;
        }
        Ok(())
    }

    /// The snapshot's own upper, if there is anything in it.
    pub fn written_on_host(&self) -> Result<Option<PathBuf>> {
        let Some(Writable { upper, .. }) = &self.writable else { return Ok(None) };
        Ok(fs::read_dir(upper).doing("read the snapshot")?.next().map(|_| upper.clone()))
    }

    /// Once the guest has the host's writes, they would only hide its later changes to the same files.
    /// They are saved with the rest before they are cleared, so no failure loses them.
    pub async fn absorb(&self, upper: PathBuf) -> Result<()> {
        self.send_upper(0, Pieces::of(&[&upper]).doing("read the snapshot")?).await?;
        self.fetch(0).await?;
        blocking(move || clear(&upper)).await.doing("clear the snapshot's upper")
    }

    /// Whether the container has files of its own from an earlier task.
    pub fn has_been_saved(&self) -> bool {
        self.writable.as_ref().is_some_and(|writable| writable.folder.join(snapshot::SAVED_BLOB).exists())
    }

    /// For a guest that has those files already.
    pub async fn discard_written(&self) -> Result<()> {
        let Some(upper) = self.written_on_host()? else { return Ok(()) };
        blocking(move || clear(&upper)).await.doing("clear the snapshot's upper")
    }

    /// For a reset: nothing that it has saved is to come back.
    pub async fn discard(&self) -> Result<()> {
        let Some(Writable { folder, .. }) = &self.writable else { return Ok(()) };
        let removed = self.trees().try_for_each(|tree| absent(fs::remove_file(folder.join(blob_name(tree)))));
        removed.doing("remove the saved files")?;
        self.discard_written().await
    }

    async fn send_upper(
        &self,
        tree: u32,
        mut rest: impl Iterator<Item = io::Result<Piece>> + Send + 'static,
    ) -> Result<()> {
        let mut from_start = true;
        loop {
            let pieces;
            (pieces, rest) = blocking(move || (batch(&mut rest), rest)).await;
            let pieces = pieces.doing("read the snapshot")?;
            let is_last = pieces.is_empty();
            let sent = if tree == 0 {
                self.link.call(request::Kind::WriteUpper(WriteUpper { pieces })).await
            } else {
                let write = WriteFiles { tree, from_start: std::mem::take(&mut from_start), pieces };
                self.link.with_timeout(self.timeout).errand(errand::Kind::Write(write)).await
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

fn blob_name(tree: u32) -> String {
    if tree == 0 { snapshot::SAVED_BLOB.into() } else { snapshot::staged_blob(tree) }
}

fn clear(folder: &Path) -> io::Result<()> {
    fs::read_dir(folder)?.try_for_each(|entry| match entry? {
        entry if entry.file_type()?.is_dir() => fs::remove_dir_all(entry.path()),
        entry => fs::remove_file(entry.path()),
    })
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
    fs::rename(draft, writable.folder.join(blob_name(tree)))?;
    // An overlay's root has the attributes of its upper's.
    if let Some((uid, gid, mode)) = root.filter(|_| tree == 0) {
        chown(&writable.upper, Some(uid), Some(gid))?;
        fs::set_permissions(&writable.upper, Permissions::from_mode(mode))?;
    }
    File::open(&writable.folder)?.sync_all()
}
