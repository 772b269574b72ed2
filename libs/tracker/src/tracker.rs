//! Collects the events, and divides a save into passes.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::time::{Duration, Instant};

use smolder_proto::ChangeBatch;
use smolder_upper::change_size_bound;

use crate::events::Events;
use crate::handle::Handle;
use crate::inodes::{Inodes, Scope};
use crate::restored::Restored;

/// A batch ends with the change that brings its size to this many bytes.
const BATCH_BYTES: usize = 1 << 20;
/// A batch also ends after this time, so that the host sees progress while unchanged data is compared.
const BATCH_TIME: Duration = Duration::from_secs(1);

/// Follows the changes to one tmpfs.
///
/// A save reads the changes in passes while the writers go on. When a pass finds nothing that changed since the
/// pass before, what has been read is the tree as it was at the start of that last pass. A tree that keeps changing
/// gets there only if its writers are stopped.
pub struct Tracker {
    events: Events,
    inodes: Inodes,
    /// The host's commit to which the changes are relative, or 0 if there is none.
    base: u64,
    /// Whether the base commit knows the inodes by their numbers in this tmpfs. If not, the next changes must
    /// describe every inode.
    is_base_numbered: bool,
    dirty: HashMap<u64, Scope>,
    /// Whether the events have been turned off until the first commit. Any inode may then have changed.
    is_unwatched: bool,
    /// The files that have been opened since the last check for writers.
    opened: HashMap<u64, Handle>,
    save: Option<Save>,
}

/// The progress of a save.
#[derive(Default)]
struct Save {
    has_reset: bool,
    passes: u32,
    /// While a pass is under way, whether it has found a change.
    pass_has_changes: Option<bool>,
}

impl Tracker {
    /// Begins to follow the tmpfs that is mounted on `root`.
    ///
    /// If its files were restored from a commit, that commit is `base`, and `restored` describes the files.
    pub fn start(root: &Path, base: u64, restored: Restored) -> io::Result<Self> {
        let root = File::open(root)?;
        Ok(Self {
            events: Events::watch(&root)?,
            inodes: Inodes::new(root, restored),
            base,
            is_base_numbered: false,
            dirty: HashMap::new(),
            is_unwatched: false,
            opened: HashMap::new(),
            save: None,
        })
    }

    /// Returns the two descriptors that the tracker holds between saves. The first is readable when
    /// [`Self::drain_events`] has work to do.
    pub fn descriptors(&self) -> [BorrowedFd<'_>; 2] {
        [self.events.as_fd(), self.inodes.root().as_fd()]
    }

    /// Returns the commit to which the next changes are relative, or 0 if there is none.
    pub fn base(&self) -> u64 {
        self.base
    }

    /// Takes the events from the kernel's queue, which has no limit and so must be drained regularly.
    pub fn drain_events(&mut self) -> io::Result<()> {
        self.events.drain(|event| {
            let inode = event.handle.inode;
            if event.deletes_inode() {
                self.inodes.forget(inode);
                self.dirty.remove(&inode);
                self.opened.remove(&inode);
                return;
            }
            // A new inode is read whole when its directory is listed, so its own events do not matter until then.
            if self.is_base_numbered && !self.inodes.is_known(inode) {
                return;
            }
            if event.changes_content() {
                self.inodes.mark_written(inode);
                self.dirty.insert(inode, Scope::Content);
            } else if event.changes_attributes() {
                self.dirty.entry(inode).or_insert(Scope::Attributes);
            }
            if event.opens_file() {
                self.opened.insert(inode, event.handle);
            }
        })?;
        // With no base, the first save reads every inode, so further events would tell it nothing.
        if self.base == 0 && !self.is_unwatched && self.has_changes() {
            self.is_unwatched = true;
            self.events.unwatch_filesystem(self.inodes.root());
        }
        Ok(())
    }

