//! `smolder df`, `forget` and `prune`.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use clap::Args;
use serde_json::json;
use smolder_config::Span;
use smolder_sparse::UsageCounter;
use smolder_store::layout::{snapshot, store};

use super::Store;
use crate::output::{self, report};
use crate::sandboxes::{Place, show};

#[derive(Args)]
pub struct Pruning {
    /// Every checkpoint in the namespace, named or not, and whatever has become of its container
    #[arg(long)]
    all: bool,
    /// Only those of at least this age, such as 12h
    #[arg(long, value_name = "AGE")]
    older_than: Option<Span>,
    /// Only print their names
    #[arg(long)]
    dry_run: bool,
}

/// The space that the files under `folder` add. Images are mounted there, and files come and go meanwhile.
fn weigh(folder: &Path, device: u64, tally: &mut UsageCounter) -> io::Result<u64> {
    let (mut bytes, mut folders) = (0, vec![folder.to_owned()]);
    while let Some(folder) = folders.pop() {
        for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
            let Some(status) = entry.metadata().ok().filter(|status| status.dev() == device) else {
                continue;
            };
            if status.is_dir() {
                folders.push(entry.path());
            } else if status.is_file() {
                let file = File::options()
                    .read(true)
                    .custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK)
                    .open(entry.path());
                bytes += file.map_or(Ok(0), |file| tally.add(&file))?;
            }
        }
    }
    Ok(bytes)
}

pub fn df(at: &Place) -> Result<()> {
    crate::system::require_root()?;
    let root = &at.config.root;
    let disk = rustix::fs::statvfs(root).with_context(|| format!("cannot open {}", root.display()))?;
    let (device, mut tally) = (root.metadata()?.dev(), UsageCounter::default());
    let mut weigh = |folders: &[PathBuf]| {
        folders.iter().map(|folder| weigh(folder, device, &mut tally)).sum::<io::Result<u64>>()
    };
    // A block that several share counts for the first. In this order the checkpoints' are those that their limit counts.
    let images = weigh(&[root.join(store::BLOBS), root.join(store::IMAGES)])?;
    let checkpoints = weigh(&[at.config.checkpoints()])?;
    let templates = weigh(&[root.join("templates")])?;
    let volumes = weigh(&[at.config.volumes()])?;
    let containers = weigh(&[root.join(snapshot::ALL)])?;
    let (limit, free) = (at.config.limits.checkpoints.map(|limit| limit.0), disk.f_bavail * disk.f_frsize);
    if at.json {
        return output::print_json(&json!({
            "image_bytes": images, "checkpoint_bytes": checkpoints, "checkpoint_limit_bytes": limit,
            "template_bytes": templates, "volume_bytes": volumes, "container_bytes": containers, "free_bytes": free,
        }));
    }
    let rows = [
        ("Images", images, None),
        ("Checkpoints", checkpoints, limit),
        ("Boot templates", templates, None),
        ("Volumes", volumes, None),
        ("Containers", containers, None),
        ("Free", free, None),
    ];
    let rows = rows
        .map(|(kind, bytes, limit)| [Some(kind.into()), Some(show::bytes(bytes)), limit.map(show::bytes)]);
    output::print(&show::titled(["KIND", "SIZE", "LIMIT"], rows)?)
}

/// One that fails stops no other.
pub async fn forget(at: &Place<'_>, names: &[String]) -> Result<ExitCode> {
    let (mut status, mut stores) = (ExitCode::SUCCESS, [None, None]);
    for typed in names {
        let forgotten = Store::holding(at, typed).and_then(|(store, name)| {
            stores[usize::from(name.kubernetes.is_some())]
                .insert(store)
                .shelf
                .remove(&name)
                .map_err(Into::into)
        });
        if let Err(error) = forgotten {
            output::remark(error);
            status = ExitCode::FAILURE;
        }
    }
    for store in stores.iter().flatten() {
        store.release_images().await?;
    }
    Ok(status)
}

pub async fn prune(at: &Place<'_>, pruning: &Pruning) -> Result<()> {
    let (store, mut pruned) = (Store::of(at, at.namespace.as_str())?, Vec::new());
    let now = SystemTime::UNIX_EPOCH.elapsed()?;
    for (name, record) in store.shelf.list()? {
        let origin = record.map(|record| record.origin).unwrap_or_default();
        let age = now.saturating_sub(Duration::from_millis(origin.unix_millis));
        if pruning.older_than.is_some_and(|least| age < least.0)
            || !(pruning.all
                || origin.is_unnamed && store.containerd.container(&origin.sandbox).await?.is_none())
        {
            continue;
        }
        match if pruning.dry_run { Ok(()) } else { store.shelf.remove(&name) } {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            forgotten => forgotten.map(|()| pruned.push(name.to_string()))?,
        }
    }
    if !pruning.dry_run {
        store.shelf.remove_abandoned()?;
        store.release_images().await?;
    }
    report(at.json, json!(pruned), &pruned)
}
