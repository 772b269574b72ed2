//! Pairs deleted files with added files that have the same or a similar content.
//!
//! An upper does not record renames, so they are inferred from content, as git infers them.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ffi::OsStr;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;

use crate::base::Base;
use crate::compare::{Change, ChangeKind};
use crate::git::is_in_dot_git;

const MIN_SIMILARITY_PERCENT: usize = 50;
/// With more pairs of candidates than this, only files with the same content are paired.
const MAX_COMPARED_PAIRS: usize = 10_000;
/// A larger file is paired only with a file that has the same content.
const MAX_COMPARED_BYTES: usize = 256 << 10;

/// A deletion and an addition that together are a rename, by their positions in a list of changes.
#[derive(Clone, Copy)]
pub struct Rename {
    /// The position of the deletion.
    pub from: usize,
    /// The position of the addition.
    pub to: usize,
}

/// Finds the renames of regular files that are not empty. A file that was also edited is found only if the guest has
/// sent its data.
pub fn find_renames(base: &Base, changes: &[Change]) -> io::Result<Vec<Rename>> {
    let candidates = |kind| -> Vec<usize> {
        let is_candidate = |change: &Change| {
            change.kind == kind
                && change.is_selected
                && change.item().entry.size > 0
                && !is_in_dot_git(&change.path)
        };
        (0..changes.len()).filter(|&position| is_candidate(&changes[position])).collect()
    };
    let mut deleted = candidates(ChangeKind::Deleted);
    let mut added = candidates(ChangeKind::Added);
    let mut renames = pair_equal(base, changes, &deleted, &added)?;

    let paired: HashSet<_> = renames.iter().flat_map(|rename| [rename.from, rename.to]).collect();
    for positions in [&mut deleted, &mut added] {
        positions.retain(|position| !paired.contains(position) && changes[*position].item().has_data());
    }
    if (1..=MAX_COMPARED_PAIRS).contains(&(deleted.len() * added.len())) {
        renames.extend(pair_similar(base, changes, &deleted, &added)?);
    }
    Ok(renames)
}

fn pair_equal(
    base: &Base,
    changes: &[Change],
    deleted: &[usize],
    added: &[usize],
) -> io::Result<Vec<Rename>> {
    let size = |position: usize| changes[position].item().entry.size;
    let content = |position: usize| -> io::Result<_> {
        Ok((size(position), changes[position].item().digest(base, &changes[position].path)?))
    };
    let name = |position: usize| changes[position].path.file_name().unwrap_or_default();
    let sizes =
        |positions: &[usize]| positions.iter().map(|&position| size(position)).collect::<HashSet<_>>();
    let common_sizes = &sizes(deleted) & &sizes(added);

    let mut sources: HashMap<_, BTreeMap<&OsStr, Vec<usize>>> = HashMap::new();
    for &from in deleted.iter().rev().filter(|&&from| common_sizes.contains(&size(from))) {
        sources.entry(content(from)?).or_default().entry(name(from)).or_default().push(from);
    }
    let mut renames = Vec::new();
    for &to in added.iter().filter(|&&to| common_sizes.contains(&size(to))) {
        let Some(by_name) = sources.get_mut(&content(to)?) else { continue };
        // Among equal files, one that has kept its name is the likeliest source.
        let Some((&source_name, _)) = by_name.get_key_value(name(to)).or(by_name.first_key_value()) else {
            continue;
        };
        let positions = by_name.get_mut(source_name).expect("the name was just found");
        renames.extend(positions.pop().map(|from| Rename { from, to }));
        if positions.is_empty() {
            by_name.remove(source_name);
        }
    }
    Ok(renames)
}

fn pair_similar(
    base: &Base,
    changes: &[Change],
    deleted: &[usize],
    added: &[usize],
) -> io::Result<Vec<Rename>> {
    let read = |position: usize| -> io::Result<_> {
        let change = &changes[position];
        Ok(change.item().content(base, &change.path, MAX_COMPARED_BYTES)?.as_deref().map(Lines::new))
    };
    // Only the shorter list is kept in memory.
    let (few, many) = if deleted.len() < added.len() { (deleted, added) } else { (added, deleted) };
    let few_lines = few.iter().map(|&position| read(position)).collect::<io::Result<Vec<_>>>()?;
    let mut scored = Vec::new();
    for &one in many {
        let Some(lines) = read(one)? else { continue };
        for (&other, other_lines) in few.iter().zip(&few_lines) {
            let percent = other_lines.as_ref().map_or(0, |other_lines| lines.similarity_percent(other_lines));
            let (from, to) =
                if changes[one].kind == ChangeKind::Deleted { (one, other) } else { (other, one) };
            if percent >= MIN_SIMILARITY_PERCENT {
                scored.push((percent, Rename { from, to }));
            }
        }
    }
    scored.sort_by_key(|&(percent, _)| std::cmp::Reverse(percent));

    let mut paired = HashSet::new();
    let mut renames = Vec::new();
    for (_, rename) in scored {
        if !paired.contains(&rename.from) && !paired.contains(&rename.to) {
            paired.extend([rename.from, rename.to]);
            renames.push(rename);
        }
    }
    Ok(renames)
}

/// The lines of a file that is not empty, without their order.
struct Lines {
    /// How many of the file's bytes each line accounts for, by the line's hash.
    bytes_by_hash: HashMap<u64, usize>,
    total_bytes: usize,
}

impl Lines {
    fn new(content: &[u8]) -> Self {
        let mut bytes_by_hash = HashMap::new();
        for line in content.split_inclusive(|&byte| byte == b'\n') {
            let mut hasher = DefaultHasher::new();
            line.hash(&mut hasher);
            *bytes_by_hash.entry(hasher.finish()).or_default() += line.len();
        }
        Self { bytes_by_hash, total_bytes: content.len() }
    }

    /// Returns how much of the larger file is in lines that both files have.
    fn similarity_percent(&self, other: &Self) -> usize {
        let shared =
            |(hash, &bytes): (&u64, &usize)| bytes.min(other.bytes_by_hash.get(hash).copied().unwrap_or(0));
        self.bytes_by_hash.iter().map(shared).sum::<usize>() * 100 / self.total_bytes.max(other.total_bytes)
    }
}
