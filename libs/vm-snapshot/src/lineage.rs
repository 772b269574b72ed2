//! Where a checkpoint stands in its tree.
//!
//! It names no parent, since that may be forgotten. It gives the way to itself from the root, and
//! its parent is the last checkpoint on that way which is still there.

use rustix::rand::{GetRandomFlags, getrandom};
use serde::{Deserialize, Serialize};

/// Each branch on the way, and how many checkpoints far it is followed. A guest begins a new branch
/// whenever it is restored from a checkpoint, so a way grows with its turns and not with its length.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Lineage(Vec<(String, u64)>);

/// Sixteen hexadecimal digits that no other call gives.
pub fn random_id() -> String {
    let mut bytes = [0; 8];
    getrandom(&mut bytes, GetRandomFlags::empty()).expect("so few bytes always come");
    hex::encode(bytes)
}

impl Lineage {
    /// That of the next checkpoint on `branch`.
    #[must_use]
    pub fn next(&self, branch: &str) -> Self {
        let mut next = self.clone();
        match next.0.last_mut() {
            Some((last, count)) if last == branch => *count += 1,
            _ => next.0.push((branch.into(), 1)),
        }
        next
    }

    /// The same for all of one tree.
    pub fn root(&self) -> Option<&str> {
        self.0.first().map(|(branch, _)| &**branch)
    }

    /// For each of `all`, the index of its parent among them.
    pub fn parents(all: &[&Self]) -> Vec<Option<usize>> {
        let places = all.iter().enumerate().filter_map(|(index, way)| {
            let (branch, count) = way.0.last()?;
            Some(((&**branch, *count), index))
        });
        let places: std::collections::BTreeMap<_, _> = places.collect();
        let parent = |way: &Self| {
            way.0.iter().enumerate().rev().find_map(|(turn, (branch, count))| {
                let last = count.checked_sub(u64::from(turn + 1 == way.0.len()))?;
                let (_, &index) = places.range((&**branch, 0)..=(&**branch, last)).next_back()?;
                // An imported way is only a claim, and must not lead in a circle.
                (all[index].0.len() == turn + 1).then_some(index)
            })
        };
        all.iter().map(|way| parent(way)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_parent_is_the_nearest_ancestor_that_is_left() {
        let mut random = fastrand::Rng::with_seed(8);
        let (mut made, mut head, mut branch) = (Vec::<(Lineage, Option<usize>)>::new(), None, random_id());
        for _ in 0..400 {
            if !made.is_empty() && random.u8(..5) == 0 {
                (head, branch) = (Some(random.usize(..made.len())), random_id());
            }
            let way = head.map_or_else(Lineage::default, |head| made[head].0.clone()).next(&branch);
            made.push((way, head.replace(made.len())));
        }
        let left: Vec<_> = (0..made.len()).filter(|_| random.u8(..4) == 0).collect();
        let parents = Lineage::parents(&left.iter().map(|&n| &made[n].0).collect::<Vec<_>>());
        for (&n, parent) in left.iter().zip(parents) {
            let expected =
                std::iter::successors(made[n].1, |&above| made[above].1).find(|a| left.contains(a));
            assert_eq!(parent.map(|index| left[index]), expected);
        }
    }

    #[test]
    fn depth_costs_no_space() {
        assert_eq!((0..10_000).fold(Lineage::default(), |way, _| way.next("a")).0, [("a".into(), 10_000)]);
    }
}
