//! Folds the changes under `.git`, and under directories with very many changes, into one line for each directory.

use std::collections::HashMap;

use smolder_node::changes::ChangeKind;

/// A directory is folded if its changes would take more lines than this.
const MAX_LINES: usize = 100;
/// Deeper directories are folded only with their ancestors, which bounds the work for each path.
const MAX_DEPTH: usize = 64;

/// A line of a listing, before folding.
pub trait Row {
    /// Returns the absolute path, as it is shown.
    fn path(&self) -> &str;

    fn change(&self) -> ChangeKind;

    /// Whether the row keeps its own line inside a folded directory.
    fn is_always_shown(&self) -> bool {
        false
    }
}

/// A line of a listing, after folding.
pub enum Line<'a, R> {
    Row(&'a R),
    Folded { directory: &'a str, rows: Vec<&'a R> },
}

/// Folds the rows, and keeps their order. The directories in `open`, and those above them, are never folded.
pub fn fold<'a, R: Row>(rows: &'a [R], open: &[String]) -> Vec<Line<'a, R>> {
    let is_open = |directory: &str| {
        open.iter().any(|path| path == directory || ancestors(path).any(|a| a == directory))
    };
    let mut folded = choose_directories(rows, is_open);
    let mut lines = Vec::new();
    for row in rows {
        let path = row.path();
        let directory = ancestors(path).chain([path]).find(|directory| folded.contains_key(directory));
        let Some(directory) = directory.filter(|_| !row.is_always_shown()) else {
            lines.push(Line::Row(row));
            continue;
        };
        let position = *folded.entry(directory).or_default().get_or_insert_with(|| {
            lines.push(Line::Folded { directory, rows: Vec::new() });
            lines.len() - 1
        });
        if let Line::Folded { rows, .. } = &mut lines[position] {
            rows.push(row);
        }
    }
    lines
}

/// Returns what has happened to a folded directory as a whole.
pub fn summary_change<R: Row>(directory: &str, rows: &[&R]) -> ChangeKind {
    rows.iter().find(|row| row.path() == directory).map_or(ChangeKind::Changed, |row| row.change())
}

/// Returns the directories to fold, each with room for the position of its line.
fn choose_directories<R: Row>(rows: &[R], is_open: impl Fn(&str) -> bool) -> HashMap<&str, Option<usize>> {
    let changes: HashMap<_, _> = rows.iter().map(|row| (row.path(), row.change())).collect();
    let mut row_counts: HashMap<&str, usize> = HashMap::new();
    for directory in rows.iter().flat_map(|row| ancestors(row.path())) {
        *row_counts.entry(directory).or_default() += 1;
    }
    let mut deepest_first: Vec<_> =
        row_counts.keys().copied().filter(|directory| !is_open(directory)).collect();
    deepest_first.sort_by_key(|directory| std::cmp::Reverse(directory.len()));

    let mut line_counts = row_counts.clone();
    let mut folded = HashMap::new();
    for directory in deepest_first {
        // A directory that is added or deleted as a whole is one thing to a reader, however its files are spread.
        let is_whole = matches!(changes.get(directory), Some(ChangeKind::Added | ChangeKind::Deleted));
        let lines = line_counts[directory];
        if directory.ends_with("/.git") || (if is_whole { row_counts[directory] } else { lines }) > MAX_LINES
        {
            folded.insert(directory, None);
            let saved_lines = lines - usize::from(!changes.contains_key(directory));
            for ancestor in ancestors(directory) {
                line_counts.entry(ancestor).and_modify(|lines| *lines -= saved_lines);
            }
        }
    }
    folded
}

/// Returns the directories above a path from the top down, without the root.
fn ancestors(path: &str) -> impl Iterator<Item = &str> {
    path.match_indices('/').skip(1).take(MAX_DEPTH).map(|(end, _)| &path[..end])
}

#[cfg(test)]
mod tests {
    use ChangeKind::{Added, Changed};

    use super::*;

    impl Row for (String, ChangeKind) {
        fn path(&self) -> &str {
            &self.0
        }

        fn change(&self) -> ChangeKind {
            self.1
        }

        fn is_always_shown(&self) -> bool {
            self.0.ends_with("pre-commit")
        }
    }

    fn files(directory: &str, count: usize, change: ChangeKind) -> Vec<(String, ChangeKind)> {
        (0..count).map(|number| (format!("{directory}/{number}"), change)).collect()
    }

    fn folded(rows: &[(String, ChangeKind)], open: &str) -> Vec<String> {
        let describe = |line| match line {
            Line::Row((path, _)) => String::clone(path),
            Line::Folded { directory, rows } => {
                format!("{} {directory} {}", summary_change(directory, &rows).name(), rows.len())
            }
        };
        fold(rows, &[open.into()]).into_iter().map(describe).collect()
    }

    #[test]
    fn git_and_large_trees_take_one_line_each() {
        let one = |path: &str| vec![(path.to_owned(), Added)];
        let rows = [
            one("/src/.git/hooks/pre-commit"),
            files("/src/.git/objects", 2, Added),
            files("/src/app/build", 101, Changed),
            one("/src/app/main.js"),
            one("/src/node_modules"),
            one("/src/node_modules/a"),
            files("/src/node_modules/a", 200, Added),
            one("/src/node_modules/b"),
        ];
        let expected = [
            "/src/.git/hooks/pre-commit",
            "changed /src/.git 2",
            "changed /src/app/build 101",
            "/src/app/main.js",
            "added /src/node_modules 203",
        ];
        assert_eq!(folded(&rows.concat(), "/src"), expected);
    }

    #[test]
    fn a_named_directory_and_a_small_one_stay_open() {
        assert_eq!(folded(&files("/src/lib", 100, Changed), "/src").len(), 100);
        assert_eq!(folded(&files("/src/lib", 500, Changed), "/src/lib").len(), 500);
        assert_eq!(folded(&files("/src/.git/refs", 3, Added), "/src/.git/refs").len(), 3);
    }
}
