//! Draws checkpoints as a tree, for `smolder log`.

use anyhow::Result;
use smolder_node::checkpoints::LogEntry;

use crate::table::{self, Cell};

pub fn render(entries: &[LogEntry]) -> Result<String> {
    let parents: Vec<_> = entries.iter().map(|entry| entry.parent_index).collect();
    let rows = tree_lines(&parents).into_iter().map(|(prefix, index)| row(&prefix, &entries[index]));
    table::with_titles(["CHECKPOINT", "SIZE", "CREATED", "SANDBOX"], rows)
}

fn row(prefix: &str, entry: &LogEntry) -> [Cell; 4] {
    let baked = if entry.baked { " (baked)" } else { "" };
    let current = if entry.current { " (current)" } else { "" };
    [
        format!("{prefix}{}{baked}{current}", entry.name),
        table::bytes(entry.bytes),
        table::date(entry.created_unix_millis),
        entry.sandbox_name.clone().unwrap_or_else(|| format!("{:.12}", entry.sandbox)),
    ]
    .map(Some)
}

/// Returns the index of each node in the order of printing, with the lines to draw before it.
///
/// An only child stands directly under its parent, so a long chain stays narrow.
fn tree_lines(parents: &[Option<usize>]) -> Vec<(String, usize)> {
    // One extra node is the parent of all roots, and is not printed.
    let top = parents.len();
    let mut children = vec![Vec::new(); top + 1];
    for (child, parent) in parents.iter().enumerate() {
        children[parent.unwrap_or(top)].push(child);
    }
    let mut rows = Vec::new();
    let mut stack = vec![(top, String::new(), String::new())];
    while let Some((node, prefix, indent)) = stack.pop() {
        rows.push((prefix, node));
        for (index_from_end, &child) in children[node].iter().rev().enumerate() {
            let (branch, trunk) = match (children[node].len(), index_from_end) {
                (1, _) => ("", ""),
                (_, 0) => ("└─ ", "   "),
                _ => ("├─ ", "│  "),
            };
            stack.push((child, format!("{indent}{branch}"), format!("{indent}{trunk}")));
        }
    }
    rows.split_off(1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_branch_indents() {
        let rows = tree_lines(&[None, Some(0), Some(1), Some(2), Some(1), Some(4), Some(4)]);
        let text: Vec<_> = rows.iter().map(|(lines, node)| format!("{lines}{node}")).collect();
        assert_eq!(text, ["0", "1", "├─ 2", "│  3", "└─ 4", "   ├─ 5", "   └─ 6"]);

        let chain: Vec<_> = (0..100_000_usize).map(|node| node.checked_sub(1)).collect();
        assert_eq!(tree_lines(&chain).last(), Some(&(String::new(), 99_999)));
    }
}
