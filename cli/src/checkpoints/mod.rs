//! The verbs for checkpoints. Those about a running sandbox go to its shim. The others work on the
//! store itself, since a checkpoint outlives its sandbox.

mod fork;
mod log;
mod space;
mod transfer;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Subcommand;
use serde_json::json;
use smolder_containerd::Client;
use smolder_proto::control::{CheckpointResponse, RollbackResponse};
use smolder_vm_snapshot::{CheckpointStore, Name};

use crate::output::{report, warn};
use crate::sandboxes::{Finder, KUBERNETES, Place};

#[derive(Subcommand)]
pub enum Verb {
    /// Keep a sandbox's files and processes as they are now, and print the checkpoint's name
    Checkpoint {
        /// Its ID, its nerdctl name, or the start of its ID
        sandbox: String,
        /// Smolder chooses one otherwise
        name: Option<String>,
    },
    /// Take a sandbox back to a checkpoint, in place
    Rollback { sandbox: String, name: String },
    /// Checkpoint a sandbox, and start new containers from that
    Fork {
        sandbox: String,
        /// Their names
        #[arg(required = true, value_name = "NEW")]
        clones: Vec<String>,
    },
    /// Make a checkpoint that is cleaned of temporary files and freed memory, for others to start from
    Bake { sandbox: String, name: String },
    /// Draw the tree of a sandbox's checkpoints, or of all in the namespace
    Log { sandbox: Option<String> },
    /// Remove checkpoints. What descends from them is unharmed
    Forget {
        #[arg(required = true, value_name = "NAME")]
        names: Vec<String>,
    },
    /// Write a checkpoint to one file, for another host
    Export {
        name: String,
        /// `-` is stdout
        file: PathBuf,
    },
    /// Check an exported checkpoint against this host, and keep it
    Import {
        /// `-` is stdin
        file: PathBuf,
        /// It has the name that it was exported under otherwise
        name: Option<String>,
        /// Take one that was made under another series of host kernel
        #[arg(long)]
        any_kernel: bool,
    },
    /// Show the disk space that Smolder uses
    Df,
    /// Forget the checkpoints that were given no name and whose containers are gone
    Prune(space::Pruning),
}

/// The checkpoints of one namespace.
struct Store {
    shelf: CheckpointStore,
    containerd: Client,
}

impl Store {
    fn of(at: &Place, namespace: &str) -> Result<Self> {
        crate::system::require_root()?;
        Ok(Self {
            shelf: CheckpointStore::new(at.config, namespace),
            containerd: Client::new(at.config, namespace)?,
        })
    }

    /// Nobody thinks of a pod's checkpoint as being in containerd's namespace.
    fn holding(at: &Place, typed: &str) -> Result<(Self, Name)> {
        let name = Name::parse(typed)?;
        Ok((Self::of(at, if name.kubernetes.is_some() { KUBERNETES } else { at.namespace.as_str() })?, name))
    }

    /// Lets containerd collect the images that no checkpoint needs. One that cannot be read may need any.
    async fn release_images(&self) -> Result<()> {
        let _lock = self.shelf.lock()?;
        let Ok(records) =
            self.shelf.list()?.into_iter().map(|(_, record)| record).collect::<Result<Vec<_>, _>>()
        else {
            return Ok(());
        };
        let released =
            self.containerd.retain_image_leases(records.iter().map(|record| &*record.image.chain)).await;
        released.context("the images are still kept; run `smolder prune` later")
    }
}

pub async fn perform(verb: Verb, at: Place<'_>) -> Result<ExitCode> {
    let finder = Finder::new(at.node, at.namespace);
    match verb {
        Verb::Checkpoint { sandbox, name } => {
            // An unset shell variable would otherwise make a checkpoint that `prune` removes.
            let name = name.map(|name| Name::parse(&name)).transpose()?.map(|name| name.to_string());
            let made = make(&finder, &sandbox, name.unwrap_or_default(), false).await?;
            report(
                at.json,
                json!({"name": made.name, "stop_micros": made.stop_micros, "warnings": made.warnings}),
                [&made.name],
            )
        }
        Verb::Bake { sandbox, name } => {
            let made = make(&finder, &sandbox, Name::parse(&name)?.to_string(), true).await?;
            let more = made.removed_count.checked_sub(made.removed.len() as u64).filter(|&more| more > 0);
            let removed = made.removed.iter().cloned().chain(more.map(|more| format!("{more} more")));
            let lines = removed.map(|path| format!("removed {path}")).chain([made.name.clone()]);
            let CheckpointResponse { name, stop_micros, removed, removed_count, warnings } = &made;
            let object = json!({"name": name, "stop_micros": stop_micros, "warnings": warnings, "removed": removed, "removed_count": removed_count});
            report(at.json, object, lines)
        }
        Verb::Rollback { sandbox, name } => {
            let done = async { finder.connect(&sandbox).await?.roll_back(name).await };
            let RollbackResponse { bind_mounts: binds, volumes } =
                done.await.with_context(|| format!("rollback {sandbox}"))?;
            if !volumes.is_empty() {
                crate::output::remark(format_args!(
                    "these volumes have rolled back with it: {}",
                    volumes.join(", ")
                ));
            }
            if !binds.is_empty() {
                warn(format_args!(
                    "these bind mounts are the host's, and have not rolled back: {}",
                    binds.join(", ")
                ));
            }
            report(at.json, json!({"bind_mounts": binds, "volumes": volumes}), [""; 0])
        }
        Verb::Fork { sandbox, clones } => return fork::run(&at, &finder, &sandbox, &clones).await,
        Verb::Log { sandbox } => log::run(&at, &finder, sandbox.as_deref()).await,
        Verb::Forget { names } => return space::forget(&at, &names).await,
        Verb::Export { name, file } => transfer::export(&at, &name, &file),
        Verb::Import { file, name, any_kernel } => {
            let imported = transfer::import(&at, &file, name.as_deref(), any_kernel).await;
            let name = imported.with_context(|| format!("cannot import {}", file.display()))?.to_string();
            report(at.json, json!({"name": name}), [&name])
        }
        Verb::Df => space::df(&at),
        Verb::Prune(pruning) => space::prune(&at, &pruning).await,
    }?;
    Ok(ExitCode::SUCCESS)
}

async fn make(finder: &Finder<'_>, sandbox: &str, name: String, bake: bool) -> Result<CheckpointResponse> {
    let made = async { finder.connect(sandbox).await?.checkpoint(name, bake).await };
    let made =
        made.await.with_context(|| format!("{} {sandbox}", if bake { "bake" } else { "checkpoint" }))?;
    made.warnings.iter().for_each(warn);
    Ok(made)
}
