//! Writes a staged directory's changes to the host.
//!
//! An apply checks its [`ApplyPlan`] for conflicts, notes the plan in the baseline, saves the baseline, executes the
//! plan, and saves the baseline again. If it is killed in between, [`Baseline::recover`] finds out how far it came.

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};

use rustix::fs::{self, FileType, OFlags};
use smolder_proto::Entry;

use crate::base::Base;
use crate::baseline::{Baseline, Stamp, stable_fingerprint};
use crate::compare::{Change, ChangeKind};
use crate::fingerprint::Fingerprint;
use crate::git::is_in_dot_git;
use crate::item::Item;
use crate::review::leave_out_dependents;
use crate::write::{TEMPORARY_NAME, Writer};

const SET_ID_BITS: u32 = 0o6000;

/// The changes that are to be made in one staged directory.
pub struct ApplyPlan<'a> {
    base: &'a Base,
    mount_path: &'a Path,
    /// The changes to make, in order of their paths.
    changes: Vec<&'a Change<'a>>,
    refused: Vec<(PathBuf, Refusal)>,
}

/// Why a change is not applied.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Refusal {
    /// The file is a device, a socket or a set-ID program, which would give a guest privileges on the host.
    Privileged,
    /// The file could make git on the host run a command.
    HeldBack,
    /// The path has the name of an apply's temporary file.
    ReservedName,
}

