//! `smolder gate`.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::{Args, ValueEnum};
use serde::Serialize;
use serde_json::json;
use smolder_node::sandbox::access_name;
use smolder_node::text::escape_name;
use smolder_node::{Error, Namespace};
use smolder_proto::{Access, Refusal};

use super::changes::parse_container_path;
use crate::output::{Output, notice};
use crate::table::{self, Cell};

#[derive(Args)]
pub struct Arguments {
    /// The sandbox's ID, its nerdctl or Docker name, a pod's NAMESPACE/POD, or a prefix of its ID
    sandbox: String,
    /// The path in the container. If you give none, the sandbox's gates are listed
    #[arg(requires = "access", value_parser = parse_container_path)]
    path: Option<PathBuf>,
    /// What the sandbox may do with the path
    #[arg(ignore_case = true)]
    access: Option<AccessArgument>,
    /// List the operations that the gates have denied
    #[arg(long, conflicts_with = "path")]
    log: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum AccessArgument {
    /// Remove the path's gate, or make the path an exception to a gate above it
    Allow,
    /// The path can be read, but not changed
    Ro,
    /// The path can be neither read nor changed
    Deny,
}

/// One denied operation. Serialized, it is the released `--json` object.
#[derive(Serialize)]
struct Denial {
    unix_millis: u64,
    /// Which side enforced the gate: `host` or `guest`.
    by: &'static str,
    program: Option<String>,
    operation: String,
    gate: String,
    name: String,
}

impl From<AccessArgument> for Access {
    fn from(argument: AccessArgument) -> Self {
        match argument {
            AccessArgument::Allow => Self::Allow,
            AccessArgument::Ro => Self::ReadOnly,
            AccessArgument::Deny => Self::Deny,
        }
    }
}

impl Denial {
    fn new(refusal: Refusal) -> Self {
        Self {
            unix_millis: refusal.unix_nanos / 1_000_000,
            by: if refusal.by_host { "host" } else { "guest" },
            program: (!refusal.program.is_empty()).then(|| escape_name(&refusal.program)),
            operation: refusal.operation,
            gate: escape_name(&refusal.gate),
            name: escape_name(&refusal.name),
        }
    }

    fn row(&self) -> [Cell; 6] {
        [
            Some(table::date(self.unix_millis)),
            Some(self.by.into()),
            self.program.clone(),
            Some(self.operation.clone()),
            Some(self.gate.clone()),
            Some(self.name.clone()),
        ]
    }
}

pub async fn run(arguments: &Arguments, namespace: &Namespace<'_>, output: Output) -> Result<ExitCode> {
    let sandbox = &arguments.sandbox;
    let outcome = match (&arguments.path, arguments.access) {
        _ if arguments.log => list_denials(namespace, sandbox, output).await,
        (Some(path), Some(access)) => set_gate(namespace, sandbox, path, access.into(), output).await,
        _ => list_gates(namespace, sandbox, output).await,
    };
    outcome.with_context(|| format!("gate {sandbox}"))?;
    Ok(ExitCode::SUCCESS)
}

async fn set_gate(
    namespace: &Namespace<'_>,
    sandbox: &str,
    path: &Path,
    access: Access,
    output: Output,
) -> Result<()> {
    let resolved = namespace.connect(sandbox).await?.set_gate(path, access).await?;
    if Path::new(&resolved) != path {
        notice(format_args!("the gate is on {resolved:?}, where {path:?} leads"));
    }
    output.json_only(&json!({"path": resolved, "access": access_name(access)}))
}

async fn list_gates(namespace: &Namespace<'_>, sandbox: &str, output: Output) -> Result<()> {
    let gates = namespace.describe(sandbox).await?.stats.gates;
    let gates = gates.ok_or_else(|| Error::FailedPrecondition("it has no task that answers".into()))?;
    output.lines(&gates, gates.iter().map(|gate| format!("{:<5} {}", gate.access, gate.path)))
}

async fn list_denials(namespace: &Namespace<'_>, sandbox: &str, output: Output) -> Result<()> {
    let refusals = namespace.connect(sandbox).await?.denials().await?;
    let denials: Vec<_> = refusals.into_iter().map(Denial::new).collect();
    let titles = ["TIME", "BY", "PROGRAM", "OPERATION", "GATE", "NAME"];
    output.render(&denials, || table::with_titles(titles, denials.iter().map(Denial::row)))
}
