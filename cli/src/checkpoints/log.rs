//! `smolder log`.

use std::collections::BTreeSet;

use anyhow::Result;
use serde::Serialize;
use smolder_sparse::UsageCounter;
use smolder_vm_snapshot::{Lineage, Name, Record};

use super::{KUBERNETES, Store, warn};
use crate::output;
use crate::sandboxes::{Finder, Place, show};

/// The `--json` object.
#[derive(Serialize)]
struct Entry<'a> {
    name: String,
    parent: Option<String>,
    /// What it adds to the older ones that are shown.
    bytes: u64,
    created_unix_millis: u64,
    sandbox: &'a str,
    sandbox_name: Option<&'a str>,
    image: &'a str,
    baked: bool,
    /// The sandbox that was asked about goes on from it.
    current: bool,
}

pub async fn run(at: &Place<'_>, finder: &Finder<'_>, typed: Option<&str>) -> Result<()> {
    let found = match typed {
        Some(typed) => Some(finder.describe(typed).await),
        None => None,
    };
    let live = found.as_ref().and_then(|found| found.as_ref().ok());
    let namespace =
        if typed.is_some_and(|typed| typed.contains('/')) { KUBERNETES } else { at.namespace.as_str() };
    let shelf = Store::of(at, namespace)?.shelf;
    let readable = |(name, record): (Name, std::io::Result<Record>)| {
        Some((record.inspect_err(|error| warn(format_args!("{name}: {error}"))).ok()?, name))
    };
    let mut all: Vec<_> = shelf.list()?.into_iter().filter_map(readable).collect();
    let head = live.and_then(|sandbox| sandbox.figures.checkpoint.clone());
    if let Some(typed) = typed {
        let is_its = |(Record { origin, .. }, name): &&(Record, Name)| match live {
            Some(live) => origin.sandbox == live.key.id.as_str() || Some(name.to_string()) == head,
            None => !typed.is_empty() && (origin.sandbox_name == typed || origin.sandbox.starts_with(typed)),
        };
        let root = |(record, _): &(Record, Name)| record.metadata.lineage.root().map(str::to_owned);
        let roots: BTreeSet<_> = all.iter().filter(is_its).map(root).collect();
        all.retain(|checkpoint| roots.contains(&root(checkpoint)));
        if let (true, Some(Err(error))) = (all.is_empty(), found) {
            return Err(error);
        }
    }

    let parents =
        Lineage::parents(&all.iter().map(|(record, _)| &record.metadata.lineage).collect::<Vec<_>>());
    let (mut tally, mut entries) = (UsageCounter::default(), Vec::new());
    for ((Record { origin, image, .. }, name), parent) in all.iter().zip(&parents) {
        entries.push(Entry {
            name: name.to_string(),
            parent: parent.map(|parent| all[parent].1.to_string()),
            bytes: shelf.disk_usage(name, &mut tally)?,
            created_unix_millis: origin.unix_millis,
            sandbox: &origin.sandbox,
            sandbox_name: Some(&*origin.sandbox_name).filter(|name| !name.is_empty()),
            image: &image.reference,
            baked: origin.is_baked,
            current: Some(name.to_string()) == head,
        });
    }
    if at.json {
        return output::print_json(&entries);
    }
    let rows = draw(&parents).into_iter().map(|(lines, index)| {
        let entry = &entries[index];
        let marks = [(entry.baked, " (baked)"), (entry.current, " (current)")];
        let marks: String = marks.into_iter().filter_map(|(is, mark)| is.then_some(mark)).collect();
        let sandbox = entry.sandbox_name.map_or_else(|| format!("{:.12}", entry.sandbox), Into::into);
        [
            format!("{lines}{}{marks}", entry.name),
            show::bytes(entry.bytes),
            show::date(entry.created_unix_millis),
            sandbox,
        ]
        .map(Some)
    });
    let titles = ["CHECKPOINT", "SIZE", "CREATED", "SANDBOX"].map(|title| Some(title.into()));
    output::print(&show::layout([titles].into_iter().chain(rows))?)
}

/// The order in which to print, and the lines before each. An only child stands right under its
/// parent, so a long chain stays narrow.
fn draw(parents: &[Option<usize>]) -> Vec<(String, usize)> {
    // The last is the roots'.
    let mut children = vec![Vec::new(); parents.len() + 1];
    parents
        .iter()
        .enumerate()
        .for_each(|(child, parent)| children[parent.unwrap_or(parents.len())].push(child));
    let (mut rows, mut next) = (Vec::new(), vec![(parents.len(), String::new(), String::new())]);
    while let Some((node, own, below)) = next.pop() {
        rows.push((own, node));
        for (place, &child) in children[node].iter().rev().enumerate() {
            let (branch, trunk) = match (children[node].len(), place) {
                (1, _) => ("", ""),
                (_, 0) => ("└─ ", "   "),
                _ => ("├─ ", "│  "),
            };
            next.push((child, format!("{below}{branch}"), format!("{below}{trunk}")));
        }
    }
    rows.split_off(1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_branching_indents() {
        let rows = draw(&[None, Some(0), Some(1), Some(2), Some(1), Some(4), Some(4)]);
        let text: Vec<_> = rows.iter().map(|(lines, node)| format!("{lines}{node}")).collect();
        assert_eq!(text, ["0", "1", "├─ 2", "│  3", "└─ 4", "   ├─ 5", "   └─ 6"]);

        let chain: Vec<_> = (0..100_000_usize).map(|node| node.checked_sub(1)).collect();
        assert_eq!(draw(&chain).last(), Some(&(String::new(), 99_999)));
    }
}
