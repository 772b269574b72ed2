//! `smolder`: the operator's command.

mod containerd;
mod doctor;
mod install;
mod system;
mod uninstall;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Args, Parser, Subcommand};

/// Runs containers in Firecracker microVMs that pause and resume by snapshot
#[derive(Parser)]
#[command(version)]
struct Arguments {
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
}

#[derive(Args)]
struct Services {
    /// Only change files: start, stop and restart nothing
    #[arg(long)]
    files_only: bool,
}

fn main() -> ExitCode {
    let Arguments { json, containerd_config, verb } = Arguments::parse();
    let containerd = containerd::Containerd::new(containerd_config);
    let mut changes = system::Changes::new(json);
    let result = match verb {
        Verb::Doctor => return doctor::run(&containerd, json),
        Verb::Install { sources, services } => {
            install::run(&sources, &containerd, !services.files_only, &mut changes)
        }
        Verb::Uninstall(services) => uninstall::run(&containerd, !services.files_only, &mut changes),
    };
    changes.finish(result)
}
