//! The commands for what a container has changed: `diff`, `undo`, `apply` and `reset`.

mod fold;
mod listing;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::builder::NonEmptyStringValueParser;
use clap::{Args, Subcommand};
use smolder_config::container_path;
use smolder_node::Namespace;
use smolder_node::changes::{
    self, ApplyOptions, ChangeKind, ChangedPath, Detail, DiffEntry, DiffOptions, Exclude, Scope,
};
use smolder_node::text::escape_path;

use self::fold::{Line, Row, fold};
use crate::output::{self, Output, notice, warn};

#[derive(Subcommand)]
pub enum Command {
    /// List the paths that a container has added, changed, renamed and deleted
    Diff(DiffArgs),
    /// Put paths back as they are in the image, while the container's processes keep running
    Undo {
        /// The sandbox's ID, its nerdctl or Docker name, a pod's NAMESPACE/POD, or a prefix of its ID
        sandbox: String,
        /// The paths in the container to put back
        #[arg(required = true, value_name = "PATH", value_parser = parse_container_path)]
        paths: Vec<PathBuf>,
        /// Put the paths back as they were at this checkpoint
        #[arg(long, value_name = "CHECKPOINT", value_parser = NonEmptyStringValueParser::new())]
        to: Option<String>,
    },
    /// Write the changes in a container's staged directories to the host
    Apply(ApplyArgs),
    /// Discard everything that a sandbox has written, staged changes included, and start its command afresh
    Reset {
        /// The sandbox's ID, its nerdctl or Docker name, a pod's NAMESPACE/POD, or a prefix of its ID
        sandbox: String,
    },
}

/// The arguments that `diff` and `apply` share.
#[derive(Args)]
struct ReviewArgs {
    /// The sandbox's ID, its nerdctl or Docker name, a pod's NAMESPACE/POD, or a prefix of its ID
    sandbox: String,
    /// Take only the changes under these paths in the container
    #[arg(value_name = "PATH", value_parser = parse_container_path)]
    paths: Vec<PathBuf>,
    /// Leave out the paths that match this pattern, which is written as in .gitignore (can be repeated)
    #[arg(long, value_name = "PATTERN")]
    exclude: Vec<Exclude>,
    /// Leave out the paths that the host's .gitignore files ignore
    #[arg(long)]
    gitignore: bool,
    /// Keep root as the owner of its files in a staged directory, instead of the directory's owner
    #[arg(long)]
    keep_owners: bool,
    /// List every path, also inside .git and in directories with many changes
    #[arg(long)]
    no_fold: bool,
}

#[derive(Args)]
pub struct DiffArgs {
    #[command(flatten)]
    review: ReviewArgs,
    /// Compare with this checkpoint, and not with the image
    #[arg(long, value_name = "CHECKPOINT", value_parser = NonEmptyStringValueParser::new())]
    since: Option<String>,
    /// Print a patch that `git apply` accepts
    #[arg(short, long)]
    patch: bool,
    /// Count the inserted and deleted lines of each file
    #[arg(long, conflicts_with = "patch")]
    stat: bool,
    /// Show a renamed file as a deletion and an addition
    #[arg(long)]
    no_renames: bool,
}

#[derive(Args)]
pub struct ApplyArgs {
    #[command(flatten)]
    review: ReviewArgs,
    /// Also replace files that the host has changed since they were staged
    #[arg(long)]
    force: bool,
    /// Also write git hooks, and git configuration that could run commands on the host
    #[arg(long)]
    allow_hooks: bool,
    /// List what would be written, and write nothing
    #[arg(long)]
    dry_run: bool,
    /// Write nothing unless the changes have this digest, which --dry-run and `diff --patch` print
    #[arg(long, value_name = "DIGEST", value_parser = NonEmptyStringValueParser::new())]
    expect: Option<String>,
}

