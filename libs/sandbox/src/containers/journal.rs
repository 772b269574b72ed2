//! Saves the changes to a container's uppers in a journal, which is in its containerd snapshot or with the files of its pod.

use std::cell::Cell;
use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use smolder_config::{Config, VmSize};
use smolder_journal::{Journal, Transaction, Usage};
use smolder_proto::{ChangeBatch, EndSave, Entry, ReadChanges, change};
use smolder_store::layout::snapshot::JOURNAL;
use smolder_store::reserve::{Reserve, is_disk_full};
use smolder_store::time::now_millis;

use super::budget::journal_limit;
use crate::agent::AgentClient;
use crate::error::{Context, Error, Result};
use crate::task::{blocking, with_timeout};

pub(super) const ACTION: &str = "save the container's files";
/// The containers run on for this many passes, so that they are frozen only for what has changed most recently.
const UNFROZEN_PASSES: u32 = 2;
/// A frozen process may still finish a system call, but the changes then end within a few passes.
const MAX_PASSES: u32 = 12;

/// Whether a save is needed even if the guest has changed nothing.
#[derive(Clone, Copy, PartialEq)]
pub enum SaveIf {
    /// Saves only if the guest reports changes.
    Changed,
    /// The host is about to use its copy, which must therefore exist.
    Always,
}

/// Where one container's uppers are saved, and within what limits.
#[derive(Clone)]
pub(super) struct SaveTarget {
    /// The directory of the journal.
    pub dir: PathBuf,
    /// The upper directory of one of Smolder's own containerd snapshots.
    pub host_upper: Option<PathBuf>,
    /// The number of overlays, which are the root and the staged directories.
    pub overlays: u32,
    pub limit: Usage,
    pub timeout: Duration,
}

/// Saves the changes to one container's uppers. A clone of this can be moved into a job.
#[derive(Clone)]
pub struct JournalWriter {
    pub(super) target: SaveTarget,
    pub(super) reserve: Reserve,
    pub(super) state: Rc<JournalState>,
}

/// What one save leaves for the next.
#[derive(Default)]
pub struct JournalState {
    /// The last commit came from the present guest, and no save has failed since.
    is_of_present_guest: Cell<bool>,
    /// The journal has no room for another commit, so the next save replaces it.
    is_overfull: Cell<bool>,
    /// The log has the warning about a file with too many extended attributes, which a task gives only once.
    has_warned: Cell<bool>,
}

impl JournalState {
    pub fn is_of_present_guest(&self) -> bool {
        self.is_of_present_guest.get()
    }

    /// Notes that the guest has been replaced.
    pub fn forget_guest(&self) {
        self.is_of_present_guest.set(false);
    }
}

/// A save whose changes are durable.
struct Committed {
    journal: Journal,
    id: u64,
    is_new: bool,
    used_bytes: u64,
}

impl JournalWriter {
    /// Makes the writer for a pod container whose journal is in `dir`.
    pub fn for_pod_container(
        dir: PathBuf,
        state: Rc<JournalState>,
        vm_size: &VmSize,
        config: &Config,
    ) -> Self {
        let timeout = config.timeouts.snapshot.0;
        let target =
            SaveTarget { dir, host_upper: None, overlays: 1, limit: journal_limit(vm_size), timeout };
        Self { target, reserve: Reserve::new(config), state }
    }

    /// Saves the guest's changes durably, and returns whether there were any. If the future is dropped, the journal
    /// keeps its last commit, and the next save makes up for this one.
    pub async fn save(&self, agent: &AgentClient, condition: SaveIf) -> Result<bool> {
        let was_of_present_guest = self.state.is_of_present_guest.replace(false);
        let patient = agent.with_timeout(self.target.timeout);
        let saved = with_timeout(
            self.target.timeout,
            "reading the container's files",
            self.commit(&patient, condition),
        )
        .await;
        let commit = saved.as_ref().ok().and_then(Option::as_ref).map_or(0, |committed| committed.id);
        let did_not_fit = matches!(&saved, Err(Error::Host(_, error)) if is_disk_full(error));
        let room_bytes = if did_not_fit { 1 } else { room_bytes(&self.reserve) };
        // If this is lost, the guest sends the same changes again with its next save.
        let _ = agent.end_save(EndSave { has_failed: saved.is_err(), commit, room_bytes }).await;
        let Some(Committed { journal, is_new, used_bytes, .. }) = saved? else {
            self.state.is_of_present_guest.set(was_of_present_guest);
            return Ok(false);
        };
        self.state.is_of_present_guest.set(true);
        let free_bytes = self.reserve.free_bytes().unwrap_or(u64::MAX);
        if is_new && let Err(error) = blocking(move || journal.compact_if_due(used_bytes, free_bytes)).await {
            tracing::warn!("cannot compact the journal of the container's files: {error}");
        }
        Ok(is_new)
    }

