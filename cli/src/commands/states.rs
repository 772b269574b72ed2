//! `smolder state`, `smolder tidy` and `smolder prepare-boot`.

use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Subcommand;
use smolder_config::Config;
use smolder_node::checkpoints::remote::sleepers;
use smolder_node::checkpoints::remote::states::{self, StateInfo};

use crate::output::Output;
use crate::table;

#[derive(Subcommand)]
pub enum Command {
    /// List the states on this node and in the bucket, and the pods that have them
    Ls,
    /// Delete states from this node and from the bucket, so that their next pods start afresh
    Rm {
        /// The names of the states
        #[arg(required = true, value_name = "NAMESPACE/NAME")]
        names: Vec<String>,
    },
    /// Go back to the last state of a pod that crashed on this node. The next pod continues that state, and may repeat work
    Recover {
        /// The name of the state
        #[arg(value_name = "NAMESPACE/NAME")]
        name: String,
    },
    /// Take a state from a pod whose node is gone. The next pod continues what was last pushed
    Release {
        /// The name of the state
        #[arg(value_name = "NAMESPACE/NAME")]
        name: String,
    },
}

pub async fn run(command: Command, config: &Config, output: Output) -> Result<ExitCode> {
    match command {
        Command::Ls => {
            let states = states::list(config).await?;
            output.render(&states, || render(&states))?;
        }
        Command::Rm { names } => {
            let mut errors = Vec::new();
            for name in names {
                errors.extend(
                    states::remove(config, &name)
                        .await
                        .with_context(|| format!("cannot remove {name}"))
                        .err(),
                );
            }
            return Ok(output.errors(errors));
        }
        Command::Recover { name } => {
            states::recover(config, &name).await.with_context(|| format!("cannot recover {name}"))?;
        }
        Command::Release { name } => {
            states::release(config, &name).await.with_context(|| format!("cannot release {name}"))?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

pub async fn tidy(config: &Config, output: Output) -> Result<ExitCode> {
    let mut errors = states::tidy(config).await?;
    errors.extend(sleepers::discard_unused(config).await);
    Ok(output.errors(errors))
}

pub fn prepare_boot(config: &Config, output: Output) -> Result<ExitCode> {
    Ok(output.errors(states::settle_crashed(config)?))
}

fn render(states: &[StateInfo]) -> Result<String> {
    let rows = states.iter().map(|state| {
        let places = [(state.on_node, "node"), (state.in_bucket, "bucket")];
        let places: Vec<_> =
            places.into_iter().filter_map(|(is_there, place)| is_there.then_some(place)).collect();
        [
            Some(state.name.clone()),
            state.saved_unix_millis.map(table::date),
            (!places.is_empty()).then(|| places.join(",")),
            state.pod.clone(),
            state.node.clone(),
            state.recoverable_unix_millis.map(table::date),
        ]
    });
    table::with_titles(["STATE", "SAVED", "WHERE", "POD", "NODE", "RECOVERABLE"], rows)
}