impl ReviewArgs {
    fn scope(&self) -> Scope<'_> {
        Scope {
            paths: &self.paths,
            excludes: &self.exclude,
            gitignore: self.gitignore,
            keep_owners: self.keep_owners,
        }
    }

    /// Returns the lines of a listing. Neither the trees' `roots` nor the paths that the user has named are folded.
    fn lines<'a, R: Row>(&self, rows: &'a [R], roots: &[PathBuf]) -> Vec<Line<'a, R>> {
        if self.no_fold {
            return rows.iter().map(Line::Row).collect();
        }
        fold(rows, &roots.iter().chain(&self.paths).map(|path| escape_path(path)).collect::<Vec<_>>())
    }
}

/// Parses a path in the container. clap needs a parser that is not generic.
pub fn parse_container_path(text: &str) -> Result<PathBuf, String> {
    container_path(text)
}

pub async fn run(command: Command, namespace: &Namespace<'_>, output: Output) -> Result<ExitCode> {
    smolder_node::require_root()?;
    match command {
        Command::Diff(args) => {
            diff(namespace, &args, output).await.with_context(|| format!("diff {}", args.review.sandbox))?;
        }
        Command::Undo { sandbox, paths, to } => {
            let undone = changes::undo(namespace, &sandbox, &paths, to.as_deref()).await;
            let undone = undone.with_context(|| format!("undo {sandbox}"))?;
            output.lines(&undone, undone.iter().map(undo_line))?;
        }
        Command::Apply(args) => {
            apply(namespace, &args, output)
                .await
                .with_context(|| format!("apply {}", args.review.sandbox))?;
        }
        Command::Reset { sandbox } => {
            let reset = async { namespace.connect(&sandbox).await?.reset().await };
            reset.await.with_context(|| format!("reset {sandbox}"))?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

async fn diff(namespace: &Namespace<'_>, args: &DiffArgs, output: Output) -> Result<()> {
    let detail = match args {
        DiffArgs { patch: true, .. } if output.is_json() => Detail::PatchPerPath,
        DiffArgs { patch: true, .. } => Detail::Patch,
        DiffArgs { stat: true, .. } => Detail::Stat,
        _ => Detail::Size,
    };
    let options = DiffOptions {
        scope: args.review.scope(),
        since: args.since.as_deref(),
        detail,
        no_renames: args.no_renames,
    };
    let mut entries = Vec::new();
    // Patches are printed as they come, so that they need not all be in memory.
    let emit = |entry: DiffEntry| match &entry.patch {
        Some(patch) if !output.is_json() => output::print(patch),
        _ => {
            entries.push(entry);
            Ok(())
        }
    };
    let summary = changes::diff(namespace, &args.review.sandbox, options, emit).await?;
    let format = if args.stat { listing::stat } else { listing::diff };
    output.render(&entries, || Ok(format(&args.review.lines(&entries, &summary.roots))))?;
    warn(&summary.warnings);
    if let Some(digest) = summary.digest.filter(|_| detail == Detail::Patch) {
        print_digest(&digest);
    }
    Ok(())
}

fn print_digest(digest: &str) {
    notice(format_args!("to apply these staged changes and no others, use --expect {digest}"));
}

fn undo_line(undone: &ChangedPath) -> String {
    let action = if undone.change == ChangeKind::Added { "removed" } else { "restored" };
    format!("{action:<8} {}", undone.path)
}

async fn apply(namespace: &Namespace<'_>, args: &ApplyArgs, output: Output) -> Result<()> {
    let options = ApplyOptions {
        scope: args.review.scope(),
        force: args.force,
        allow_hooks: args.allow_hooks,
        dry_run: args.dry_run,
        expected_digest: args.expect.as_deref(),
    };
    let report = changes::apply(namespace, &args.review.sandbox, options).await?;
    warn(&report.warnings);
    output.lines(
        &report.applied,
        args.review.lines(&report.applied, &report.roots).iter().map(listing::applied),
    )?;
    if args.dry_run && !output.is_json() && !report.applied.is_empty() {
        print_digest(&report.digest);
    }
    report.error.map_or(Ok(()), |error| Err(error.into()))
}
