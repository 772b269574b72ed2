//! The commands for checkpoints and forks.

use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::Subcommand;
use serde_json::json;
use smolder_config::Span;
use smolder_node::checkpoints::{self, Export, PruneOptions};
use smolder_node::{Error, Namespace, usage};

use super::{log, remote};
use crate::output::{Output, notice, warn};
use crate::table;

/// What nerdctl, Docker and kubelet bind-mount into every container. Nobody expects a rollback to restore these.
const RUNTIME_MOUNTS: [&str; 6] = [
    "/dev/termination-log",
    "/etc/hostname",
    "/etc/hosts",
    "/etc/resolv.conf",
    "/run/secrets/kubernetes.io/serviceaccount",
    "/var/run/secrets/kubernetes.io/serviceaccount",
];

#[derive(Subcommand)]
pub enum Command {
    /// Save a sandbox's files and processes as they are at this instant, and print the checkpoint's name
    Checkpoint {
        /// The sandbox's ID, its nerdctl or Docker name, a pod's NAMESPACE/POD, or a prefix of its ID
        sandbox: String,
        /// The checkpoint's name. If you give none, Smolder chooses one
        name: Option<String>,
    },
    /// Take a sandbox back to a checkpoint, in place
    Rollback {
        /// The sandbox's ID, its nerdctl or Docker name, a pod's NAMESPACE/POD, or a prefix of its ID
        sandbox: String,
        /// The checkpoint's name
        name: String,
    },
    /// Make a checkpoint of a sandbox, and start clones from that checkpoint
    Fork {
        /// The sandbox's ID, its nerdctl or Docker name, a pod's NAMESPACE/POD, or a prefix of its ID
        sandbox: String,
        /// The names of the clones
        #[arg(required = true, value_name = "NEW")]
        clones: Vec<String>,
    },
    /// Make a checkpoint that is cleaned of temporary files and freed memory, for other sandboxes to start from
    Bake {
        /// The sandbox's ID, its nerdctl or Docker name, a pod's NAMESPACE/POD, or a prefix of its ID
        sandbox: String,
        /// The checkpoint's name
        name: String,
    },
    /// Draw the tree of a sandbox's checkpoints, or of all checkpoints in the namespace
    Log {
        /// The sandbox's ID, its nerdctl or Docker name, a pod's NAMESPACE/POD, or a prefix of its ID
        sandbox: Option<String>,
        /// List the namespace's checkpoints in the bucket
        #[arg(long, conflicts_with = "sandbox")]
        remote: bool,
    },
    /// Remove checkpoints. Later checkpoints and running clones are not affected
    Forget {
        /// The names of the checkpoints
        #[arg(required = true, value_name = "NAME")]
        names: Vec<String>,
        /// Remove them from the bucket, and not from this host
        #[arg(long)]
        remote: bool,
    },
    /// Store a checkpoint in the configured bucket
    Push {
        /// The checkpoint's name
        name: String,
    },
    /// Check that a checkpoint in the configured bucket fits this host, and add it to the namespace
    Pull {
        /// The checkpoint's name in the bucket
        name: String,
        /// The checkpoint's name on this host, if that is to differ
        #[arg(value_name = "NEW")]
        local_name: Option<String>,
        /// Accept a checkpoint that was made under another series of host kernel
        #[arg(long)]
        any_kernel: bool,
    },
    /// Write a checkpoint to one file, which another host can import
    Export {
        /// The checkpoint's name
        name: String,
        /// The file to write, or `-` for stdout
        file: PathBuf,
    },
    /// Check that an exported checkpoint fits this host, and add it to the namespace
    Import {
        /// The file to read, or `-` for stdin
        file: PathBuf,
        /// The checkpoint's new name. If you give none, it keeps the name that it was exported under
        name: Option<String>,
        /// Accept a checkpoint that was made under another series of host kernel
        #[arg(long)]
        any_kernel: bool,
    },
    /// Show the disk space that Smolder uses
    Df,
    /// Remove the unnamed checkpoints whose containers are gone, except those that a container starts from
    Prune {
        /// Also remove named checkpoints, and those whose containers still exist
        #[arg(long)]
        all: bool,
        /// Remove only checkpoints of at least this age, such as 12h
        #[arg(long, value_name = "AGE")]
        older_than: Option<Span>,
        /// Print the names of the checkpoints, and remove nothing
        #[arg(long)]
        dry_run: bool,
        /// Let Docker start a container whose files still cannot be written back. Until then, `cp` and `commit` read old files
        #[arg(long)]
        allow_stale: bool,
        /// Only delete the namespace's chunks in the bucket that no checkpoint uses
        #[arg(long, conflicts_with_all = ["all", "older_than", "dry_run", "allow_stale"])]
        remote: bool,
    },
}

