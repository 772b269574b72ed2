//! Formats the lines that `diff`, `diff --stat` and `apply` print.

use smolder_node::changes::{AppliedPath, ChangeKind, DiffEntry, LineCounts};

use super::fold::{Line, Row, summary_change};
use crate::output::escape_line;
use crate::table;

/// The most plus and minus signs on a line of `--stat`.
const MAX_GRAPH_WIDTH: usize = 40;
/// A longer path does not push the other lines' counts to the right.
const MAX_ALIGNED_WIDTH: usize = 60;

impl Row for DiffEntry {
    fn path(&self) -> &str {
        &self.path
    }

    fn change(&self) -> ChangeKind {
        self.change
    }

    fn is_always_shown(&self) -> bool {
        self.held_back
    }
}

impl Row for AppliedPath {
    fn path(&self) -> &str {
        &self.path.path
    }

    fn change(&self) -> ChangeKind {
        self.path.change
    }
}

/// Returns the text of a plain `diff`.
pub fn diff(lines: &[Line<DiffEntry>]) -> String {
    let is_shown = is_shown_among(lines);
    lines.iter().filter(|line| is_shown(line)).map(|line| escape_line(&diff_line(line)) + "\n").collect()
}

/// Returns a test that fails for the old path of a rename whose new path has a line of its own. If the new path is
/// folded away, the old path keeps its line, so that no file disappears unseen.
fn is_shown_among<'a>(lines: &'a [Line<DiffEntry>]) -> impl Fn(&Line<DiffEntry>) -> bool + 'a {
    let source = |line: &'a Line<DiffEntry>| match line {
        Line::Row(entry) => entry.renamed_from.as_deref(),
        Line::Folded { .. } => None,
    };
    let sources: std::collections::HashSet<_> = lines.iter().filter_map(source).collect();
    move |line| !matches!(line, Line::Row(entry) if sources.contains(&*entry.path))
}

fn diff_line(line: &Line<DiffEntry>) -> String {
    let (change, bytes, entry) = match line {
        Line::Row(entry) if entry.renamed_from.is_some() || entry.renamed_to.is_some() => {
            ("renamed", entry.bytes, *entry)
        }
        Line::Row(entry) => (entry.change.name(), entry.bytes, *entry),
        Line::Folded { directory, rows } => {
            let bytes = rows.iter().filter_map(|entry| entry.bytes).fold(0, u64::saturating_add);
            (summary_change(directory, rows).name(), Some(bytes), rows[0])
        }
    };
    let size = bytes.map(table::bytes).unwrap_or_default();
    let copied_up = if entry.copied_up && matches!(line, Line::Row(_)) { "  (copied up whole)" } else { "" };
    let staged = match entry {
        DiffEntry { held_back: true, .. } => "  (staged, held back)",
        DiffEntry { staged: true, .. } => "  (staged)",
        _ => "",
    };
    format!("{change:<7} {size:>10}  {}{copied_up}{staged}", name(line))
}

fn name(line: &Line<DiffEntry>) -> String {
    match line {
        Line::Folded { directory, rows } => folded_name(directory, rows.len()),
        Line::Row(DiffEntry { renamed_from: Some(from), path, .. }) => format!("{from} -> {path}"),
        Line::Row(DiffEntry { renamed_to: Some(to), path, .. }) => format!("{path} -> {to}"),
        Line::Row(entry) if entry.file_type == "directory" && entry.path != "/" => format!("{}/", entry.path),
        Line::Row(entry) => entry.path.clone(),
    }
}

fn folded_name(directory: &str, count: usize) -> String {
    format!("{directory}/  ({})", counted(count, "path"))
}

/// Returns the text of `diff --stat`, which leaves out directories and files that have only been copied up.
pub fn stat(lines: &[Line<DiffEntry>]) -> String {
    let is_file = |entry: &DiffEntry| {
        (entry.file_type != "directory" || entry.lines.is_some()) && entry.change != ChangeKind::Same
    };
    let is_shown = is_shown_among(lines);
    let mut rows = Vec::new();
    let mut all = Vec::new();
    for line in lines.iter().filter(|line| is_shown(line)) {
        let (entries, counts) = match line {
            Line::Row(entry) if !is_file(entry) => continue,
            Line::Row(entry) if entry.renamed_to.is_some() => (vec![*entry], Some(LineCounts::default())),
            Line::Row(entry) => (vec![*entry], entry.lines),
            Line::Folded { rows, .. } => (rows.clone(), Some(total(rows))),
        };
        rows.push((escape_line(&name(line)), counts));
        all.extend(entries.into_iter().filter(|entry| is_file(entry) && entry.renamed_to.is_none()));
    }
    if rows.is_empty() {
        return String::new();
    }
    let LineCounts { insertions, deletions } = total(&all);
    format!(
        "{} {} changed, {}(+), {}(-)\n",
        stat_rows(&rows),
        counted(all.len(), "file"),
        counted(insertions, "insertion"),
        counted(deletions, "deletion")
    )
}

