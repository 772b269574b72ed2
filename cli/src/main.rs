//! `smolder`, the operator's command. It parses arguments, calls `smolder-node` and prints the results. It also
//! installs Smolder on a host and checks the host.

mod commands;
mod containerd_config;
mod containerd_layout;
mod doctor;
mod drop_in;
mod install;
mod installation;
mod output;
mod system;
mod table;
mod uninstall;
mod units;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::error::ErrorKind;
use clap::{Args, CommandFactory, Parser, Subcommand};
use clap_complete::Shell;

use self::containerd_config::ContainerdConfig;
use self::containerd_layout::Layout;
use self::output::Output;
use self::system::HostChanges;

/// The exit status of a usage error, as clap has it.
const USAGE_STATUS: u8 = 2;

/// Smolder runs containers in Firecracker microVMs that sleep and wake by snapshot
#[derive(Parser)]
#[command(version)]
struct Arguments {
    /// Use this containerd namespace
    #[arg(short, long, global = true, env = "CONTAINERD_NAMESPACE", default_value = smolder_node::DEFAULT_NAMESPACE)]
    namespace: String,
    /// Print results and errors as JSON
    #[arg(long, global = true)]
    json: bool,
    /// Use this file as containerd's main configuration [default: that of the host's containerd, k3s, RKE2 or Docker]
    #[arg(long, global = true, value_name = "FILE")]
    containerd_config: Option<PathBuf>,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Install or upgrade Smolder on this host, from the programs in the same directory as this one
    Install {
        #[command(flatten)]
        sources: install::Sources,
        /// Install in this directory's bin/ and lib/smolder/ [default: where Smolder is installed, or /usr/local]
        #[arg(long, value_name = "DIRECTORY")]
        prefix: Option<PathBuf>,
        #[command(flatten)]
        services: ServiceOptions,
    },
    /// Collect all that `install` needs in a directory, for hosts that have no network
    Bundle {
        /// The directory to fill. To install, copy it to a host and run its `smolder install`
        directory: PathBuf,
        #[command(flatten)]
        sources: install::Sources,
    },
    /// Import Smolder's drop-in again if containerd's main configuration has been rewritten
    #[command(hide = true)]
    RestoreImport,
    /// Remove Smolder from this host, and keep its images, checkpoints, volumes and drives
    Uninstall(ServiceOptions),
    /// Check this host, and say how to fix each thing that it lacks
    Doctor {
        /// Also start a real sandbox through containerd
        #[arg(long)]
        run: bool,
    },
    #[command(flatten)]
    Node(commands::Command),
    /// Print a script that completes Smolder's commands and flags in a shell
    Completions {
        /// The shell to write the script for
        shell: Shell,
    },
}

#[derive(Args)]
struct ServiceOptions {
    /// Change only files, and do not start, stop or restart any service
    #[arg(long)]
    files_only: bool,
}

fn main() -> ExitCode {
    let arguments = match Arguments::try_parse() {
        Ok(arguments) => arguments,
        Err(error) => return report_usage_error(&error),
    };
    let output = Output::new(arguments.json);
    run(arguments, output).unwrap_or_else(|error| {
        output.error(error);
        ExitCode::FAILURE
    })
}

fn run(arguments: Arguments, output: Output) -> Result<ExitCode> {
    let containerd = || ContainerdConfig { layout: Layout::find(arguments.containerd_config.as_deref()) };
    let mut changes = HostChanges::new(output);
    match arguments.command {
        Command::Install { sources, prefix, services } => {
            let result =
                install::run(&sources, prefix.as_deref(), &containerd(), !services.files_only, &mut changes);
            changes.finish(result)
        }
        Command::Bundle { directory, sources } => {
            let result = install::write_bundle(&sources, &directory, &mut changes);
            changes.finish(result)
        }
        Command::RestoreImport => {
            let result = install::restore_import(&containerd(), &mut changes);
            changes.finish(result)
        }
        Command::Uninstall(services) => {
            let result = uninstall::run(&containerd(), !services.files_only, &mut changes);
            changes.finish(result)
        }
        Command::Doctor { run } => Ok(doctor::run(&containerd(), run, output)),
        Command::Node(command) => commands::run(command, &arguments.namespace, output),
        Command::Completions { shell } => print_completions(shell, output),
    }
}

/// Prints clap's error, as JSON if `--json` is among the flags. Help and the version come this way too.
fn report_usage_error(error: &clap::Error) -> ExitCode {
    let mut flags = std::env::args_os().skip(1).take_while(|argument| argument != "--");
    if !error.use_stderr() || !flags.any(|flag| flag == "--json") {
        error.exit();
    }
    let message = if error.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand {
        "a subcommand is required; see --help".to_owned()
    } else {
        // The first paragraph says what is wrong, and the others repeat the usage.
        let text = error.render().to_string();
        let paragraph = text.trim_start_matches("error: ").split("\n\n").next().unwrap_or_default();
        paragraph.lines().map(str::trim).collect::<Vec<_>>().join(" ")
    };
    Output::new(true).error(smolder_node::Error::InvalidArgument(message));
    ExitCode::from(USAGE_STATUS)
}

fn print_completions(shell: Shell, output: Output) -> Result<ExitCode> {
    // The script goes to memory first, because `generate` panics when a write fails.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Arguments::command(), "smolder", &mut script);
    output.text(&String::from_utf8(script)?)?;
    Ok(ExitCode::SUCCESS)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assert_documented(command: &clap::Command) {
        assert!(command.get_about().is_some(), "{}", command.get_name());
        for argument in command.get_arguments() {
            assert!(argument.get_help().is_some(), "{} {}", command.get_name(), argument.get_id());
        }
        command.get_subcommands().for_each(assert_documented);
    }

    #[test]
    fn every_command_and_argument_has_help() {
        Arguments::command().debug_assert();
        assert_documented(&Arguments::command());
    }
}
