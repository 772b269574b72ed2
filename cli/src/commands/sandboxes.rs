//! The commands that show sandboxes, and put them in standby and wake them.

use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::{Args, Subcommand};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use smolder_node::Freshness;
use smolder_node::changes::{count_unapplied, list_unapplied};
use smolder_node::sandbox::Sandbox;
use smolder_node::{Connection, Namespace};

use super::{metrics, metrics_server, show, top};
use crate::output::{Output, escape_log};

#[derive(Subcommand)]
pub enum Command {
    /// List the sandboxes, without waking any
    Ls {
        #[command(flatten)]
        scope: Scope,
        /// Print only the full IDs
        #[arg(short, long)]
        quiet: bool,
        /// List only the sandboxes with staged changes that are not applied, including stopped containers
        #[arg(long, conflicts_with = "all_namespaces")]
        unapplied: bool,
    },
    /// Show everything that is known about a sandbox
    Inspect {
        /// The sandbox's ID, its nerdctl or Docker name, a pod's NAMESPACE/POD, or a prefix of its ID
        sandbox: String,
    },
    /// Show the sandboxes and their use of resources continuously, the busiest first
    Top {
        #[command(flatten)]
        scope: Scope,
        #[command(flatten)]
        options: top::TopOptions,
    },
    /// Put sandboxes to sleep as snapshots on disk, until something wakes them
    Standby(Sandboxes),
    /// Wake sandboxes from standby
    Wake {
        /// Return at once, without waiting for the wake or its outcome
        #[arg(long)]
        hint: bool,
        #[command(flatten)]
        sandboxes: Sandboxes,
    },
    /// Pause the sandboxes of all namespaces, so that they can be continued after the host has shut down
    PrepareShutdown,
    /// Print the log of a sandbox's guest kernel
    Console {
        /// The sandbox's ID, its nerdctl or Docker name, a pod's NAMESPACE/POD, or a prefix of its ID
        sandbox: String,
    },
    /// Print Prometheus metrics for the sandboxes of all namespaces
    Metrics {
        /// Serve the metrics over HTTP at /metrics on this address, such as 127.0.0.1:9464
        #[arg(long, value_name = "ADDRESS")]
        listen: Option<String>,
    },
}

#[derive(Args)]
pub struct Scope {
    /// Show the sandboxes of every containerd namespace
    #[arg(short = 'A', long)]
    pub all_namespaces: bool,
}

#[derive(Args)]
pub struct Sandboxes {
    /// Each sandbox's ID, its nerdctl or Docker name, a pod's NAMESPACE/POD, or a prefix of its ID
    #[arg(required = true, value_name = "SANDBOX")]
    names: Vec<String>,
}

impl Scope {
    pub async fn list(
        &self,
        namespace: &Namespace<'_>,
        freshness: Freshness,
    ) -> smolder_node::Result<Vec<Sandbox>> {
        if self.all_namespaces {
            namespace.node().list(None, freshness).await
        } else {
            namespace.sandboxes(freshness).await
        }
    }
}

pub async fn run(command: Command, namespace: &Namespace<'_>, output: Output) -> Result<ExitCode> {
    let node = namespace.node();
    match command {
        Command::Ls { scope, quiet, unapplied } => {
            let mut sandboxes = if unapplied {
                list_unapplied(namespace).await?
            } else {
                scope.list(namespace, Freshness::LastKnown).await?
            };
            if !unapplied && !quiet {
                node.refresh_if_few(&mut sandboxes).await?;
                count_unapplied(node, &mut sandboxes).await;
            }
            if quiet {
                let ids: Vec<_> = sandboxes.iter().map(|sandbox| sandbox.key.id.as_str()).collect();
                output.lines(&ids, &ids)?;
            } else {
                output.render(&sandboxes, || show::list(&sandboxes, scope.all_namespaces))?;
            }
        }
        Command::Inspect { sandbox } => {
            let mut sandbox = namespace.describe(&sandbox).await?;
            count_unapplied(node, std::slice::from_mut(&mut sandbox)).await;
            output.render(&sandbox, || show::details(&sandbox))?;
        }
        Command::Top { scope, options } => top::run(namespace, &scope, &options, output).await?,
        Command::Standby(sandboxes) => {
            return Ok(call_each(namespace, &sandboxes, "standby", output, async |shim| {
                shim.standby().await
            })
            .await);
        }
        Command::Wake { hint, sandboxes } => {
            return Ok(
                call_each(namespace, &sandboxes, "wake", output, async |shim| shim.wake(hint).await).await
            );
        }
        Command::PrepareShutdown => {
            let failures = node.prepare_for_shutdown().await?;
            let status = if failures.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE };
            failures.into_iter().for_each(|failure| output.error(failure));
            return Ok(status);
        }
        Command::Console { sandbox } => {
            let log = async { namespace.connect(&sandbox).await?.console().await };
            let log = log.await.with_context(|| format!("console {sandbox}"))?;
            output.text(&escape_log(&log))?;
        }
        Command::Metrics { listen: Some(address) } => metrics_server::run(node, &address, output).await?,
        Command::Metrics { listen: None } => {
            output.text(&metrics::encode(node.list(None, Freshness::Current).await?)?)?
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// Calls the shims of all the sandboxes concurrently. A failure is printed at once, and stops no other call.
async fn call_each(
    namespace: &Namespace<'_>,
    sandboxes: &Sandboxes,
    verb: &str,
    output: Output,
    call: impl AsyncFn(&mut Connection) -> smolder_node::Result<()>,
) -> ExitCode {
    let call_one = async |name: &String| {
        let outcome = async { call(&mut namespace.connect(name).await?).await };
        outcome.await.with_context(|| format!("{verb} {name}"))
    };
    let mut calls: FuturesUnordered<_> = sandboxes.names.iter().map(call_one).collect();
    let mut status = ExitCode::SUCCESS;
    while let Some(outcome) = calls.next().await {
        if let Err(error) = outcome {
            output.error(error);
            status = ExitCode::FAILURE;
        }
    }
    status
}
