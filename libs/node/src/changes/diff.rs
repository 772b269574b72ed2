//! Lists the paths that a container has added, changed, renamed and deleted.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use rustix::fs::FileType;
use serde::Serialize;
use smolder_changes::{Baseline, Change, ChangeKind, MAX_GIT_FILE_BYTES, find_renames, is_in_dot_git};

use super::patch::{self, FilePair, LineCounts};
use super::read::{Query, read_trees};
use super::review::{Reviewed, Scope, digest, load_baseline, review};
use super::tree::{Tree, serialize_kind};
use crate::error::{Error, Result};
use crate::namespace::Namespace;
use crate::text::escape_path;
use crate::warning::Warning;

/// What [`diff`] compares and reports.
#[derive(Clone, Copy, Debug, Default)]
pub struct DiffOptions<'a> {
    /// The changes to report.
    pub scope: Scope<'a>,
    /// The checkpoint to compare with, in place of the image.
    pub since: Option<&'a str>,
    /// What each entry says about the file's content.
    pub detail: Detail,
    /// Whether to report a renamed file only as a deletion and an addition.
    pub no_renames: bool,
}

/// What a [`DiffEntry`] says about a file's content.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Detail {
    /// The entry has only the size.
    #[default]
    Size,
    /// The entry has the numbers of inserted and deleted lines.
    Stat,
    /// The entries' patches together are one that `git apply` accepts. The patch of a rename is with the new path, and
    /// changes inside `.git` have none, unless the scope names a path there.
    Patch,
    /// Each entry has the patch of its own path, so a rename is a deletion and an addition.
    PatchPerPath,
}

/// One changed path. Serialized, it is an element of the released `--json` array.
#[derive(Debug, Serialize)]
pub struct DiffEntry {
    /// The path in the container, as [`escape_path`] writes it.
    pub path: String,
    /// What the container has done to the path.
    #[serde(serialize_with = "serialize_kind")]
    pub change: ChangeKind,
    /// `file`, `directory`, `symlink` or `special`.
    #[serde(rename = "type")]
    pub file_type: &'static str,
    /// The size of a regular file: at present, or before it was deleted.
    pub bytes: Option<u64>,
    /// Whether the upper holds a whole copy of a large file of the image or the staged directory beneath it.
    pub copied_up: bool,
    /// Whether the path is in a staged directory.
    pub staged: bool,
    /// Whether an apply holds the change back, because it could make git on the host run a command.
    pub held_back: bool,
    /// For an added file, the deleted file that it was renamed from.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub renamed_from: Option<String>,
    /// For a deleted file, the added file that it was renamed to.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub renamed_to: Option<String>,
    /// The inserted and deleted lines of a text file or a link. Those of a rename are with the new path.
    #[serde(flatten)]
    pub lines: Option<LineCounts>,
    /// The change as `git diff` would show it. The text is safe to print on a terminal.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub patch: Option<String>,
    /// In a staged directory that is compared with the host, the digest of all of the staged changes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub changes_digest: Option<String>,
}

/// What a diff has to say beside its entries.
#[derive(Debug, Default)]
pub struct DiffSummary {
    /// The digest of the staged changes, if there are any and they were compared with the host.
    pub digest: Option<String>,
    /// Where the container has the trees that were compared.
    pub roots: Vec<PathBuf>,
    /// What the patch lacks.
    pub warnings: Vec<Warning>,
}

/// Passes each change to `emit`, so that the patches need not all be in memory. The container may have stopped.
///
/// The shim has sent everything before the first call, so a slow `emit` holds up no sandbox.
pub async fn diff<E: From<Error>>(
    namespace: &Namespace<'_>,
    sandbox: &str,
    options: DiffOptions<'_>,
    emit: impl FnMut(DiffEntry) -> Result<(), E>,
) -> Result<DiffSummary, E> {
    let config = namespace.config();
    let mut target = namespace.target(sandbox).await?;
    let max_file_bytes = options.detail.max_file_bytes();
    let query = Query { paths: options.scope.paths, max_file_bytes, ..Query::default() };
    let earlier = match options.since {
        None => None,
        checkpoint => Some(read_trees(config, &mut target, Query { checkpoint, ..query }).await?),
    };
    let mut trees = read_trees(config, &mut target, query).await?;
    let git_files: Vec<_> = trees.iter().flat_map(Tree::unread_git_files).collect();
    if earlier.is_none() && !git_files.is_empty() {
        let max_file_bytes = MAX_GIT_FILE_BYTES as u64;
        let query = Query { paths: &git_files, max_file_bytes, only_staged: true, ..Query::default() };
        let with_data = read_trees(config, &mut target, query).await?;
        trees.iter_mut().try_for_each(|tree| tree.take_git_files(&with_data))?;
    }
    drop(target);
    diff_trees(&trees, earlier.as_deref(), options, emit)
}

