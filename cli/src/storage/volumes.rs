//! `smolder volume`.

use std::os::unix::fs::MetadataExt;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Subcommand;
use serde_json::json;
use smolder_config::{Size, StorageName};
use smolder_proto::control::ResizeRequest;
use smolder_store::Volumes;

use super::{each, readable};
use crate::output;
use crate::sandboxes::{Finder, Place, State, answer, show};

#[derive(Subcommand)]
pub enum Verb {
    /// Make an empty one. A sandbox gets it with the annotation smolder.volume.NAME=/path
    Create {
        name: StorageName,
        #[arg(long)]
        size: Size,
    },
    /// List them, with the sandboxes that have them
    Ls,
    /// Make one larger, also while it is in use
    Grow {
        name: StorageName,
        #[arg(long)]
        size: Size,
    },
    /// Remove them, with all their data
    Rm {
        #[arg(required = true, value_name = "NAME")]
        names: Vec<StorageName>,
    },
}

pub async fn run(at: &Place<'_>, finder: &Finder<'_>, verb: Verb) -> Result<ExitCode> {
    let volumes = Volumes::new(at.config, at.namespace.as_str());
    match verb {
        Verb::Create { name, size } => volumes.create(&name, size)?,
        Verb::Rm { names } => return Ok(each(&names, |name| volumes.remove(name))),
        Verb::Ls => list(at, &volumes)?,
        Verb::Grow { name, size } => {
            let holder =
                volumes.open(&name).and_then(|volume| volume.grow(size).and_then(|()| volume.holder()))?;
            // One that sleeps sees it when it wakes.
            if let Some(id) = holder
                && finder.describe(&id).await.is_ok_and(|sandbox| sandbox.state == State::Running)
            {
                let told = async {
                    answer(finder.connect(&id).await?.client.resize(ResizeRequest::default()).await)
                };
                told.await.with_context(|| {
                    format!("the volume has grown, but {id} will see that only at its next wake")
                })?;
            }
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn list(at: &Place, volumes: &Volumes) -> Result<()> {
    let all = readable(
        volumes.list(|volume| Ok((volume.status()?, volume.created_unix_millis(), volume.holder()?)))?,
    );
    if at.json {
        let objects = all.iter().map(|(name, (status, created, holder))| {
            json!({"name": name, "bytes": status.len(), "host_bytes": status.blocks() * 512, "created_unix_millis": created, "sandbox": holder})
        });
        return output::print_json(&objects.collect::<Vec<_>>());
    }
    let rows = all.into_iter().map(|(name, (status, created, holder))| {
        [
            Some(name),
            Some(show::bytes(status.len())),
            Some(show::bytes(status.blocks() * 512)),
            Some(show::date(created)),
            holder,
        ]
    });
    output::print(&show::titled(["NAME", "SIZE", "ON THE HOST", "CREATED", "SANDBOX"], rows)?)
}
