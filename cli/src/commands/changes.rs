//! The commands for what a container has changed: `diff`, `undo`, `apply` and `reset`.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Subcommand;
use clap::builder::NonEmptyStringValueParser;
use smolder_config::container_path;
use smolder_node::Namespace;
use smolder_node::changes::{self, ChangeKind, ChangedPath, DiffEntry, DiffOptions};

use crate::output::{self, Output, escape_line, warn};
use crate::table;

#[derive(Subcommand)]
pub enum Command {
    /// List the paths that a container has added, changed and deleted
    Diff {
        /// The sandbox's ID, its nerdctl name, a pod's NAMESPACE/POD, or a prefix of its ID
        sandbox: String,
        /// List only the changes under these paths in the container
        #[arg(value_name = "PATH", value_parser = parse_container_path)]
        paths: Vec<PathBuf>,
        /// Compare with this checkpoint, and not with the image
        #[arg(long, value_name = "CHECKPOINT", value_parser = NonEmptyStringValueParser::new())]
        since: Option<String>,
        /// Show the changes to text files, as git would
        #[arg(short, long)]
        patch: bool,
    },
    /// Put paths back as they are in the image, while the container's processes keep running
    Undo {
        /// The sandbox's ID, its nerdctl name, a pod's NAMESPACE/POD, or a prefix of its ID
        sandbox: String,
        /// The paths in the container to put back
        #[arg(required = true, value_name = "PATH", value_parser = parse_container_path)]
        paths: Vec<PathBuf>,
        /// Put the paths back as they were at this checkpoint
        #[arg(long, value_name = "CHECKPOINT", value_parser = NonEmptyStringValueParser::new())]
        to: Option<String>,
    },
    /// Write the changes in a container's staged directories to the host
    Apply {
        /// The sandbox's ID, its nerdctl name, a pod's NAMESPACE/POD, or a prefix of its ID
        sandbox: String,
        /// Apply only the changes under these paths in the container
        #[arg(value_name = "PATH", value_parser = parse_container_path)]
        paths: Vec<PathBuf>,
        /// Also replace files that the host has changed since they were staged
        #[arg(long)]
        force: bool,
    },
    /// Discard everything that a sandbox has written, staged changes included, and start its command afresh
    Reset {
        /// The sandbox's ID, its nerdctl name, a pod's NAMESPACE/POD, or a prefix of its ID
        sandbox: String,
    },
}

/// Parses a path in the container. clap needs a parser that is not generic.
pub fn parse_container_path(text: &str) -> Result<PathBuf, String> {
    container_path(text)
}

pub async fn run(command: Command, namespace: &Namespace<'_>, output: Output) -> Result<ExitCode> {
    smolder_node::require_root()?;
    match command {
        Command::Diff { sandbox, paths, since, patch } => {
            let options = DiffOptions { paths: &paths, since: since.as_deref(), with_patches: patch };
            diff(namespace, &sandbox, options, output).await.with_context(|| format!("diff {sandbox}"))?;
        }
        Command::Undo { sandbox, paths, to } => {
            let undone = changes::undo(namespace, &sandbox, &paths, to.as_deref()).await;
            let undone = undone.with_context(|| format!("undo {sandbox}"))?;
            output.lines(&undone, undone.iter().map(undo_line))?;
        }
        Command::Apply { sandbox, paths, force } => {
            apply(namespace, &sandbox, &paths, force, output)
                .await
                .with_context(|| format!("apply {sandbox}"))?;
        }
        Command::Reset { sandbox } => {
            let reset = async { namespace.connect(&sandbox).await?.reset().await };
            reset.await.with_context(|| format!("reset {sandbox}"))?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

async fn diff(
    namespace: &Namespace<'_>,
    sandbox: &str,
    options: DiffOptions<'_>,
    output: Output,
) -> Result<()> {
    let mut entries = Vec::new();
    // Patches are printed as they come, so that they need not all be in memory.
    let emit = |entry: DiffEntry| match &entry.patch {
        Some(patch) if !output.is_json() => output::print(patch),
        _ => {
            entries.push(entry);
            Ok(())
        }
    };
    changes::diff(namespace, sandbox, options, emit).await?;
    output.render(&entries, || Ok(entries.iter().map(diff_line).collect()))
}

fn diff_line(entry: &DiffEntry) -> String {
    let size = entry.bytes.map(table::bytes).unwrap_or_default();
    let slash = if entry.file_type == "directory" && entry.path != "/" { "/" } else { "" };
    let copied_up = if entry.copied_up { "  (copied up whole)" } else { "" };
    let staged = if entry.staged { "  (staged)" } else { "" };
    format!("{:<7} {size:>10}  {}{slash}{copied_up}{staged}\n", entry.change.name(), escape_line(&entry.path))
}

fn undo_line(undone: &ChangedPath) -> String {
    let action = if undone.change == ChangeKind::Added { "removed" } else { "restored" };
    format!("{action:<8} {}", undone.path)
}

async fn apply(
    namespace: &Namespace<'_>,
    sandbox: &str,
    paths: &[PathBuf],
    force: bool,
    output: Output,
) -> Result<()> {
    let report = changes::apply(namespace, sandbox, paths, force).await?;
    warn(&report.warnings);
    let lines = report.applied.iter().map(|applied| format!("{:<7} {}", applied.change.name(), applied.path));
    output.lines(&report.applied, lines)?;
    report.error.map_or(Ok(()), |error| Err(error.into()))
}
