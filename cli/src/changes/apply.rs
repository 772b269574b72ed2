//! `smolder apply`.

use std::fs::File;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use serde_json::json;
use smolder_changes::{Applied, Baseline, Plan};

use super::diff::{shown, word};
use super::trees::{Subject, Wanted};
use crate::output::{report, warn};
use crate::sandboxes::Place;

/// A conflict anywhere stops it before it has written anything.
pub async fn run(at: &Place<'_>, sandbox: &str, paths: &[PathBuf], force: bool) -> Result<()> {
    let wanted = Wanted { paths, largest_file: u64::MAX, to_apply: true, ..Wanted::default() };
    let trees = Subject::find(at, sandbox).await?.read(at, &wanted).await?;
    let file = trees
        .iter()
        .find_map(|tree| tree.survey.as_ref())
        .context("it has no staged directory; see smolder.staged")?;
    // Two sandboxes may stage one directory, and the second to apply must see what the first has done.
    let lock = File::open(&at.config.state)?;
    lock.lock()?;
    let changes = trees.iter().map(|tree| tree.changes(&[])).collect::<Result<Vec<_>>>()?;
    let plans = trees.iter().zip(&changes).map(|(tree, changes)| Plan {
        base: &tree.base,
        place: &tree.place,
        changes,
    });
    let (mut survey, mut conflicts, mut applied) = (Baseline::load(file)?, Vec::new(), Applied::default());
    for plan in plans.clone() {
        if force {
            plan.accept(&mut survey)?;
        }
        conflicts.extend(plan.conflicts(&survey)?);
    }
    let named: Vec<_> = conflicts.iter().take(20).map(|path| shown(path)).collect();
    ensure!(
        conflicts.is_empty(),
        "nothing is applied, because the host has changed {}{} meanwhile; name the other paths, undo these, or use --force",
        named.join(", "),
        if conflicts.len() > named.len() {
            format!(" and {} more", conflicts.len() - named.len())
        } else {
            String::new()
        }
    );
    let outcome = plans.into_iter().try_for_each(|plan| plan.carry_out(&mut survey, &mut applied));
    let saved = survey.save(file);
    for path in &applied.passed_over {
        warn(format_args!("{} is a device, a socket or a set-ID program, and is not applied", shown(path)));
    }
    let objects: Vec<_> = applied
        .done
        .iter()
        .map(|(path, verdict)| json!({"path": shown(path), "change": word(*verdict)}))
        .collect();
    report(
        at.json,
        json!(objects),
        applied.done.iter().map(|(path, verdict)| format!("{:<7} {}", word(*verdict), shown(path))),
    )?;
    Ok(outcome.and(saved)?)
}
