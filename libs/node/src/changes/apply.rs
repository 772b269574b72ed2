//! Writes the changes in a container's staged directories to the host.

use std::io;
use std::path::{Path, PathBuf};

use serde::Serialize;
use smolder_changes::{ApplyPlan, Baseline, record_applied};
use smolder_config::Config;
use smolder_store::StorageConfig;
use smolder_store::layout::snapshot::APPLIED;

use super::read::{Query, read_trees};
use super::review::{Scope, digest, load_baseline, review};
use super::tree::{ChangedPath, Tree};
use crate::error::{Context, Error, Result};
use crate::locks::{Guard, LockSet, lock_file_path};
use crate::namespace::{Namespace, Target};
use crate::warning::Warning;

/// What [`apply`] writes, and on what conditions.
#[derive(Clone, Copy, Debug, Default)]
pub struct ApplyOptions<'a> {
    /// The changes to apply.
    pub scope: Scope<'a>,
    /// Whether to overwrite the files that the host has changed since they were staged.
    pub force: bool,
    /// Whether to write the files that could make git on the host run a command.
    pub allow_hooks: bool,
    /// Whether to only report what would be written.
    pub dry_run: bool,
    /// The digest that the changes must have, from an earlier diff or dry run.
    pub expected_digest: Option<&'a str>,
}

/// The outcome of a dry run, or of an apply that began to write.
#[derive(Debug)]
pub struct ApplyReport {
    /// The changes that were written to the host, or that a dry run would write, in order of their paths.
    pub applied: Vec<AppliedPath>,
    /// The digest of the changes, including those that were left out with a warning.
    pub digest: String,
    /// Where the container has its staged directories.
    pub roots: Vec<PathBuf>,
    /// The files that were left out.
    pub warnings: Vec<Warning>,
    /// The failure that ended the apply early. What is in `applied` stays applied.
    pub error: Option<Error>,
}

/// One applied change. Serialized, it is an element of the released `--json` array.
#[derive(Debug, Serialize)]
pub struct AppliedPath {
    /// The path and what happened to it.
    #[serde(flatten)]
    pub path: ChangedPath,
    /// In a dry run, the digest of all of the changes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub changes_digest: Option<String>,
}

/// Applies the staged changes that the options select.
///
/// If the host has changed any of these files since they were staged, nothing is written, unless `force` is set.
pub async fn apply(
    namespace: &Namespace<'_>,
    sandbox: &str,
    options: ApplyOptions<'_>,
) -> Result<ApplyReport> {
    let config = namespace.config();
    let paths = options.scope.paths;
    let query = Query { paths, max_file_bytes: u64::MAX, only_staged: true, freeze: true, checkpoint: None };
    let mut target = namespace.target(sandbox).await?;
    let trees = read_trees(config, &mut target, query).await?;
    let mut report = apply_trees(config, &trees, options)?;
    if let (Target::Live(connection), false) = (&mut target, options.dry_run) {
        let released = connection.release_applied().await;
        report.error = report.error.or(released.err());
    }
    Ok(report)
}

pub(super) fn apply_trees(config: &Config, trees: &[Tree], options: ApplyOptions) -> Result<ApplyReport> {
    let baseline_path = trees.iter().find_map(Tree::baseline_path);
    let baseline_path =
        baseline_path.ok_or_else(|| Error::precondition("it has no staged directory; see smolder.staged"))?;
    let _guard = lock(config, trees, baseline_path).context("cannot lock the staged directories")?;

    let mut baseline = load_baseline(trees)?;
    let mut reviews = review(trees, None, &baseline, options.scope)?;
    let digest = digest(&reviews)?;
    if options.expected_digest.is_some_and(|expected| !expected.trim().eq_ignore_ascii_case(&digest)) {
        return Err(Error::precondition(
            "nothing is applied, because the changes are not those that --expect names; review them again, with \
             the same paths and options",
        ));
    }
    if options.allow_hooks {
        reviews.iter_mut().for_each(|review| review.is_held_back.fill(false));
    }
    let plans: Vec<_> = reviews.iter().map(|review| review.plan()).collect();
    check_conflicts(&plans, &mut baseline, options.force)?;

    let mut done = Vec::new();
    let mut error = None;
    if options.dry_run {
        done.extend(plans.iter().flat_map(ApplyPlan::changes));
    } else {
        plans.iter().try_for_each(|plan| plan.prepare(&mut baseline))?;
        baseline.save(baseline_path)?;
        let executed = plans.iter().try_for_each(|plan| plan.execute(&mut baseline, &mut done));
        let saved = executed.and(baseline.save(baseline_path)).map_err(Error::from);
        error = saved.and_then(|()| list_applied(trees, &baseline, baseline_path, options.scope)).err();
    }
    done.sort_by(|(a, _), (b, _)| a.cmp(b));

    let changes_digest = options.dry_run.then(|| digest.clone());
    let applied = done.iter().map(|(path, kind)| AppliedPath {
        path: ChangedPath::new(path, *kind),
        changes_digest: changes_digest.clone(),
    });
    let refused = plans.iter().flat_map(ApplyPlan::refused);
    Ok(ApplyReport {
        applied: applied.collect(),
        digest,
        roots: trees.iter().map(|tree| tree.mount_path().into()).collect(),
        warnings: refused.map(|(path, refusal)| Warning::NotApplied(path.clone(), *refusal)).collect(),
        error,
    })
}

/// Records which entries of the uppers equal the host's files, so that the guest can release them. Nothing is applied.
pub(super) fn record_unchanged(config: &Config, trees: &[Tree]) -> Result<()> {
    let Some(baseline_path) = trees.iter().find_map(Tree::baseline_path) else { return Ok(()) };
    let _guard = lock(config, trees, baseline_path).context("cannot lock the staged directories")?;
    list_applied(trees, &load_baseline(trees)?, baseline_path, Scope::default())
}

/// Records which of the selected entries no longer differ from the host's files, for the guest to release.
fn list_applied(trees: &[Tree], baseline: &Baseline, baseline_path: &Path, scope: Scope) -> Result<()> {
    let staged = StorageConfig::load(&baseline_path.with_file_name(""))?.staged;
    let mut entries = Vec::new();
    for tree in trees {
        if let Some((number, _)) = (1..).zip(&staged).find(|(_, staged)| staged.path == tree.mount_path()) {
            entries.extend(tree.applied_entries(number, baseline, !scope.keep_owners)?);
        }
    }
    if entries.is_empty() {
        return Ok(());
    }
    record_applied(&baseline_path.with_file_name(APPLIED), entries).context("cannot record what was applied")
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
        conflicts.extend(plan.find_conflicts(baseline)?);
    }
    if force || conflicts.is_empty() { Ok(()) } else { Err(Error::Conflicts(conflicts)) }
}