/// Lays out names with their counts. A file without counts is binary.
fn stat_rows(rows: &[(String, Option<LineCounts>)]) -> String {
    let sum = |counts: LineCounts| counts.insertions + counts.deletions;
    let widths = rows.iter().map(|(name, _)| name.chars().count());
    let name_width = widths.filter(|&width| width <= MAX_ALIGNED_WIDTH).max().unwrap_or(0);
    let most = rows.iter().filter_map(|(_, counts)| counts.map(sum)).max().unwrap_or(0);
    let count_width = most.to_string().len().max("Bin".len());
    let bar =
        |sign: &str, count: usize| sign.repeat((count * MAX_GRAPH_WIDTH).div_ceil(most.max(MAX_GRAPH_WIDTH)));
    let mut text = String::new();
    for (name, counts) in rows {
        let count = counts.map_or("Bin".into(), |counts| sum(counts).to_string());
        let LineCounts { insertions, deletions } = counts.unwrap_or_default();
        let graph = bar("+", insertions) + &bar("-", deletions);
        text += format!(" {name:<name_width$} | {count:>count_width$} {graph}").trim_end();
        text.push('\n');
    }
    text
}

fn total(entries: &[&DiffEntry]) -> LineCounts {
    let counts = || entries.iter().filter_map(|entry| entry.lines);
    LineCounts {
        insertions: counts().map(|counts| counts.insertions).sum(),
        deletions: counts().map(|counts| counts.deletions).sum(),
    }
}

/// Returns a line of `apply`, which is not escaped yet.
pub fn applied(line: &Line<AppliedPath>) -> String {
    let (change, name) = match line {
        Line::Row(row) => (row.change(), row.path().into()),
        Line::Folded { directory, rows } => {
            (summary_change(directory, rows), folded_name(directory, rows.len()))
        }
    };
    format!("{:<7} {name}", change.name())
}

fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

#[cfg(test)]
mod tests {
    use super::super::fold::fold;
    use super::*;

    fn file(path: &str, change: ChangeKind, lines: Option<(usize, usize)>) -> DiffEntry {
        DiffEntry {
            path: path.into(),
            change,
            file_type: "file",
            bytes: Some(5),
            copied_up: false,
            staged: true,
            held_back: false,
            renamed_from: None,
            renamed_to: None,
            lines: lines.map(|(insertions, deletions)| LineCounts { insertions, deletions }),
            patch: None,
            changes_digest: None,
        }
    }

    fn example() -> Vec<DiffEntry> {
        vec![
            file("/src/.git/HEAD", ChangeKind::Changed, Some((1, 1))),
            DiffEntry { held_back: true, ..file("/src/.git/config", ChangeKind::Changed, Some((2, 0))) },
            file("/src/.git/index", ChangeKind::Changed, None),
            DiffEntry { renamed_to: Some("/src/b".into()), ..file("/src/a", ChangeKind::Deleted, None) },
            DiffEntry {
                renamed_from: Some("/src/a".into()),
                ..file("/src/b", ChangeKind::Added, Some((0, 1)))
            },
            file("/src/é\n.png", ChangeKind::Added, None),
        ]
    }

    #[test]
    fn a_rename_takes_one_line_and_a_held_back_file_is_never_folded() {
        let expected = [
            "changed       10 B  /src/.git/  (2 paths)  (staged)\n",
            "changed        5 B  /src/.git/config  (staged, held back)\n",
            "renamed        5 B  /src/a -> /src/b  (staged)\n",
            "added          5 B  /src/é\\n.png  (staged)\n",
        ];
        assert_eq!(diff(&fold(&example(), &["/src".into()])), expected.concat());
    }

    #[test]
    fn a_stat_counts_folded_files_too() {
        let expected = [
            " /src/.git/  (2 paths) |   2 +-\n",
            " /src/.git/config      |   2 ++\n",
            " /src/a -> /src/b      |   1 -\n",
            " /src/é\\n.png          | Bin\n",
            " 5 files changed, 3 insertions(+), 2 deletions(-)\n",
        ];
        assert_eq!(stat(&fold(&example(), &["/src".into()])), expected.concat());
    }
}
