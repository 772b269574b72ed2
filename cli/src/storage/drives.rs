//! `smolder drive`.

use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Subcommand;
use serde_json::json;
use smolder_config::{Attachment, StorageName};
use smolder_proto::control::{self, DetachRequest};
use smolder_store::Drives;

use super::{each, readable};
use crate::output;
use crate::sandboxes::{Finder, Place, Sandbox, answer, show};

#[derive(Subcommand)]
pub enum Verb {
    /// Make an empty one. A sandbox gets it with the annotation smolder.drive.NAME=/path
    Create { name: StorageName },
    /// List them, with the sandboxes on this host that have them
    Ls,
    /// Remove them, with all their files
    Rm {
        #[arg(required = true, value_name = "NAME")]
        names: Vec<StorageName>,
    },
    /// Mount one in a running sandbox
    Attach {
        sandbox: String,
        name: String,
        #[arg(value_name = "PATH[:ro]")]
        place: String,
    },
    /// Take one from a running sandbox, with the files that it has open there
    Detach { sandbox: String, name: String },
}

pub async fn run(at: &Place<'_>, finder: &Finder<'_>, verb: Verb) -> Result<ExitCode> {
    let drives = Drives::new(at.config, at.namespace.as_str());
    match verb {
        Verb::Create { name } => drives.create(&name)?,
        Verb::Rm { names } => return Ok(each(&names, |name| drives.remove(name))),
        Verb::Ls => list(at, &drives).await?,
        Verb::Attach { sandbox, name, place } => {
            let Attachment { path, readonly, .. } =
                Attachment::parse(&name, &place).map_err(anyhow::Error::msg)?;
            let drive = control::Attachment { name, path: path.to_string_lossy().into(), readonly };
            let attached = async { answer(finder.connect(&sandbox).await?.client.attach(drive).await) };
            attached.await.with_context(|| format!("attach to {sandbox}"))?;
        }
        Verb::Detach { sandbox, name } => {
            let detached =
                async { answer(finder.connect(&sandbox).await?.client.detach(DetachRequest { name }).await) };
            detached.await.with_context(|| format!("detach from {sandbox}"))?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

async fn list(at: &Place<'_>, drives: &Drives) -> Result<()> {
    let sandboxes = at.node.list(Some(at.namespace)).await?;
    let users = |name: &str| {
        let has =
            |sandbox: &&Sandbox| sandbox.figures.drives.iter().flatten().any(|drive| drive.name == name);
        sandboxes.iter().filter(has).map(|sandbox| sandbox.key.id.as_str()).collect::<Vec<_>>()
    };
    let all = readable(drives.list()?);
    if at.json {
        let objects = all.iter().map(|(name, drive)| {
            json!({"name": name, "path": drive.files, "created_unix_millis": drive.created_unix_millis, "sandboxes": users(name)})
        });
        return output::print_json(&objects.collect::<Vec<_>>());
    }
    let rows = all.iter().map(|(name, drive)| {
        [
            name.clone(),
            users(name).len().to_string(),
            show::date(drive.created_unix_millis),
            drive.files.display().to_string(),
        ]
        .map(Some)
    });
    output::print(&show::titled(["NAME", "SANDBOXES", "CREATED", "ON THE HOST"], rows)?)
}