pub(super) fn diff_trees<E: From<Error>>(
    trees: &[Tree],
    earlier: Option<&[Tree]>,
    options: DiffOptions,
    mut emit: impl FnMut(DiffEntry) -> Result<(), E>,
) -> Result<DiffSummary, E> {
    let baseline = if earlier.is_none() { load_baseline(trees)? } else { Baseline::default() };
    let reviews = review(trees, earlier, &baseline, options.scope)?;
    let has_staged_changes =
        reviews.iter().any(|review| review.tree.is_staged() && !review.changes.is_empty());
    let mut summary = DiffSummary {
        digest: (has_staged_changes && earlier.is_none()).then(|| digest(&reviews)).transpose()?,
        roots: trees.iter().map(|tree| tree.mount_path().into()).collect(),
        warnings: Vec::new(),
    };
    let mut unpatched_count = 0;
    for reviewed in &reviews {
        let lister = Lister::new(reviewed, options)?;
        for (position, change) in reviewed.changes.iter().enumerate().filter(|(_, change)| change.is_selected)
        {
            let mut entry = lister.entry(position, &mut summary.warnings)?;
            entry.changes_digest = summary.digest.clone().filter(|_| entry.staged);
            unpatched_count +=
                usize::from(lister.is_left_out_of_patch(change) && entry.file_type != "directory");
            emit(entry)?;
        }
    }
    summary.warnings.extend((unpatched_count > 0).then_some(Warning::DotGitNotInPatch(unpatched_count)));
    Ok(summary)
}

impl Detail {
    /// Returns the size of the largest file whose data is needed.
    pub(super) fn max_file_bytes(self) -> u64 {
        match self {
            Self::Size => 0,
            Self::Stat => patch::MAX_TEXT_BYTES as u64,
            Self::Patch | Self::PatchPerPath => patch::MAX_BINARY_BYTES as u64,
        }
    }
}

/// Makes the entries of one tree.
struct Lister<'a> {
    reviewed: &'a Reviewed<'a>,
    options: DiffOptions<'a>,
    /// For the position of each half of a rename, the other half.
    renames: HashMap<usize, &'a Change<'a>>,
}

impl<'a> Lister<'a> {
    fn new(reviewed: &'a Reviewed<'a>, options: DiffOptions<'a>) -> Result<Self> {
        let changes = &reviewed.changes;
        let found =
            if options.no_renames { Vec::new() } else { find_renames(reviewed.tree.base(), changes)? };
        let halves = found.iter().flat_map(|rename| [(rename.from, rename.to), (rename.to, rename.from)]);
        let renames = halves.map(|(half, other)| (half, &changes[other])).collect();
        Ok(Self { reviewed, options, renames })
    }

    fn entry(&self, position: usize, warnings: &mut Vec<Warning>) -> Result<DiffEntry> {
        let Reviewed { tree, changes, is_held_back } = self.reviewed;
        let change = &changes[position];
        let item = change.item();
        let other_half = self.renames.get(&position).copied();
        let shown = |path: &Path| escape_path(&tree.container_path(path));
        let other_path = |kind| other_half.filter(|other| other.kind == kind).map(|other| shown(&other.path));
        let mut entry = DiffEntry {
            path: shown(&change.path),
            change: change.kind,
            file_type: match item.file_type() {
                FileType::RegularFile => "file",
                FileType::Directory => "directory",
                FileType::Symlink => "symlink",
                _ => "special",
            },
            bytes: item.file_type().is_file().then_some(item.entry.size),
            copied_up: change.is_copied_up,
            staged: tree.is_staged(),
            held_back: is_held_back[position],
            renamed_from: other_path(ChangeKind::Deleted),
            renamed_to: other_path(ChangeKind::Added),
            lines: None,
            patch: None,
            changes_digest: None,
        };
        let pair = self.file_pair(change, other_half);
        match self.options.detail {
            Detail::Size => {}
            Detail::Stat => entry.lines = pair.map(FilePair::count_lines).transpose()?.flatten(),
            Detail::Patch | Detail::PatchPerPath => {
                entry.patch = Some(pair.map(|pair| pair.render(warnings)).transpose()?.unwrap_or_default());
            }
        }
        Ok(entry)
    }

    /// Returns the two files that the entry of `change` compares, unless the entry compares none.
    fn file_pair(&self, change: &'a Change, other_half: Option<&'a Change>) -> Option<FilePair<'a>> {
        if change.kind == ChangeKind::Same || self.is_left_out_of_patch(change) {
            return None;
        }
        let old = match other_half.filter(|_| self.options.detail != Detail::PatchPerPath) {
            Some(_) if change.kind == ChangeKind::Deleted => return None,
            Some(source) => source,
            None => change,
        };
        Some(FilePair { tree: self.reviewed.tree, old, new: change })
    }

    /// `git apply` rejects a whole patch that has a path inside `.git`.
    fn is_left_out_of_patch(&self, change: &Change) -> bool {
        self.options.detail == Detail::Patch && is_in_dot_git(&change.path) && {
            let path = self.reviewed.tree.container_path(&change.path);
            !self.options.scope.paths.iter().any(|named| is_in_dot_git(named) && path.starts_with(named))
        }
    }
}
