//! Writes the changes in a container's staged directories to the host.

use std::io;
use std::path::{Path, PathBuf};

use smolder_changes::{Applied, ApplyPlan, Baseline};
use smolder_config::Config;

use super::read::{Query, read_trees};
use super::tree::{ChangedPath, Tree};
use crate::error::{Context, Error, Result};
use crate::locks::{Guard, LockSet, lock_file_path};
use crate::namespace::Namespace;
use crate::warning::Warning;

/// The outcome of an apply that began to write.
#[derive(Debug)]
pub struct ApplyReport {
    /// The changes that were written to the host.
    pub applied: Vec<ChangedPath>,
    /// The files that were left out.
    pub warnings: Vec<Warning>,
    /// The failure that ended the apply early. What is in `applied` stays applied.
    pub error: Option<Error>,
}

/// Applies the staged changes under `paths`, or all of them if there are no paths.
///
/// If the host has changed any of these files since they were staged, nothing is written, unless `force` is set.
pub async fn apply(
    namespace: &Namespace<'_>,
    sandbox: &str,
    paths: &[PathBuf],
    force: bool,
) -> Result<ApplyReport> {
    let config = namespace.config();
    let query = Query { paths, max_file_bytes: u64::MAX, for_apply: true, ..Query::default() };
    let trees = read_trees(config, &mut namespace.target(sandbox).await?, query).await?;
    let baseline_path = trees.iter().find_map(Tree::baseline_path);
    let baseline_path =
        baseline_path.ok_or_else(|| Error::precondition("it has no staged directory; see smolder.staged"))?;
    let _guard = lock(config, &trees, baseline_path).context("cannot lock the staged directories")?;

    let changes = trees.iter().map(|tree| tree.changes(&[])).collect::<Result<Vec<_>>>()?;
    let plans: Vec<_> = trees
        .iter()
        .zip(&changes)
        .map(|(tree, changes)| ApplyPlan { base: tree.base(), mount_path: tree.mount_path(), changes })
        .collect();
    let mut baseline = Baseline::load(baseline_path)?;
    check_conflicts(&plans, &mut baseline, force)?;

    let mut applied = Applied::default();
    let executed = plans.iter().try_for_each(|plan| plan.execute(&mut baseline, &mut applied));
    // The baseline is saved after a failure too, or the files already written would be conflicts next time.
    let saved = baseline.save(baseline_path);
    Ok(ApplyReport {
        applied: applied.done.iter().map(|(path, kind)| ChangedPath::new(path, *kind)).collect(),
        warnings: applied.skipped.into_iter().map(Warning::NotApplied).collect(),
        error: executed.and(saved).err().map(Error::from),
    })
}

/// Takes the locks that keep out every other apply that could interfere with this one. Unrelated applies still
/// run.
///
/// Two sandboxes may stage overlapping directories, and the second to apply must see what the first has written.
/// Two applies of one container share its baseline, whichever directories they write to.
fn lock(config: &Config, trees: &[Tree], baseline_path: &Path) -> io::Result<Guard> {
    let mut locks = LockSet::default();
    locks.add_file(baseline_path);
    for tree in trees.iter().filter(|tree| tree.has_selection()) {
        locks.add_tree(tree.base())?;
    }
    locks.acquire(&lock_file_path(config))
}

fn check_conflicts(plans: &[ApplyPlan], baseline: &mut Baseline, force: bool) -> Result<()> {
    let mut conflicts = Vec::new();
    for plan in plans {
        if force {
            plan.accept_host_changes(baseline)?;
        }
        conflicts.extend(plan.conflicts(baseline)?);
    }
    if conflicts.is_empty() { Ok(()) } else { Err(Error::Conflicts(conflicts)) }
}
