//! The commands for gates, volumes, drives, the sizes of the memory and the upper, and the digests of images.

use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::{ArgGroup, Subcommand};
use serde_json::json;
use smolder_config::{Portion, Size};
use smolder_node::Namespace;
use smolder_node::verify::{self, FileCheck, FileState};

use super::{drives, gates, volumes};
use crate::output::{Output, notice};

#[derive(Subcommand)]
pub enum Command {
    /// Change what a running sandbox may do with a path, or list the sandbox's gates
    Gate(gates::Arguments),
    /// Manage volumes, which are durable ext4 disks that one sandbox uses at a time
    #[command(subcommand)]
    Volume(volumes::Command),
    /// Manage drives, which are directories that many sandboxes share at once
    #[command(subcommand)]
    Drive(drives::Command),
    /// Change the size of a running sandbox's memory, or of its upper, which is its writable layer
    #[command(group = ArgGroup::new("sizes").args(["memory", "upper"]).required(true).multiple(true))]
    Resize {
        /// The sandbox's ID, its nerdctl or Docker name, a pod's NAMESPACE/POD, or a prefix of its ID
        sandbox: String,
        /// The guest's new memory, such as 4g, up to its smolder.memory.max
        #[arg(long, value_name = "SIZE", value_parser = |text: &str| text.parse::<Size>().map(|_| text.to_owned()))]
        memory: Option<String>,
        /// The upper's new size, such as 2g, or a share of the guest's memory, such as 75%
        #[arg(long, value_name = "SIZE", value_parser = |text: &str| text.parse::<Portion>().map(|_| text.to_owned()))]
        upper: Option<String>,
    },
    /// Check every stored layer and image disk against the digest that was recorded when it was made
    Verify {
        /// Record the present digest of each file that has none
        #[arg(long)]
        record: bool,
    },
}

pub async fn run(command: Command, namespace: &Namespace<'_>, output: Output) -> Result<ExitCode> {
    smolder_node::require_root()?;
    match command {
        Command::Gate(arguments) => gates::run(&arguments, namespace, output).await,
        Command::Volume(command) => volumes::run(command, namespace, output).await,
        Command::Drive(command) => drives::run(command, namespace, output).await,
        Command::Verify { record } => {
            print_checks(verify::verify(namespace.node().config(), record)?, output)
        }
        Command::Resize { sandbox, memory, upper } => {
            let resize = async { namespace.connect(&sandbox).await?.resize(memory, upper).await };
            resize.await.with_context(|| format!("resize {sandbox}"))?;
            Ok(ExitCode::SUCCESS)
        }
    }
}

/// Prints the outcome of `verify`, and returns failure unless every file has a digest that it matches.
fn print_checks(checks: Vec<FileCheck>, output: Output) -> Result<ExitCode> {
    let total = checks.len();
    let mut valid = 0;
    let mut has_changed_files = false;
    let mut objects = Vec::new();
    let mut lines = Vec::new();
    for FileCheck { path, state } in checks {
        objects.push(json!({"path": path, "state": state.name()}));
        if !matches!(state, FileState::Valid) {
            lines.push(format!("{:<10} {}", state.name(), path.display()));
        }
        match state {
            FileState::Valid | FileState::Recorded => valid += 1,
            FileState::Changed => has_changed_files = true,
            FileState::Unrecorded => {}
            FileState::Unreadable(error) => output.error(error),
        }
    }
    lines.push(format!("{valid} of {total} files are sound"));
    output.lines(&objects, lines)?;
    if has_changed_files {
        notice(
            "remove the images that have these layers, with their containers and checkpoints, and pull them again",
        );
    }
    Ok(if valid == total { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
