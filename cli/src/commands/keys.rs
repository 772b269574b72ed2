//! `smolder key`.

use std::process::ExitCode;

use anyhow::Result;
use clap::{Args, Subcommand};
use serde_json::json;
use smolder_api::keys::{Grant, Keys};
use smolder_config::Size;
use smolder_node::Namespace;

use crate::output::{Output, warn};
use crate::table;

#[derive(Subcommand)]
pub enum Command {
    /// Make a key for the namespace, and print it. The key cannot be shown again
    Create(NewKey),
    /// List the keys of all namespaces
    Ls,
    /// Remove keys. Their sandboxes go on until their timeouts
    Rm {
        /// The names of the keys
        #[arg(required = true, value_name = "NAME")]
        names: Vec<String>,
    },
}

#[derive(Args)]
pub struct NewKey {
    /// The name by which to list and remove the key
    name: String,
    /// The most sandboxes in the namespace, paused ones included
    #[arg(long, value_name = "COUNT", default_value = "100")]
    max_sandboxes: usize,
    /// The most checkpoints in the namespace
    #[arg(long, value_name = "COUNT", default_value = "1000")]
    max_checkpoints: usize,
    /// The most vCPUs of one sandbox
    #[arg(long, value_name = "COUNT", default_value = "4", value_parser = clap::value_parser!(u8).range(1..))]
    max_cpus: u8,
    /// The most memory of one sandbox
    #[arg(long, value_name = "SIZE", default_value = "4g")]
    max_memory: Size,
    /// The most that one sandbox can write to its filesystem
    #[arg(long, value_name = "SIZE", default_value = "16g")]
    max_disk: Size,
}

pub fn run(command: Command, namespace: &Namespace<'_>, output: Output) -> Result<ExitCode> {
    smolder_node::require_root()?;
    let keys = Keys::new(namespace.node().config());
    match command {
        Command::Create(new) => create(&keys, new, namespace.name().as_str(), output)?,
        Command::Rm { names } => {
            return Ok(output.errors(names.iter().filter_map(|name| keys.remove(name).err())));
        }
        Command::Ls => {
            let grants: Vec<_> = keys.list()?.into_iter().map(|key| key.grant).collect();
            output.render(&grants, || render(&grants))?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn create(keys: &Keys, new: NewKey, namespace: &str, output: Output) -> Result<()> {
    let sharing = keys.list()?.into_iter().find(|key| key.grant.namespace == namespace);
    let text = keys.create(Grant {
        name: new.name.clone(),
        namespace: namespace.into(),
        max_sandboxes: new.max_sandboxes,
        max_checkpoints: new.max_checkpoints,
        max_cpus: new.max_cpus,
        max_memory_bytes: new.max_memory.0,
        max_disk_bytes: new.max_disk.0,
    })?;
    if let Some(other) = sharing {
        let other = other.grant.name;
        warn([format!(
            "this key shares its sandboxes with the key {other}; -n gives a key its own namespace"
        )]);
    }
    output.lines(&json!({"name": new.name, "namespace": namespace, "key": text}), [&text])
}

fn render(grants: &[Grant]) -> Result<String> {
    let rows = grants.iter().map(|grant| {
        [
            grant.name.clone(),
            grant.namespace.clone(),
            grant.max_sandboxes.to_string(),
            grant.max_checkpoints.to_string(),
            grant.max_cpus.to_string(),
            table::bytes(grant.max_memory_bytes),
            table::bytes(grant.max_disk_bytes),
        ]
        .map(Some)
    });
    table::with_titles(["NAME", "NAMESPACE", "SANDBOXES", "CHECKPOINTS", "CPUS", "MEMORY", "DISK"], rows)
}