impl<'a> ApplyPlan<'a> {
    /// Plans the changes to `base`, which the container has on `mount_path`. `is_held_back` has a flag for each.
    pub fn new(
        base: &'a Base,
        mount_path: &'a Path,
        changes: &'a [Change<'a>],
        is_held_back: &[bool],
    ) -> Self {
        let mut plan = Self { base, mount_path, changes: Vec::new(), refused: Vec::new() };
        let mut is_left_out = Vec::new();
        for (change, &is_held_back) in changes.iter().zip(is_held_back) {
            let refusal = refusal(change, is_held_back);
            plan.refused.extend(refusal.map(|refusal| (plan.container_path(&change.path), refusal)));
            is_left_out.push(refusal.is_some());
        }
        leave_out_dependents(changes, &mut is_left_out);
        for (change, is_left_out) in changes.iter().zip(is_left_out) {
            if !is_left_out && change.is_needed_for(&change.after) {
                plan.changes.push(change);
            }
        }
        plan
    }

    /// Returns the changes that [`Self::execute`] makes, each with its path in the container.
    pub fn changes(&self) -> impl Iterator<Item = (PathBuf, ChangeKind)> {
        self.changes.iter().map(|change| (self.container_path(&change.path), change.kind))
    }

    /// Returns the container's paths of the changes that are not made.
    pub fn refused(&self) -> &[(PathBuf, Refusal)] {
        &self.refused
    }

    /// Returns the paths to be written that the host has added, changed or removed since the baseline.
    ///
    /// `baseline` then has all of the plan's paths as they are now, so executing the plan overwrites the conflicts.
    pub fn find_conflicts(&self, baseline: &mut Baseline) -> io::Result<Vec<PathBuf>> {
        let mut conflicts = Vec::new();
        for change in &self.changes {
            let container_path = self.container_path(&change.path);
            let stamp = Stamp::on_host(self.base, &change.path)?;
            if stamp == baseline.stamp(&container_path) {
                continue;
            }
            let fingerprint = stable_fingerprint(self.base, &change.path, stamp)?;
            let is_only_touched =
                fingerprint.is_some() && fingerprint == baseline.fingerprint(&container_path);
            // git makes and removes its own directories as it needs them, for example when it packs objects.
            let is_gits_directory = is_in_dot_git(&change.path)
                && change.after.as_ref().is_some_and(Item::is_dir)
                && change.before.as_ref().is_none_or(Item::is_dir);
            if !is_only_touched && !is_gits_directory {
                conflicts.push(container_path.clone());
            }
            baseline.set(container_path, stamp, fingerprint);
        }
        Ok(conflicts)
    }

    /// Removes what an interrupted apply has left behind, and notes in the baseline what this one is about to do.
    pub fn prepare(&self, baseline: &mut Baseline) -> io::Result<()> {
        for directory in baseline.take_interrupted_dirs(self.mount_path) {
            Writer(self.base).remove_temporary(&directory)?;
        }
        for change in &self.changes {
            let mut states = vec![change.fingerprint(self.base)?];
            match (&change.before, &change.after) {
                _ if needs_removal(change) => states.push(Fingerprint::ABSENT),
                // A directory gets its owner first and its mode afterwards.
                (Some(before), Some(after)) if after.is_dir() => {
                    let halfway = Entry { mode: before.entry.mode, ..after.entry.clone() };
                    states.push(Fingerprint::of_entry(&halfway, &[]));
                }
                _ => {}
            }
            baseline.set_pending(self.container_path(&change.path), states);
        }
        Ok(())
    }

    /// Makes the changes durably: first the removals, deepest first, and then the writes.
    ///
    /// Stops at the first path that fails, or that the host changes just then. `baseline` and `done` then have
    /// everything that was done, by paths in the container.
    pub fn execute(&self, baseline: &mut Baseline, done: &mut Vec<(PathBuf, ChangeKind)>) -> io::Result<()> {
        let writer = Writer(self.base);
        for change in self.changes.iter().rev().filter(|change| needs_removal(change)) {
            self.step(&change.path, baseline, Fingerprint::ABSENT, || {
                if change.removes_directory() {
                    writer.remove_temporary(&change.path)?;
                }
                writer.remove(&change.path)
            })?;
            if change.after.is_none() {
                done.push((self.container_path(&change.path), change.kind));
            }
        }
        // The path at which the host has each group of hard links. The owner can differ within a group, since a file
        // that is root's on the host stays root's.
        let mut linked: HashMap<(u64, Fingerprint), &Path> = HashMap::new();
        for change in &self.changes {
            let Some(item) = &change.after else { continue };
            let fingerprint = change.fingerprint(self.base)?;
            let mut source = None;
            if item.entry.link_group != 0 && !item.is_dir() {
                let first = *linked.entry((item.entry.link_group, fingerprint)).or_insert(&change.path);
                source = if first == change.path {
                    self.find_link_source(change, item)?
                } else {
                    Some(first.into())
                };
            }
            self.step(&change.path, baseline, fingerprint, || match &source {
                Some(source) => writer.link(&change.path, source),
                None => writer.write(&change.path, item),
            })?;
            done.push((self.container_path(&change.path), change.kind));
        }
        Ok(fs::syncfs(self.base.open("".as_ref(), OFlags::DIRECTORY)?)?)
    }

    /// Returns a path that is a hard link to `item` in the sandbox, and at which the host has an equal file already.
    fn find_link_source(&self, change: &Change, item: &Item) -> io::Result<Option<PathBuf>> {
        // An edit through a link to one of git's own files would change that file.
        for path in item.hard_links().filter(|path| *path != change.path && !is_in_dot_git(path)) {
            if Fingerprint::on_host(self.base, &path)? == change.fingerprint(self.base)? {
                return Ok(Some(path));
            }
        }
        Ok(None)
    }

    fn container_path(&self, path: &Path) -> PathBuf {
        self.mount_path.join(path).components().collect()
    }

    /// Runs `action` if the host's file at `path` still matches the baseline, and records the result there.
    fn step(
        &self,
        path: &Path,
        baseline: &mut Baseline,
        result: Fingerprint,
        action: impl FnOnce() -> io::Result<()>,
    ) -> io::Result<()> {
        let container_path = self.container_path(path);
        let expected = baseline.stamp(&container_path).without_ctime();
        let outcome = if Stamp::on_host(self.base, path)?.without_ctime() == expected {
            action()
        } else {
            Err(io::Error::new(io::ErrorKind::ResourceBusy, "the host has just changed it"))
        };
        outcome.map_err(|error| io::Error::new(error.kind(), format!("{container_path:?}: {error}")))?;
        baseline.set(container_path, Stamp::on_host(self.base, path)?, Some(result));
        Ok(())
    }
}

fn refusal(change: &Change, is_held_back: bool) -> Option<Refusal> {
    let item = change.after.as_ref().filter(|_| change.is_needed_for(&change.after))?;
    if !is_safe(item) {
        Some(Refusal::Privileged)
    } else if change.path.ends_with(TEMPORARY_NAME) {
        Some(Refusal::ReservedName)
    } else {
        is_held_back.then_some(Refusal::HeldBack)
    }
}

/// Whether an item can be created on the host without giving the guest privileges there.
fn is_safe(item: &Item) -> bool {
    match item.file_type() {
        FileType::RegularFile => item.entry.mode & SET_ID_BITS == 0,
        file_type => matches!(file_type, FileType::Directory | FileType::Symlink | FileType::Fifo),
    }
}

/// Whether the host's file must be removed: it is deleted, or it turns into or from a directory, which a rename
/// cannot do.
fn needs_removal(change: &Change) -> bool {
    change
        .before
        .as_ref()
        .is_some_and(|before| Some(before.is_dir()) != change.after.as_ref().map(Item::is_dir))
}
