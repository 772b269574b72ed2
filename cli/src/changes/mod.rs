//! The verbs for what a container has changed. Its guest only tells its uppers. They are compared here, and
//! only this program writes to the host's directories.

mod apply;
mod diff;
mod patch;
mod trees;
mod undo;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Subcommand;
use smolder_config::container_path;
use smolder_proto::control::ResetRequest;

use crate::sandboxes::{Finder, Place, answer};

#[derive(Subcommand)]
pub enum Verb {
    /// List the paths that a container has added, changed and deleted
    Diff {
        sandbox: String,
        /// Only what lies under these
        #[arg(value_name = "PATH", value_parser = path)]
        paths: Vec<PathBuf>,
        /// Compare with this checkpoint, and not with the image
        #[arg(long, value_name = "CHECKPOINT", value_parser = clap::builder::NonEmptyStringValueParser::new())]
        since: Option<String>,
        /// Show the changes to text files, as git would
        #[arg(short, long)]
        patch: bool,
    },
    /// Put paths back as they are in the image, while the processes run on
    Undo {
        sandbox: String,
        #[arg(required = true, value_name = "PATH", value_parser = path)]
        paths: Vec<PathBuf>,
        /// As they were at this checkpoint
        #[arg(long, value_name = "CHECKPOINT", value_parser = clap::builder::NonEmptyStringValueParser::new())]
        to: Option<String>,
    },
    /// Write the changes in a container's staged directories to the host
    Apply {
        sandbox: String,
        /// Only what lies under these, as the container names them
        #[arg(value_name = "PATH", value_parser = path)]
        paths: Vec<PathBuf>,
        /// Also replace what the host has changed meanwhile
        #[arg(long)]
        force: bool,
    },
    /// Discard all that a sandbox has written, staged changes too, and start its command afresh
    Reset { sandbox: String },
}

pub fn path(text: &str) -> Result<PathBuf, String> {
    container_path(text)
}

pub async fn perform(verb: Verb, at: Place<'_>) -> Result<ExitCode> {
    crate::system::require_root()?;
    match verb {
        Verb::Diff { sandbox, paths, since, patch } => {
            diff::run(&at, &sandbox, &paths, since, patch).await.with_context(|| format!("diff {sandbox}"))
        }
        Verb::Undo { sandbox, paths, to } => {
            undo::run(&at, &sandbox, &paths, to).await.with_context(|| format!("undo {sandbox}"))
        }
        Verb::Apply { sandbox, paths, force } => {
            apply::run(&at, &sandbox, &paths, force).await.with_context(|| format!("apply {sandbox}"))
        }
        Verb::Reset { sandbox } => {
            let finder = Finder::new(at.node, at.namespace);
            let reset = async { answer(finder.connect(&sandbox).await?.client.reset(ResetRequest {}).await) };
            reset.await.map(drop).with_context(|| format!("reset {sandbox}"))
        }
    }?;
    Ok(ExitCode::SUCCESS)
}