    /// Drains the events, and finds out which of the opened files have been opened for writing.
    pub fn check_opened_files(&mut self) -> io::Result<()> {
        self.drain_events()?;
        for (inode, handle) in std::mem::take(&mut self.opened) {
            // The next save reads a dirty file anyway, unless the file still counts as unchanged since its restore.
            if (self.dirty.get(&inode) != Some(&Scope::Content) || self.inodes.is_as_restored(inode))
                && self.inodes.has_new_writer(handle).unwrap_or(true)
            {
                self.inodes.mark_written(inode);
                self.dirty.insert(inode, Scope::Content);
            }
        }
        // A writer that has closed its file before the check above has left an event.
        self.drain_events()
    }

    /// Returns whether the drained events call for a save.
    pub fn has_changes(&self) -> bool {
        self.is_unwatched || !self.dirty.is_empty()
    }

    /// Returns whether [`Self::check_opened_files`] has files to check.
    pub fn has_opened_files(&self) -> bool {
        !self.opened.is_empty()
    }

    /// Returns whether a file is known to be open for writing, and so can change without an event.
    pub fn has_files_open_for_writing(&self) -> bool {
        self.inodes.has_files_open_for_writing()
    }

    /// Returns the next changes of the present save, or begins a save if none is under way. With `ignores_base`,
    /// which only the first read may set, the changes describe the whole tree.
    pub fn read(&mut self, ignores_base: bool) -> io::Result<ChangeBatch> {
        if ignores_base {
            self.base = 0;
            self.is_base_numbered = false;
            self.inodes.forget_restored();
        }
        let mut save = self.save.take().unwrap_or_default();
        let batch = self.read_batch(&mut save);
        self.save = Some(save);
        batch
    }

    /// Ends the present save, if there is one. `commit` is the host's durable commit of the complete changes. With
    /// `None`, the next save sends those changes again.
    pub fn end_save(&mut self, commit: Option<u64>) {
        let Some(save) = self.save.take() else { return };
        let Some(commit) = commit else {
            self.dirty.extend(self.inodes.abort().into_iter().map(|inode| (inode, Scope::Content)));
            return;
        };
        self.inodes.commit();
        self.base = commit;
        self.is_unwatched = false;
        if save.has_reset {
            self.is_base_numbered = true;
            self.events.unwatch_filesystem(self.inodes.root());
            self.inodes.forget_restored();
        }
    }

    fn read_batch(&mut self, save: &mut Save) -> io::Result<ChangeBatch> {
        let mut has_changes = match save.pass_has_changes {
            Some(has_changes) => self.drain_events().map(|()| has_changes)?,
            None => self.begin_pass(save)?,
        };
        let deadline = Instant::now() + BATCH_TIME;
        let mut batch = ChangeBatch::default();
        let mut bytes = 0;
        let mut has_work = true;
        while has_work && bytes < BATCH_BYTES && Instant::now() < deadline {
            match self.inodes.take_change() {
                Some(change) => {
                    bytes += change_size_bound(&change);
                    batch.changes.push(change);
                    has_changes = true;
                }
                None => has_work = self.inodes.step(&self.events)?,
            }
        }
        save.pass_has_changes = has_work.then_some(has_changes);
        save.passes += u32::from(!has_work);
        Ok(ChangeBatch { passes: save.passes, is_complete: !has_work && !has_changes, ..batch })
    }

    /// Queues the work of a pass, and returns whether anything is known to have changed.
    fn begin_pass(&mut self, save: &mut Save) -> io::Result<bool> {
        self.check_opened_files()?;
        let mut dirty = std::mem::take(&mut self.dirty);
        if !self.is_base_numbered && !save.has_reset && (self.base == 0 || !dirty.is_empty()) {
            save.has_reset = true;
            return self.inodes.reset().map(|()| true);
        }
        dirty.retain(|&inode, _| self.inodes.is_known(inode));
        let has_changes = !dirty.is_empty();
        self.inodes.enqueue(dirty);
        Ok(has_changes)
    }
}
