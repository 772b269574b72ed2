//! `smolder gate`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::{Args, ValueEnum};
use serde_json::json;
use smolder_proto::control::RefusalsRequest;
use smolder_proto::{Access, Gate, Refusal};

use crate::output::{self, name, report};
use crate::sandboxes::{Finder, Place, access_word, answer, show};

#[derive(Args)]
pub struct Arguments {
    sandbox: String,
    /// In the container
    #[arg(requires = "access", value_parser = crate::changes::path)]
    path: Option<PathBuf>,
    #[arg(ignore_case = true)]
    access: Option<Choice>,
    /// List what the gates have refused
    #[arg(long, conflicts_with = "path")]
    log: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Choice {
    /// Remove its gate, or make it an exception to one further up
    Allow,
    /// It can be read, and not changed
    Ro,
    /// It can be neither read nor changed
    Deny,
}

pub async fn run(
    at: &Place<'_>,
    finder: &Finder<'_>,
    Arguments { sandbox, path, access, log }: Arguments,
) -> Result<()> {
    let done = async {
        if log {
            return print_log(
                at,
                &answer(finder.connect(&sandbox).await?.client.refusals(RefusalsRequest {}).await)?.refusals,
            );
        }
        let Some((path, choice)) = path.zip(access) else {
            let gates =
                finder.describe(&sandbox).await?.figures.gates.context("it has no task that answers")?;
            return report(
                at.json,
                json!(gates),
                gates.iter().map(|gate| format!("{:<5} {}", gate.access, gate.path)),
            );
        };
        let access = [Access::Allow, Access::ReadOnly, Access::Deny][choice as usize];
        let gate = Gate { path: path.to_string_lossy().into(), access: access.into() };
        let set = answer(finder.connect(&sandbox).await?.client.set_gate(gate).await)?;
        if Path::new(&set.path) != path {
            output::remark(format_args!("the gate is on {:?}, where {path:?} leads", set.path));
        }
        report(at.json, json!({"path": set.path, "access": access_word(access)}), [""; 0])
    };
    done.await.with_context(|| format!("gate {sandbox}"))
}

fn print_log(at: &Place, refusals: &[Refusal]) -> Result<()> {
    let keeper = |refusal: &Refusal| if refusal.by_host { "host" } else { "guest" };
    let program = |refusal: &Refusal| Some(name(&refusal.program)).filter(|program| !program.is_empty());
    if at.json {
        let objects = refusals.iter().map(|refusal| {
            json!({
                "unix_millis": refusal.unix_nanos / 1_000_000, "by": keeper(refusal), "program": program(refusal),
                "operation": refusal.operation, "gate": name(&refusal.gate), "name": name(&refusal.name),
            })
        });
        return output::print_json(&objects.collect::<Vec<_>>());
    }
    let rows = refusals.iter().map(|refusal| {
        let (time, by) = (show::date(refusal.unix_nanos / 1_000_000), keeper(refusal).into());
        [
            Some(time),
            Some(by),
            program(refusal),
            Some(refusal.operation.clone()),
            Some(name(&refusal.gate)),
            Some(name(&refusal.name)),
        ]
    });
    output::print(&show::titled(["TIME", "BY", "PROGRAM", "OPERATION", "GATE", "NAME"], rows)?)
}
