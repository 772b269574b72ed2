//! Chooses, from the differences in a tree, the changes that a diff lists and an apply writes.
//!
//! Both commands choose here, so that with the same options neither has a change that the other lacks.

use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};

use crate::base::Base;
use crate::baseline::{Baseline, Stamp};
use crate::compare::{Change, ChangeKind};
use crate::filter::{Filter, Matcher};
use crate::fingerprint::Fingerprint;
use crate::git::hooks::Hooks;
use crate::git::{is_git_bookkeeping, is_git_index};
use crate::write::TEMPORARY_NAME;

/// How many bytes of its hash a [`ChangesDigest`] shows.
const DIGEST_BYTES: usize = 20;

/// The rules by which the changes of one tree are chosen.
pub struct Review<'a> {
    /// The directory beneath the upper.
    pub base: &'a Base,
    /// Where the container has the tree.
    pub mount_path: &'a Path,
    /// What the user wants left out.
    pub filter: &'a Filter,
    /// The baseline, if a staged directory is compared with the host.
    pub baseline: Option<&'a Baseline>,
}

impl Review<'_> {
    /// Removes the changes that the filter leaves out, and the differences that only the host has caused.
    pub fn choose<'c>(&self, mut changes: Vec<Change<'c>>) -> io::Result<Vec<Change<'c>>> {
        if self.baseline.is_some() {
            // An interrupted apply can leave its temporary file in a directory that the sandbox has deleted.
            changes.retain(|change| change.after.is_some() || !change.path.ends_with(TEMPORARY_NAME));
        }
        let mut matcher = Matcher::new(self.filter, self.base, self.mount_path);
        let mut is_left_out = Vec::new();
        for change in &changes {
            let is_stale = !change.adds_directory() && self.is_stale(change)?;
            let is_kept_apart = self.is_bookkeeping_of_both_sides(change)?;
            is_left_out
                .push(is_stale || is_kept_apart || matcher.leaves_out(&change.path, change.item().is_dir())?);
        }
        leave_out_dependents(&changes, &mut is_left_out);

        // A directory that the host has removed comes back only for the sake of a change inside it.
        let mut chosen: Vec<Change> = Vec::new();
        for (change, _) in changes.into_iter().zip(is_left_out).rev().filter(|(_, is_left_out)| !is_left_out)
        {
            let has_entries = chosen.last().is_some_and(|next| next.path.starts_with(&change.path));
            if !(change.kind == ChangeKind::Added
                && change.adds_directory()
                && !has_entries
                && self.is_stale(&change)?)
            {
                chosen.push(change);
            }
        }
        chosen.reverse();
        Ok(chosen)
    }

    /// Returns for each change whether it could make git on the host run a command. `named` has the paths that the
    /// user has asked for by name, which are never held back.
    pub fn held_back(&self, changes: &[Change], named: &[PathBuf]) -> io::Result<Vec<bool>> {
        if self.baseline.is_none() {
            return Ok(vec![false; changes.len()]);
        }
        let hooks = Hooks::find(self.base, changes)?;
        let is_held = |change: &Change| {
            Ok(change.kind != ChangeKind::Same
                && !named.contains(&change.path)
                && hooks.is_affected_by(change)?)
        };
        changes.iter().map(is_held).collect()
    }

    /// Whether the change is to a file of git's bookkeeping that the host has changed too. Each side then keeps its own
    /// version, since a conflict there would block every apply after a checkout on the host.
    fn is_bookkeeping_of_both_sides(&self, change: &Change) -> io::Result<bool> {
        let Some(baseline) = self.baseline.filter(|_| is_git_bookkeeping(&change.path)) else {
            return Ok(false);
        };
        let path = self.mount_path.join(&change.path);
        Ok(change.kind != ChangeKind::Same
            && Stamp::on_host(self.base, &change.path)? != baseline.stamp(&path)
            && baseline.fingerprint(&path) != Some(Fingerprint::on_host(self.base, &change.path)?))
    }

    /// Whether the upper has only a copy of what the host once had, so that the sandbox has changed nothing. An index
    /// that git has merely refreshed is such a copy.
    fn is_stale(&self, change: &Change) -> io::Result<bool> {
        let (Some(baseline), Some(after)) = (self.baseline, &change.after) else { return Ok(false) };
        if change.kind == ChangeKind::Same {
            return Ok(false);
        }
        let path = self.mount_path.join(&change.path);
        // A file with a time of its own has been written by the sandbox, which may have meant to bring the old text back.
        if after.file_type().is_file()
            && !is_git_index(&change.path)
            && !baseline.stamp(&path).has_mtime_of(&after.entry)
        {
            return Ok(false);
        }
        let fingerprint = change.fingerprint(self.base)?;
        Ok(baseline.fingerprint(&path) == Some(fingerprint)
            || (is_git_index(&change.path)
                && after.file_type().is_file()
                && Fingerprint::on_host(self.base, &change.path)? == fingerprint))
    }
}

/// Also leaves out the changes that cannot be made without those that are left out already: all changes beneath a
/// path whose type was to change, and the removal of a directory that keeps an entry.
pub(crate) fn leave_out_dependents(changes: &[Change], is_left_out: &mut [bool]) {
    let mut next_left_out: Option<&Path> = None;
    for (change, is_left_out) in changes.iter().zip(&mut *is_left_out).rev() {
        let keeps_an_entry = next_left_out.is_some_and(|entry| entry.starts_with(&change.path));
        *is_left_out |= keeps_an_entry && change.removes_directory();
        if *is_left_out {
            next_left_out = Some(&change.path);
        }
    }
    let mut kept_as_it_is: Option<&Path> = None;
    for (change, is_left_out) in changes.iter().zip(is_left_out) {
        let is_replaced = change.removes_directory() && change.after.is_some();
        if kept_as_it_is.is_some_and(|ancestor| change.path.starts_with(ancestor)) {
            *is_left_out = true;
        } else if *is_left_out && (change.adds_directory() || is_replaced) {
            kept_as_it_is = Some(&change.path);
        }
    }
}

/// A hash of a list of changes, by which an apply can tell that it has the changes that the user has reviewed.
#[derive(Default)]
pub struct ChangesDigest(Sha256);

impl ChangesDigest {
    /// Adds the changes that an apply would have to make in one tree.
    pub fn add(&mut self, base: &Base, mount_path: &Path, changes: &[Change]) -> io::Result<()> {
        for change in changes.iter().filter(|change| change.is_needed_for(&change.after)) {
            self.0.update(mount_path.join(&change.path).as_os_str().as_bytes());
            self.0.update([0, change.kind as u8]);
            self.0.update(change.fingerprint(base)?.0);
        }
        Ok(())
    }

    /// Returns the digest in hexadecimal.
    pub fn finish(self) -> String {
        hex::encode(&self.0.finalize()[..DIGEST_BYTES])
    }
}
