//! The commands that operate on the node. Each parses its arguments, calls `smolder-node` and prints the result.

mod changes;
mod checkpoints;
mod drives;
#[cfg(test)]
mod example;
mod gates;
mod keys;
mod log;
mod metrics;
mod metrics_server;
mod network;
mod remote;
mod sandboxes;
mod serve;
mod show;
mod states;
mod storage;
mod top;
mod transfer;
mod volumes;

use std::process::ExitCode;

use anyhow::Result;
use clap::Subcommand;
use smolder_node::{Namespace, Node};

use crate::output::Output;
use crate::system;

#[derive(Subcommand)]
pub enum Command {
    #[command(flatten)]
    Sandboxes(sandboxes::Command),
    #[command(flatten)]
    Checkpoints(checkpoints::Command),
    #[command(flatten)]
    Changes(changes::Command),
    #[command(flatten)]
    Storage(storage::Command),
    /// Show or change what a sandbox may reach on the network
    Network(network::Arguments),
    /// List, remove and release the states of pods that have smolder.resume
    #[command(subcommand)]
    State(states::Command),
    /// Push the pod states that a failure has left unsent, and delete expired states and the bucket's memory of removed sandboxes
    Tidy,
    /// Make a state of the files of each pod that a crash of this host has ended. Run this at boot, before containerd
    PrepareBoot,
    /// Use the bucket for a shim
    #[command(hide = true)]
    Transfer {
        /// The job, in JSON
        job: String,
    },
    /// Serve the HTTP API, which E2B's SDKs can use
    Serve(serve::Arguments),
    /// Make, list and remove the keys of the HTTP API
    #[command(subcommand)]
    Key(keys::Command),
    /// Add or remove the network of a sandbox of the HTTP API, as an OCI hook
    #[command(hide = true)]
    NetworkHook,
}

pub fn run(command: Command, namespace: &str, output: Output) -> Result<ExitCode> {
    let node = Node::new(system::load_config_and_mount_root()?);
    // The namespace is checked here and not by clap, so that a stray CONTAINERD_NAMESPACE cannot stop `install`
    // or `doctor`.
    let namespace = Namespace::new(&node, namespace)?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    match command {
        Command::Sandboxes(command) => runtime.block_on(sandboxes::run(command, &namespace, output)),
        Command::Checkpoints(command) => runtime.block_on(checkpoints::run(command, &namespace, output)),
        Command::Changes(command) => runtime.block_on(changes::run(command, &namespace, output)),
        Command::Storage(command) => runtime.block_on(storage::run(command, &namespace, output)),
        Command::Network(arguments) => runtime.block_on(network::run(&arguments, &namespace, output)),
        Command::State(command) => runtime.block_on(states::run(command, node.config(), output)),
        Command::Tidy => runtime.block_on(states::tidy(node.config(), output)),
        Command::PrepareBoot => states::prepare_boot(node.config(), output),
        Command::Transfer { job } => {
            runtime.block_on(transfer::run(&job, node.config())).map(|()| ExitCode::SUCCESS)
        }
        Command::Serve(arguments) => serve::run(arguments, node.config().clone()),
        Command::Key(command) => keys::run(command, &namespace, output),
        Command::NetworkHook => {
            smolder_node::api_network::run_hook(node.config(), namespace.name().as_str(), std::io::stdin())?;
            Ok(ExitCode::SUCCESS)
        }
    }
}
