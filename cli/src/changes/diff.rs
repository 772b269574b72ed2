//! `smolder diff`.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use rustix::fs::FileType;
use serde::Serialize;
use smolder_changes::{Change, ChangeKind};

use super::patch;
use super::trees::{Subject, Tree, Wanted};
use crate::output;
use crate::sandboxes::{Place, show};

/// Serialized, it is an element of the `--json` array.
#[derive(Serialize)]
struct Row {
    path: String,
    change: &'static str,
    r#type: &'static str,
    /// Of a file: now, or before it was deleted.
    bytes: Option<u64>,
    copied_up: bool,
    staged: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    patch: Option<String>,
}

pub fn word(verdict: ChangeKind) -> &'static str {
    match verdict {
        ChangeKind::Added => "added",
        ChangeKind::Changed => "changed",
        ChangeKind::Deleted => "deleted",
        ChangeKind::Same => "same",
    }
}

pub fn shown(path: &Path) -> String {
    output::name(path.as_os_str().as_bytes())
}

fn row(tree: &Tree, change: &Change) -> Row {
    let item = change.after.as_ref().or(change.before.as_ref()).expect("one state has it");
    let kind = match item.kind() {
        FileType::RegularFile => "file",
        FileType::Directory => "directory",
        FileType::Symlink => "symlink",
        _ => "special",
    };
    Row {
        path: shown(&tree.name(&change.path)),
        change: word(change.verdict),
        r#type: kind,
        bytes: item.kind().is_file().then_some(item.entry.size),
        copied_up: change.is_copied_up,
        staged: tree.survey.is_some(),
        patch: None,
    }
}

pub async fn run(
    at: &Place<'_>,
    sandbox: &str,
    paths: &[PathBuf],
    since: Option<String>,
    as_patch: bool,
) -> Result<()> {
    let mut subject = Subject::find(at, sandbox).await?;
    let wanted =
        Wanted { paths, largest_file: if as_patch { patch::LARGEST as u64 } else { 0 }, ..Wanted::default() };
    let earlier = match since {
        None => Vec::new(),
        checkpoint => subject.read(at, &Wanted { checkpoint, ..wanted.clone() }).await?,
    };
    let mut rows = Vec::new();
    for tree in &subject.read(at, &wanted).await? {
        for change in tree.changes(&earlier)?.into_iter().filter(|change| change.is_chosen) {
            match as_patch.then(|| patch::of(tree, &change)).transpose()? {
                Some(patch) if !at.json => output::print(&patch)?,
                patch => rows.push(Row { patch, ..row(tree, &change) }),
            }
        }
    }
    if at.json {
        return output::print_json(&rows);
    }
    let line = |row: Row| {
        let slash = if row.r#type == "directory" && row.path != "/" { "/" } else { "" };
        let marks = [(row.copied_up, "  (copied up whole)"), (row.staged, "  (staged)")];
        let marks: String = marks.iter().filter(|(is, _)| *is).map(|(_, mark)| *mark).collect();
        let size = row.bytes.map(show::bytes).unwrap_or_default();
        format!("{:<7} {size:>10}  {}{slash}{marks}\n", row.change, output::escape_line(&row.path))
    };
    output::print(&rows.into_iter().map(line).collect::<String>())
}