    async fn commit(&self, agent: &AgentClient, condition: SaveIf) -> Result<Option<Committed>> {
        let (may_need_save, base) = agent.begin_save().await?;
        if !may_need_save && condition == SaveIf::Changed {
            return Ok(None);
        }
        let dir = self.target.dir.clone();
        let (journal, commits) = blocking(move || open(&dir)).await.context(ACTION)?;
        let parent = Some(base).filter(|base| commits.contains(base) && !self.state.is_overfull.get());

        let first =
            agent.read_changes(ReadChanges { ignores_base: parent.is_none(), freezes: false }).await?;
        if first.is_complete && first.changes.is_empty() && parent.is_some() && commits.last() == Some(&base)
        {
            return Ok(Some(Committed { journal, id: base, is_new: false, used_bytes: first.used_bytes }));
        }
        let limit = self.target.limit;
        let begin = move || journal.begin(parent, limit).map(|transaction| (transaction, journal));
        let open = blocking(begin).await.context(ACTION)?;
        let ((transaction, journal), last) = self.append_all(agent, open, first).await?;

        let time = now_millis();
        let SaveTarget { host_upper, overlays, .. } = self.target.clone();
        let finish = move || -> io::Result<Committed> {
            let id = Journal::new_id()?;
            transaction.commit(id, time)?;
            host_upper.zip(last.root).map(|(dir, root)| give_root_attributes(&dir, &root)).transpose()?;
            // This also syncs the file that marks this task as unsaved, which must be as durable as the commits.
            journal.remove_all_but(Some(JOURNAL), overlays)?;
            Ok(Committed { journal, id, is_new: true, used_bytes: last.used_bytes })
        };
        let committed = blocking(finish).await.context(ACTION)?;
        self.state.is_overfull.set(false);
        Ok(Some(committed))
    }

    /// Appends `batch` and all that follow it, and returns the last batch without its changes. The journal's lock
    /// goes along with the transaction, so that it is held until the transaction has been dropped.
    async fn append_all(
        &self,
        agent: &AgentClient,
        mut open: (Transaction, Journal),
        mut batch: ChangeBatch,
    ) -> Result<((Transaction, Journal), ChangeBatch)> {
        loop {
            let changes = std::mem::take(&mut batch.changes);
            let entries = changes.iter().filter_map(|change| match &change.kind {
                Some(change::Kind::Attributes(entry)) => Some(&**entry),
                _ => None,
            });
            self.state.has_warned.set(self.state.has_warned.get() || warn_of_unlisted_xattrs(entries));
            let append =
                move || changes.into_iter().try_for_each(|change| open.0.append(change)).map(|()| open);
            let appended = blocking(append).await;
            if let Err(smolder_journal::Error::Overfull) = appended {
                self.state.is_overfull.set(true);
            }
            open = appended.context(ACTION)?;
            if batch.is_complete {
                return Ok((open, batch));
            }
            if batch.passes >= MAX_PASSES {
                return Err(Error::Guest("the container's files kept changing while it was frozen".into()));
            }
            batch = agent
                .read_changes(ReadChanges { ignores_base: false, freezes: batch.passes >= UNFROZEN_PASSES })
                .await?;
        }
    }
}

/// Returns a value of `smolder.upper.sync` as the guest agent takes it, with 0 for none.
pub fn sync_millis(interval: Option<Duration>) -> u64 {
    interval.map_or(0, |interval| interval.as_millis().try_into().unwrap_or(u64::MAX))
}

/// Returns how much an upper may grow before its next save. The result is never 0, which would mean no bound.
pub fn room_bytes(reserve: &Reserve) -> u64 {
    /// Up to this much stays free, because new data may take space twice: in the spill file and in the journal.
    const MAX_KEPT_BYTES: u64 = 4 << 30;
    reserve.free_bytes().map_or(u64::MAX, |free| (free - MAX_KEPT_BYTES.min(free / 2)).max(1))
}

/// Locks the journal, and lists its commits. A damaged journal has none, so that the save replaces it.
fn open(dir: &Path) -> io::Result<(Journal, Vec<u64>)> {
    let journal = Journal::lock(dir)?;
    let commits = match journal.commits() {
        Err(smolder_journal::Error::Damaged(_)) => Vec::new(),
        commits => commits?,
    };
    Ok((journal, commits))
}

/// Gives the containerd snapshot's upper directory the owner and mode of the container's root. The root of the host's
/// overlay takes them from that directory.
pub(super) fn give_root_attributes(host_upper: &Path, root: &Entry) -> io::Result<()> {
    chown(host_upper, Some(root.uid), Some(root.gid))?;
    fs::set_permissions(host_upper, Permissions::from_mode(root.mode & 0o7777))
}

/// Logs the first of `entries` whose extended attributes the guest could not list. Returns whether there is one.
pub(super) fn warn_of_unlisted_xattrs<'a>(mut entries: impl Iterator<Item = &'a Entry>) -> bool {
    let Some(entry) = entries.find(|entry| entry.has_unlisted_xattrs) else { return false };
    tracing::warn!(
        name = %entry.name[..entry.name.len().min(255)].escape_ascii(),
        "saving a file with only its ACLs and capabilities, because it has too many extended attributes to list"
    );
    true
}
