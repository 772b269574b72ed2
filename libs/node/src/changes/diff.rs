//! Lists the paths that a container has added, changed and deleted.

use std::path::PathBuf;

use rustix::fs::FileType;
use serde::Serialize;
use smolder_changes::{Change, ChangeKind};

use super::patch;
use super::read::{Query, read_trees};
use super::tree::{Tree, serialize_kind};
use crate::error::Error;
use crate::namespace::Namespace;
use crate::text::escape_path;

/// What [`diff`] compares and reports.
#[derive(Clone, Copy, Debug, Default)]
pub struct DiffOptions<'a> {
    /// Only changes under these paths of the container are reported. An empty list selects everything.
    pub paths: &'a [PathBuf],
    /// The checkpoint to compare with, in place of the image.
    pub since: Option<&'a str>,
    /// Whether each entry has a patch.
    pub with_patches: bool,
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
    /// The change as `git diff` would show it. The text is safe to print on a terminal.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub patch: Option<String>,
}

impl DiffEntry {
    fn new(tree: &Tree, change: &Change, patch: Option<String>) -> Self {
        let item =
            change.after.as_ref().or(change.before.as_ref()).expect("one of the two states has the path");
        Self {
            path: escape_path(&tree.container_path(&change.path)),
            change: change.kind,
            file_type: match item.file_type() {
                FileType::RegularFile => "file",
                FileType::Directory => "directory",
                FileType::Symlink => "symlink",
                _ => "special",
            },
            bytes: item.file_type().is_file().then_some(item.entry.size),
            copied_up: change.is_copied_up,
            staged: tree.baseline_path().is_some(),
            patch,
        }
    }
}

/// Passes each change to `emit`, so that the patches need not all be in memory. The container may have stopped.
///
/// The shim has sent everything before the first call, so a slow `emit` holds up no sandbox.
pub async fn diff<E: From<Error>>(
    namespace: &Namespace<'_>,
    sandbox: &str,
    options: DiffOptions<'_>,
    mut emit: impl FnMut(DiffEntry) -> Result<(), E>,
) -> Result<(), E> {
    let config = namespace.config();
    let mut target = namespace.target(sandbox).await?;
    let max_file_bytes = if options.with_patches { patch::MAX_TEXT_BYTES as u64 } else { 0 };
    let query = Query { paths: options.paths, max_file_bytes, ..Query::default() };
    let earlier = match options.since {
        None => Vec::new(),
        checkpoint => read_trees(config, &mut target, Query { checkpoint, ..query }).await?,
    };
    let trees = read_trees(config, &mut target, query).await?;
    drop(target);
    for tree in &trees {
        for change in tree.changes(&earlier)?.iter().filter(|change| change.is_selected) {
            let patch = options.with_patches.then(|| patch::render(tree, change)).transpose()?;
            emit(DiffEntry::new(tree, change, patch))?;
        }
    }
    Ok(())
}
