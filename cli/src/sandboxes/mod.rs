//! The verbs that show and control sandboxes. There is no daemon to ask: each sandbox's shim serves
//! the control API itself, so these are clients of as many sockets as there are sandboxes.

mod control;
mod key;
mod metrics;
mod naming;
mod node;
mod sandbox;
mod serve;
pub mod show;
mod top;

use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::{Args, Subcommand};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use smolder_config::Config;

pub use self::control::{Connection, answer};
use self::key::Component;
pub use self::key::Key;
pub use self::naming::Finder;
use self::node::Node;
pub use self::sandbox::{Sandbox, State, access_word};
use crate::output;

pub const DEFAULT_NAMESPACE: &str = "default";
/// containerd's namespace for all pods.
pub const KUBERNETES: &str = "k8s.io";

#[derive(Subcommand)]
pub enum Verb {
    /// List the sandboxes, without waking any
    Ls {
        #[command(flatten)]
        scope: Scope,
        /// Print only their full IDs
        #[arg(short, long)]
        quiet: bool,
    },
    /// Show all that is known of a sandbox
    Inspect(One),
    /// Show the sandboxes live, the busiest first
    Top {
        #[command(flatten)]
        scope: Scope,
        #[command(flatten)]
        pace: top::Pace,
    },
    /// Snapshot sandboxes and end their VMMs, until something wakes them
    Standby(Many),
    /// Wake sandboxes from standby
    Wake {
        /// Return at once, without waiting for the wake or its outcome
        #[arg(long)]
        hint: bool,
        #[command(flatten)]
        many: Many,
    },
    /// Print the log of a sandbox's guest kernel
    Console(One),
    /// Print Prometheus metrics for the sandboxes of all namespaces
    Metrics {
        /// Serve them over HTTP at /metrics instead, for example on 127.0.0.1:9464
        #[arg(long, value_name = "ADDRESS")]
        listen: Option<String>,
    },
}

#[derive(Args)]
pub struct Scope {
    /// Those of every namespace
    #[arg(short = 'A', long)]
    all_namespaces: bool,
}

#[derive(Args)]
pub struct One {
    /// Its ID, its nerdctl name, or the start of its ID
    sandbox: String,
}

#[derive(Args)]
pub struct Many {
    /// Each an ID, a nerdctl name, or the start of an ID
    #[arg(required = true, value_name = "SANDBOX")]
    sandboxes: Vec<String>,
}

impl Scope {
    fn only<'a>(&self, namespace: &'a Component) -> Option<&'a Component> {
        (!self.all_namespaces).then_some(namespace)
    }
}

/// What a verb works on.
pub struct Place<'a> {
    pub config: &'a Config,
    pub node: &'a Node,
    pub namespace: &'a Component,
    pub json: bool,
}

pub fn within(
    namespace: &str,
    json: bool,
    work: impl AsyncFnOnce(Place) -> Result<ExitCode>,
) -> Result<ExitCode> {
    // Checked here and not by clap, so that a stray CONTAINERD_NAMESPACE cannot stop `install` or
    // `doctor`. An empty one means none, as it does to containerd's own client library.
    let namespace = if namespace.is_empty() { DEFAULT_NAMESPACE } else { namespace };
    let namespace = Component::new(namespace).with_context(|| format!("{namespace:?} is not a namespace"))?;
    let config = Config::load()?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(work(Place { config: &config, node: &Node::new(&config), namespace: &namespace, json }))
}

pub async fn perform(verb: Verb, Place { node, namespace, json, .. }: Place<'_>) -> Result<ExitCode> {
    let finder = Finder::new(node, namespace);
    match verb {
        Verb::Ls { scope, quiet } => {
            let sandboxes = node.list(scope.only(namespace)).await?;
            let ids = sandboxes.iter().map(|sandbox| sandbox.key.id.as_str());
            match (quiet, json) {
                (true, true) => output::print_json(&ids.collect::<Vec<_>>()),
                (true, false) => {
                    output::print(&ids.map(|id| output::escape_line(id) + "\n").collect::<String>())
                }
                (false, true) => output::print_json(&sandboxes),
                (false, false) => output::print(&show::list(&sandboxes, scope.all_namespaces)?),
            }
        }
        Verb::Inspect(One { sandbox }) => {
            let sandbox = finder.describe(&sandbox).await?;
            if json { output::print_json(&sandbox) } else { output::print(&show::details(&sandbox)?) }
        }
        Verb::Top { scope, pace } => top::run(node, scope.only(namespace), &pace, json).await,
        Verb::Standby(many) => return Ok(each(&finder, &many, "standby", Connection::standby).await),
        Verb::Wake { hint, many } => {
            return Ok(each(&finder, &many, "wake", async |shim| shim.wake(hint).await).await);
        }
        Verb::Console(One { sandbox }) => {
            let log = async { finder.connect(&sandbox).await?.console().await };
            let log = log.await.with_context(|| format!("console {sandbox}"))?;
            output::print_text(&output::escape_log(&log), json)
        }
        Verb::Metrics { listen: Some(address) } => serve::run(node, &address).await,
        Verb::Metrics { listen: None } => output::print_text(&metrics::text(node.list(None).await?)?, json),
    }?;
    Ok(ExitCode::SUCCESS)
}

/// One that fails stops no other, and is named as soon as it does.
async fn each<'a>(
    finder: &Finder<'a>,
    many: &Many,
    verb: &str,
    call: impl AsyncFn(Connection<'a>) -> Result<()>,
) -> ExitCode {
    let one = async |name: &String| {
        let outcome = async { call(finder.connect(name).await?).await };
        outcome.await.with_context(|| format!("{verb} {name}"))
    };
    let mut calls: FuturesUnordered<_> = many.sandboxes.iter().map(one).collect();
    let mut status = ExitCode::SUCCESS;
    while let Some(outcome) = calls.next().await {
        if let Err(error) = outcome {
            output::remark(&error);
            status = ExitCode::FAILURE;
        }
    }
    status
}
