//! `smolder drive`.

use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Subcommand;
use smolder_config::StorageName;
use smolder_node::Namespace;
use smolder_node::drives::{self, DriveInfo, DriveSize};

use crate::output::{Output, warn};
use crate::table;

#[derive(Subcommand)]
pub enum Command {
    /// Create an empty drive. A sandbox mounts it with the annotation smolder.drive.NAME=/path
    Create {
        /// The drive's name, or NAMESPACE/NAME for the pods of a Kubernetes namespace
        name: StorageName,
        /// The drive's size, such as 10g, or `unlimited`. That much of the disk is taken at once [default: 1g]
        #[arg(long)]
        size: Option<DriveSize>,
    },
    /// List the drives, each with the sandboxes on this host that use it
    Ls,
    /// Remove drives, with all their files
    Rm {
        /// The names of the drives
        #[arg(required = true, value_name = "NAME")]
        names: Vec<StorageName>,
    },
    /// Mount a drive in a running sandbox
    Attach {
        /// The sandbox's ID, its nerdctl or Docker name, a pod's NAMESPACE/POD, or a prefix of its ID
        sandbox: String,
        /// The drive's name
        name: String,
        /// The mount point in the container. Add `:ro` to make the mount read-only
        #[arg(value_name = "PATH[:ro]")]
        mount: String,
    },
    /// Unmount a drive from a running sandbox. Files that the sandbox has open on the drive stop working
    Detach {
        /// The sandbox's ID, its nerdctl or Docker name, a pod's NAMESPACE/POD, or a prefix of its ID
        sandbox: String,
        /// The drive's name
        name: String,
    },
}

pub async fn run(command: Command, namespace: &Namespace<'_>, output: Output) -> Result<ExitCode> {
    match command {
        Command::Create { name, size } => drives::create(namespace, &name, size)?,
        Command::Rm { names } => {
            return Ok(output.errors(names.iter().filter_map(|name| drives::remove(namespace, name).err())));
        }
        Command::Ls => {
            let listing = drives::list(namespace).await?;
            warn(&listing.warnings);
            output.render(&listing.items, || render(&listing.items))?;
        }
        Command::Attach { sandbox, name, mount } => {
            drives::attach(namespace, &sandbox, &name, &mount).await?
        }
        Command::Detach { sandbox, name } => {
            let detach = async { namespace.connect(&sandbox).await?.detach_drive(&name).await };
            detach.await.with_context(|| format!("detach from {sandbox}"))?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn render(drives: &[DriveInfo]) -> Result<String> {
    let rows = drives.iter().map(|drive| {
        [
            drive.name.clone(),
            drive.size_bytes.map_or("unlimited".into(), table::bytes),
            drive.sandboxes.len().to_string(),
            table::date(drive.created_unix_millis),
            drive.path.display().to_string(),
        ]
        .map(Some)
    });
    table::with_titles(["NAME", "SIZE", "SANDBOXES", "CREATED", "ON THE HOST"], rows)
}
