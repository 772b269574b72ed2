//! `smolder`: the operator's command.

mod changes;
mod checkpoints;
mod containerd;
mod doctor;
mod install;
mod output;
mod sandboxes;
mod storage;
mod system;
mod uninstall;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Args, CommandFactory, Parser, Subcommand};
use clap_complete::Shell;

use self::sandboxes::within;

/// Runs containers in Firecracker microVMs that pause and resume by snapshot
#[derive(Parser)]
#[command(version)]
struct Arguments {
    /// The containerd namespace of the sandboxes
    #[arg(short, long, global = true, env = "CONTAINERD_NAMESPACE", default_value = sandboxes::DEFAULT_NAMESPACE)]
    namespace: String,
    /// Print the result as JSON
    #[arg(long, global = true)]
    json: bool,
    /// containerd's main configuration file
    #[arg(long, global = true, value_name = "FILE", default_value = "/etc/containerd/config.toml")]
    containerd_config: PathBuf,
    #[command(subcommand)]
    verb: Verb,
}

#[derive(Subcommand)]
enum Verb {
    /// Set this host up, or upgrade it, from the programs that lie beside this one
    Install {
        #[command(flatten)]
        sources: install::Sources,
        #[command(flatten)]
        services: Services,
    },
    /// Undo `install`
    Uninstall(Services),
    /// Name each thing that this host lacks, and its fix
    Doctor,
    #[command(flatten)]
    Sandboxes(sandboxes::Verb),
    #[command(flatten)]
    Checkpoints(checkpoints::Verb),
    #[command(flatten)]
    Changes(changes::Verb),
    #[command(flatten)]
    Storage(storage::Verb),
    /// Print a script that completes these verbs and flags in a shell
    Completions { shell: Shell },
}

#[derive(Args)]
struct Services {
    /// Only change files: start, stop and restart nothing
    #[arg(long)]
    files_only: bool,
}

fn main() -> ExitCode {
    let Arguments { namespace, json, containerd_config, verb } = Arguments::parse();
    let containerd = containerd::Containerd::new(containerd_config);
    let mut changes = system::Changes::new(json);
    let result = match verb {
        Verb::Doctor => return doctor::run(&containerd, json),
        Verb::Sandboxes(verb) => {
            return conclude(within(&namespace, json, async |at| sandboxes::perform(verb, at).await));
        }
        Verb::Checkpoints(verb) => {
            return conclude(within(&namespace, json, async |at| checkpoints::perform(verb, at).await));
        }
        Verb::Changes(verb) => {
            return conclude(within(&namespace, json, async |at| changes::perform(verb, at).await));
        }
        Verb::Storage(verb) => {
            return conclude(within(&namespace, json, async |at| storage::perform(verb, at).await));
        }
        Verb::Completions { shell } => return conclude(completions(shell, json)),
        Verb::Install { sources, services } => {
            install::run(&sources, &containerd, !services.files_only, &mut changes)
        }
        Verb::Uninstall(services) => uninstall::run(&containerd, !services.files_only, &mut changes),
    };
    changes.finish(result)
}

fn completions(shell: Shell, json: bool) -> Result<ExitCode> {
    // Into memory, since `generate` panics when a write fails.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Arguments::command(), "smolder", &mut script);
    output::print_text(&String::from_utf8(script)?, json)?;
    Ok(ExitCode::SUCCESS)
}

fn conclude(result: Result<ExitCode>) -> ExitCode {
    result.inspect_err(|error| output::remark(error)).unwrap_or(ExitCode::FAILURE)
}
