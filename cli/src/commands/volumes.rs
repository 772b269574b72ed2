//! `smolder volume`.

use std::process::ExitCode;

use anyhow::Result;
use clap::Subcommand;
use smolder_config::{Size, StorageName};
use smolder_node::Namespace;
use smolder_node::volumes::{self, VolumeInfo};

use crate::output::{Output, warn};
use crate::table;

#[derive(Subcommand)]
pub enum Command {
    /// Create an empty volume. A sandbox mounts it with the annotation smolder.volume.NAME=/path
    Create {
        /// The volume's name, or NAMESPACE/NAME for the pods of a Kubernetes namespace
        name: StorageName,
        /// The volume's size, such as 10g
        #[arg(long)]
        size: Size,
    },
    /// List the volumes, each with the sandbox that uses it
    Ls,
    /// Make a volume larger, even while it is in use
    Grow {
        /// The volume's name
        name: StorageName,
        /// The new size, such as 20g
        #[arg(long)]
        size: Size,
    },
    /// Remove volumes, with all their data
    Rm {
        /// The names of the volumes
        #[arg(required = true, value_name = "NAME")]
        names: Vec<StorageName>,
    },
}

pub async fn run(command: Command, namespace: &Namespace<'_>, output: Output) -> Result<ExitCode> {
    match command {
        Command::Create { name, size } => volumes::create(namespace, &name, size)?,
        Command::Grow { name, size } => volumes::grow(namespace, &name, size).await?,
        Command::Rm { names } => {
            return Ok(output.errors(names.iter().filter_map(|name| volumes::remove(namespace, name).err())));
        }
        Command::Ls => {
            let listing = volumes::list(namespace)?;
            warn(&listing.warnings);
            output.render(&listing.items, || render(&listing.items))?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn render(volumes: &[VolumeInfo]) -> Result<String> {
    let rows = volumes.iter().map(|volume| {
        [
            Some(volume.name.clone()),
            Some(table::bytes(volume.bytes)),
            Some(table::bytes(volume.host_bytes)),
            Some(table::date(volume.created_unix_millis)),
            volume.sandbox.clone(),
        ]
    });
    table::with_titles(["NAME", "SIZE", "ON THE HOST", "CREATED", "SANDBOX"], rows)
}
