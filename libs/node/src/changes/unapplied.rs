//! Counts the changes in sandboxes' staged directories that are not on the host yet.
//!
//! A guest that runs is asked. For a sleeping one, the changes that it saved when it fell asleep are read.

use std::path::Path;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use smolder_changes::{ChangeKind, is_git_index};
use smolder_config::Config;
use smolder_store::StorageConfig;

use super::read::{Query, read_saved, read_trees};
use super::review::{Scope, load_baseline, review};
use super::tree::Tree;
use crate::containers::{self, KnownContainer};
use crate::error::{Error, Result};
use crate::key::Key;
use crate::namespace::{Namespace, Target};
use crate::node::{Freshness, Node};
use crate::sandbox::{Sandbox, State};
use crate::spec;

/// How long a listing waits for one guest.
const READ_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_CONCURRENT_READS: usize = 16;
const QUERY: Query =
    Query { paths: &[], checkpoint: None, max_file_bytes: 0, only_staged: true, freeze: false };

/// Fills in `unapplied` for each sandbox that has staged directories. It stays `None` if the changes cannot be read,
/// since one sandbox must not fail a listing.
pub async fn count_unapplied(node: &Node, sandboxes: &mut [Sandbox]) {
    let suspended = node.suspended(None).unwrap_or_default();
    let fill = async |sandbox: &mut Sandbox| {
        let snapshot_dir = suspended.get(&sandbox.key).map(|dir| dir.as_path());
        if sandbox.state == State::Stored {
            let storage = snapshot_dir.and_then(|dir| StorageConfig::load(dir).ok());
            let paths = storage
                .iter()
                .flat_map(|storage| &storage.staged)
                .map(|staged| staged.path.to_string_lossy());
            sandbox.stats.staged =
                Some(paths.map(Into::into).collect::<Vec<_>>()).filter(|paths| !paths.is_empty());
        }
        if sandbox.has_staged_dirs() {
            let trees = tokio::time::timeout(READ_TIMEOUT, read(node, sandbox, snapshot_dir)).await;
            let count = trees.ok().and_then(|trees| count(&trees.ok()?).ok());
            // Nothing says whether a stored sandbox saved its files when it fell asleep.
            sandbox.stats.unapplied = count.filter(|&count| count > 0 || sandbox.state != State::Stored);
        }
    };
    stream::iter(sandboxes).for_each_concurrent(MAX_CONCURRENT_READS, fill).await;
}

/// Lists the namespace's sandboxes that have, or may have, unapplied changes. That includes containers with no task.
pub async fn list_unapplied(namespace: &Namespace<'_>) -> Result<Vec<Sandbox>> {
    let mut sandboxes = namespace.sandboxes(Freshness::LastKnown).await?;
    for KnownContainer { key, name, spec, .. } in namespace.containers().await? {
        if sandboxes.iter().any(|sandbox| sandbox.key == key) {
            continue;
        }
        let staged = spec::annotations(&spec).filter(|(key, _)| key == "smolder.staged");
        let paths = staged.flat_map(|(_, paths)| paths.split([':', ','])).map(str::trim);
        let mut sandbox = Sandbox::without_task(key, name);
        sandbox.stats.staged = Some(paths.filter(|path| !path.is_empty()).map(Into::into).collect());
        sandboxes.push(sandbox);
    }
    count_unapplied(namespace.node(), &mut sandboxes).await;
    sandboxes.retain(|sandbox| sandbox.has_staged_dirs() && sandbox.stats.unapplied != Some(0));
    sandboxes.sort_by(|a, b| a.key.cmp(&b.key));
    Ok(sandboxes)
}

/// Reads a sandbox's staged directories. `snapshot_dir` is where the sandbox is suspended, if it is.
async fn read(node: &Node, sandbox: &Sandbox, snapshot_dir: Option<&Path>) -> Result<Vec<Tree>> {
    let config = node.config();
    let unreadable = || Error::precondition("its changes cannot be read now");
    let is_saved = sandbox.state == State::Stored || sandbox.stats.upper_sync_millis.is_some();
    match sandbox.state {
        State::Created | State::Running => {
            let connection = node.connect(&sandbox.key).await?.ok_or_else(unreadable)?;
            read_trees(config, &mut Target::Live(connection), QUERY).await
        }
        State::Standby | State::Paused | State::Stored if is_saved => {
            let container = find_container(config, &sandbox.key).await?;
            read_saved(config, &container, snapshot_dir.ok_or_else(unreadable)?, QUERY)
        }
        State::Stopped => {
            let container = find_container(config, &sandbox.key).await?;
            read_trees(config, &mut Target::Stopped(Box::new(container)), QUERY).await
        }
        _ => Err(unreadable()),
    }
}

async fn find_container(config: &Config, key: &Key) -> Result<KnownContainer> {
    let container =
        containers::list(config, key.namespace.as_str()).await?.into_iter().find(|known| known.key == *key);
    container.ok_or_else(|| Error::NotFound("its container has been removed".into()))
}

/// git's index does not count, because its content has not been read, and `git status` alone rewrites it.
pub(super) fn count(trees: &[Tree]) -> Result<u64> {
    let reviews = review(trees, None, &load_baseline(trees)?, Scope::default())?;
    let changes = reviews.iter().flat_map(|review| &review.changes);
    Ok(changes.filter(|change| change.kind != ChangeKind::Same && !is_git_index(&change.path)).count() as u64)
}
