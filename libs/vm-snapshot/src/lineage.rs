//! The position of a checkpoint in the tree of checkpoints.
//!
//! A checkpoint does not name its parent, because the parent may be removed. It records its whole path
//! from the root, and its parent is the last checkpoint on that path which still exists.

use std::collections::BTreeMap;

use rustix::rand::{GetRandomFlags, getrandom};
use serde::{Deserialize, Serialize};

/// The path from the root of a tree to a checkpoint: each branch on the path, and for how many checkpoints
/// the path follows that branch.
///
/// A guest begins a new branch whenever it is restored from a checkpoint. So a lineage grows with the number
/// of restores on its path, and not with the number of checkpoints.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Lineage(Vec<(String, u64)>);

/// Returns sixteen random hexadecimal digits, for use as a unique ID.
pub fn random_id() -> String {
    let mut bytes = [0; 8];
    getrandom(&mut bytes, GetRandomFlags::empty()).expect("getrandom always fills eight bytes");
    hex::encode(bytes)
}

impl Lineage {
    /// Returns the lineage of the checkpoint that follows this one on `branch`.
    #[must_use]
    pub fn next(&self, branch: &str) -> Self {
        let mut next = self.clone();
        match next.0.last_mut() {
            Some((last, count)) if last == branch => *count += 1,
            _ => next.0.push((branch.into(), 1)),
        }
        next
    }

    /// Returns the first branch, which all checkpoints of one tree have in common.
    pub fn root(&self) -> Option<&str> {
        self.0.first().map(|(branch, _)| branch.as_str())
    }

    /// Returns, for each of `all`, the index in `all` of its parent.
    pub fn parents(all: &[&Self]) -> Vec<Option<usize>> {
        let mut by_position = BTreeMap::new();
        for (index, lineage) in all.iter().enumerate() {
            if let Some((branch, count)) = lineage.0.last() {
                by_position.insert((branch.as_str(), *count), index);
            }
        }
        all.iter().map(|lineage| lineage.parent(all, &by_position)).collect()
    }

    /// Finds the nearest ancestor among `all`. `by_position` maps a last branch and its count to an index.
    fn parent(&self, all: &[&Self], by_position: &BTreeMap<(&str, u64), usize>) -> Option<usize> {
        self.0.iter().enumerate().rev().find_map(|(depth, (branch, count))| {
            // The last position on the last branch is the checkpoint's own.
            let is_last_branch = depth + 1 == self.0.len();
            let max_count = count.checked_sub(u64::from(is_last_branch))?;
            let branch = branch.as_str();
            let (_, &index) = by_position.range((branch, 0)..=(branch, max_count)).next_back()?;
            // An imported lineage may be forged. Checking the depth keeps parents from forming a cycle.
            (all[index].0.len() == depth + 1).then_some(index)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_parent_is_the_nearest_ancestor_that_is_left() {
        let mut random = fastrand::Rng::with_seed(8);
        // Each checkpoint's lineage, and the index of its true parent.
        let mut made = Vec::<(Lineage, Option<usize>)>::new();
        let mut head = None;
        let mut branch = random_id();
        for _ in 0..400 {
            if !made.is_empty() && random.u8(..5) == 0 {
                head = Some(random.usize(..made.len()));
                branch = random_id();
            }
            let lineage = head.map_or_else(Lineage::default, |head| made[head].0.clone()).next(&branch);
            made.push((lineage, head.replace(made.len())));
        }

        let left: Vec<_> = (0..made.len()).filter(|_| random.u8(..4) == 0).collect();
        let parents = Lineage::parents(&left.iter().map(|&index| &made[index].0).collect::<Vec<_>>());
        for (&index, parent) in left.iter().zip(parents) {
            let mut ancestors = std::iter::successors(made[index].1, |&ancestor| made[ancestor].1);
            let expected = ancestors.find(|ancestor| left.contains(ancestor));
            assert_eq!(parent.map(|index| left[index]), expected);
        }
    }

    #[test]
    fn a_long_branch_takes_no_more_space_than_a_short_one() {
        let lineage = (0..10_000).fold(Lineage::default(), |lineage, _| lineage.next("a"));
        assert_eq!(lineage.0, [("a".into(), 10_000)]);
    }
}
