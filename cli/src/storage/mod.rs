//! The verbs for volumes, drives, gates, the upper's size and the images' digests.

mod drives;
mod gates;
mod verify;
mod volumes;

use std::io;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Subcommand;
use smolder_config::{Portion, StorageName};
use smolder_proto::control::ResizeRequest;
use smolder_store::Listed;

use crate::output;
use crate::sandboxes::{Finder, Place, answer};

#[derive(Subcommand)]
pub enum Verb {
    /// Change what a running sandbox may do with a path, or list its gates
    Gate(gates::Arguments),
    /// Durable ext4 volumes, each for one sandbox at a time
    #[command(subcommand)]
    Volume(volumes::Verb),
    /// Directories that many sandboxes have at once
    #[command(subcommand)]
    Drive(drives::Verb),
    /// Give a running sandbox's upper another size
    Resize {
        sandbox: String,
        /// Such as 2g, or 75% of its memory
        #[arg(long, value_name = "SIZE", value_parser = |text: &str| text.parse::<Portion>().map(|_| text.to_owned()))]
        upper: String,
    },
    /// Check every layer's blob and every image's disk against the digest that it was made with
    Verify {
        /// Record the digests of those that have none, as they are now
        #[arg(long)]
        record: bool,
    },
}

pub async fn perform(verb: Verb, at: Place<'_>) -> Result<ExitCode> {
    crate::system::require_root()?;
    let finder = Finder::new(at.node, at.namespace);
    match verb {
        Verb::Gate(arguments) => gates::run(&at, &finder, arguments).await.map(|()| ExitCode::SUCCESS),
        Verb::Volume(verb) => volumes::run(&at, &finder, verb).await,
        Verb::Drive(verb) => drives::run(&at, &finder, verb).await,
        Verb::Verify { record } => verify::run(&at, record),
        Verb::Resize { sandbox, upper } => {
            let resized = async {
                answer(finder.connect(&sandbox).await?.client.resize(ResizeRequest { upper }).await)
            };
            resized.await.map(|_| ExitCode::SUCCESS).with_context(|| format!("resize {sandbox}"))
        }
    }
}

/// One that fails stops no other.
fn each(names: &[StorageName], work: impl Fn(&StorageName) -> io::Result<()>) -> ExitCode {
    let failures = names.iter().filter_map(|name| work(name).err()).map(output::remark).count();
    ExitCode::from(u8::from(failures > 0))
}

/// One that cannot be read is named, and left out.
fn readable<T>(listed: Vec<Listed<T>>) -> Vec<(String, T)> {
    let read = |Listed { name, found }: Listed<T>| {
        found
            .inspect_err(|error| output::warn(format_args!("{name}: {error}")))
            .ok()
            .map(|found| (name.to_string(), found))
    };
    listed.into_iter().filter_map(read).collect()
}
