//! Chooses the changes of a container's trees that a diff lists and an apply writes.

use std::io::ErrorKind;
use std::path::PathBuf;

use smolder_changes::{ApplyPlan, Baseline, Change, ChangesDigest, Exclude, Filter, Review};

use super::tree::Tree;
use crate::error::Result;

/// Which changes a diff or an apply is about. The two commands have the same changes if they have the same scope.
#[derive(Clone, Copy, Debug, Default)]
pub struct Scope<'a> {
    /// Only changes under these paths of the container count. An empty list selects everything.
    pub paths: &'a [PathBuf],
    /// The patterns of the paths to leave out.
    pub excludes: &'a [Exclude],
    /// Whether to leave out what git on the host ignores.
    pub gitignore: bool,
    /// Whether root's files in a staged directory stay root's, instead of going to the directory's owner.
    pub keep_owners: bool,
}

/// The chosen changes of one tree.
pub(super) struct Reviewed<'a> {
    pub tree: &'a Tree,
    pub changes: Vec<Change<'a>>,
    /// For each change, whether it could make git on the host run a command.
    pub is_held_back: Vec<bool>,
}

impl Reviewed<'_> {
    pub fn plan(&self) -> ApplyPlan<'_> {
        ApplyPlan::new(self.tree.base(), self.tree.mount_path(), &self.changes, &self.is_held_back)
    }
}

/// Reads the baseline of the staged directories among `trees`, and adds what an interrupted apply has written.
pub(super) fn load_baseline(trees: &[Tree]) -> Result<Baseline> {
    let mut baseline = match trees.iter().find_map(Tree::baseline_path).map(Baseline::load) {
        Some(Ok(baseline)) => baseline,
        Some(Err(error)) if error.kind() != ErrorKind::NotFound => return Err(error.into()),
        // A container that has never started has neither a baseline nor changes.
        _ => Baseline::default(),
    };
    for tree in trees.iter().filter(|tree| tree.is_staged()) {
        baseline.recover(tree.base(), tree.mount_path())?;
    }
    Ok(baseline)
}

/// Compares each tree with its counterpart in `earlier`, or else with its base.
pub(super) fn review<'a>(
    trees: &'a [Tree],
    earlier: Option<&'a [Tree]>,
    baseline: &Baseline,
    scope: Scope,
) -> Result<Vec<Reviewed<'a>>> {
    let filter = Filter { excludes: scope.excludes.into(), gitignore: scope.gitignore };
    let review_tree = |tree: &'a Tree| {
        let is_against_host = tree.is_staged() && earlier.is_none();
        let baseline = is_against_host.then_some(baseline);
        let review = Review { base: tree.base(), mount_path: tree.mount_path(), filter: &filter, baseline };
        let differences = tree.changes(earlier.unwrap_or_default(), is_against_host && !scope.keep_owners)?;
        let changes = review.choose(differences)?;
        let is_held_back = review.held_back(&changes, &tree.select(scope.paths))?;
        Ok(Reviewed { tree, changes, is_held_back })
    };
    trees.iter().map(review_tree).collect()
}

/// Returns the digest of the changes in the staged directories.
pub(super) fn digest(reviews: &[Reviewed]) -> Result<String> {
    let mut digest = ChangesDigest::default();
    for Reviewed { tree, changes, .. } in reviews.iter().filter(|review| review.tree.is_staged()) {
        digest.add(tree.base(), tree.mount_path(), changes)?;
    }
    Ok(digest.finish())
}