pub async fn run(command: Command, namespace: &Namespace<'_>, output: Output) -> Result<ExitCode> {
    match command {
        Command::Checkpoint { sandbox, name } => {
            checkpoint(namespace, &sandbox, name.as_deref(), output).await?
        }
        Command::Bake { sandbox, name } => bake(namespace, &sandbox, &name, output).await?,
        Command::Rollback { sandbox, name } => roll_back(namespace, &sandbox, &name, output).await?,
        Command::Fork { sandbox, clones } => return fork(namespace, &sandbox, &clones, output).await,
        Command::Push { name } => remote::push(namespace, &name, output).await?,
        Command::Pull { name, local_name, any_kernel } => {
            remote::pull(namespace, &name, local_name.as_ref().unwrap_or(&name), any_kernel, output).await?
        }
        Command::Log { remote: true, .. } => return remote::log(namespace, output).await,
        Command::Forget { names, remote: true } => return remote::forget(namespace, &names, output).await,
        Command::Prune { remote: true, .. } => remote::prune(namespace, output).await?,
        Command::Log { sandbox, remote: false } => {
            let listing = checkpoints::log(namespace, sandbox.as_deref()).await?;
            warn(&listing.warnings);
            output.render(&listing.items, || log::render(&listing.items))?;
        }
        Command::Forget { names, remote: false } => {
            let forgotten = checkpoints::forget(namespace, &names).await;
            warn(&forgotten.warnings);
            return Ok(output.errors(forgotten.errors));
        }
        Command::Export { name, file } => {
            let export = Export::open(namespace, &name)?;
            write_export(export, &file)
                .with_context(|| format!("cannot export {name} to {}", file.display()))?;
        }
        Command::Import { file, name, any_kernel } => {
            let imported = import(namespace, &file, name.as_deref(), any_kernel).await;
            let name = imported.with_context(|| format!("cannot import {}", file.display()))?;
            output.lines(&json!({"name": name}), [&name])?;
        }
        Command::Df => {
            let usage = usage::measure(namespace.node().config())?;
            output.render(&usage, || usage_table(&usage))?;
        }
        Command::Prune { all, older_than, dry_run, allow_stale, remote: false } => {
            let options = PruneOptions { all, older_than: older_than.map(|age| age.0), dry_run, allow_stale };
            let pruned = checkpoints::prune(namespace, &options).await?;
            warn(&pruned.warnings);
            output.lines(&pruned.names, &pruned.names)?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

async fn checkpoint(
    namespace: &Namespace<'_>,
    sandbox: &str,
    name: Option<&str>,
    output: Output,
) -> Result<()> {
    let made = checkpoints::create(namespace, sandbox, name).await?;
    warn(&made.warnings);
    let object = json!({"name": made.name, "stop_micros": made.stop_micros, "warnings": made.warnings});
    output.lines(&object, [&made.name])
}

async fn bake(namespace: &Namespace<'_>, sandbox: &str, name: &str, output: Output) -> Result<()> {
    let made = checkpoints::bake(namespace, sandbox, name).await?;
    warn(&made.warnings);
    let mut lines: Vec<_> = made.removed.iter().map(|path| format!("removed {path}")).collect();
    let unlisted = made.removed_count.saturating_sub(made.removed.len() as u64);
    if unlisted > 0 {
        lines.push(format!("removed {unlisted} more"));
    }
    lines.push(made.name.clone());
    let object = json!({
        "name": made.name,
        "stop_micros": made.stop_micros,
        "warnings": made.warnings,
        "removed": made.removed,
        "removed_count": made.removed_count,
    });
    output.lines(&object, lines)
}

async fn roll_back(namespace: &Namespace<'_>, sandbox: &str, name: &str, output: Output) -> Result<()> {
    let request = async { namespace.connect(sandbox).await?.roll_back(name).await };
    let response = request.await.with_context(|| format!("rollback {sandbox}"))?;
    if !response.volumes.is_empty() {
        notice(format_args!("these volumes have rolled back with it: {}", response.volumes.join(", ")));
    }
    let bind_mounts = response.bind_mounts.iter().map(String::as_str);
    let users_mounts: Vec<_> = bind_mounts.filter(|path| !RUNTIME_MOUNTS.contains(path)).collect();
    if !users_mounts.is_empty() {
        let paths = users_mounts.join(", ");
        warn([format!("these bind mounts are the host's, and have not rolled back: {paths}")]);
    }
    output.json_only(&json!({"bind_mounts": response.bind_mounts, "volumes": response.volumes}))
}

async fn fork(
    namespace: &Namespace<'_>,
    sandbox: &str,
    names: &[String],
    output: Output,
) -> Result<ExitCode> {
    let forked = smolder_node::fork::fork(namespace, sandbox, names).await?;
    let status = output.errors(forked.errors);
    warn(&forked.warnings);
    let object = json!({"checkpoint": forked.checkpoint, "clones": forked.clones});
    output.lines(&object, forked.clones.iter().map(|clone| &clone.id))?;
    Ok(status)
}

fn write_export(export: Export, file: &Path) -> Result<()> {
    if file != Path::new("-") {
        return Ok(export.write_file(file, progress("exported"))?);
    }
    ensure!(!io::stdout().is_terminal(), Error::InvalidArgument("stdout is a terminal".into()));
    Ok(export.write(io::stdout().lock(), progress("exported"))?)
}

async fn import(
    namespace: &Namespace<'_>,
    file: &Path,
    name: Option<&str>,
    any_kernel: bool,
) -> Result<String> {
    smolder_node::require_root()?;
    let source = if file == Path::new("-") {
        io::stdin().as_fd().try_clone_to_owned()?.into()
    } else {
        File::open(file)?
    };
    Ok(checkpoints::import(namespace, source, name, any_kernel, progress("imported")).await?)
}

/// Returns a callback that shows progress on stderr. A terminal gets one line that is overwritten, and anything
/// else gets a line for each quarter.
pub fn progress(verb: &'static str) -> impl FnMut(u64, u64) {
    let is_terminal = io::stderr().is_terminal();
    let mut last_step = None;
    move |done, total| {
        let percent = done * 100 / total.max(1);
        let step = if is_terminal { percent } else { percent / 25 };
        if last_step.replace(step) != Some(step) {
            let start = if is_terminal { "\r" } else { "" };
            let end = if is_terminal && percent != 100 { "" } else { "\n" };
            let _ = write!(io::stderr(), "{start}{verb} {percent}% of {}{end}", table::bytes(total));
        }
    }
}

fn usage_table(usage: &usage::DiskUsage) -> Result<String> {
    let rows = [
        ("Images", usage.image_bytes, None),
        ("Checkpoints", usage.checkpoint_bytes, usage.checkpoint_limit_bytes),
        ("Templates", usage.template_bytes, None),
        ("Volumes", usage.volume_bytes, None),
        ("Containers", usage.container_bytes, None),
        ("Free", usage.free_bytes, None),
    ];
    let rows = rows
        .map(|(kind, bytes, limit)| [Some(kind.into()), Some(table::bytes(bytes)), limit.map(table::bytes)]);
    table::with_titles(["KIND", "SIZE", "LIMIT"], rows)
}
