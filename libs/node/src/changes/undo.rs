//! Puts paths of a running container back as they are in its image or were at a checkpoint.

use std::path::PathBuf;
use std::pin::pin;

use smolder_changes::{Change, ChangeKind, bytes_needed, undo_pieces};
use smolder_config::Config;
use smolder_proto::control::{self, Changes};
use tokio::sync::mpsc;

use super::apply::record_unchanged;
use super::read::{Query, read_from_shim, read_trees};
use super::tree::{ChangedPath, Tree};
use crate::control::Connection;
use crate::error::{Context, Error, Result};
use crate::namespace::{Namespace, Target};

/// Changes of one tree that are undone together.
struct Step<'a> {
    tree: &'a Tree,
    changes: Vec<Change<'a>>,
}

/// Undoes the changes under `paths` since the image, or since `checkpoint`. Returns the changes that were undone.
pub async fn undo(
    namespace: &Namespace<'_>,
    sandbox: &str,
    paths: &[PathBuf],
    checkpoint: Option<&str>,
) -> Result<Vec<ChangedPath>> {
    let config = namespace.config();
    let mut target = namespace.target(sandbox).await?;
    let query = Query { paths, ..Query::default() };
    let earlier = match checkpoint {
        None => Vec::new(),
        Some(_) => {
            read_trees(config, &mut target, Query { checkpoint, max_file_bytes: u64::MAX, ..query }).await?
        }
    };
    let trees = read_trees(config, &mut target, query).await?;
    let Target::Live(mut connection) = target else {
        return Err(Error::precondition("it has stopped; start the container first"));
    };
    let steps = plan(&trees, &earlier)?;
    if !steps.is_empty() {
        write_steps(&mut connection, &steps).await?;
    }
    if trees.iter().any(|tree| tree.baseline_path().is_some() && tree.has_selection()) {
        let released = release_restored(config, &mut connection, paths).await;
        released
            .context("the changes are undone, but their paths do not follow the host yet; run undo again")?;
    }
    let mut undone = Vec::new();
    for Step { tree, changes } in &steps {
        undone.extend(
            changes.iter().map(|change| ChangedPath::new(&tree.container_path(&change.path), change.kind)),
        );
    }
    Ok(undone)
}

/// Has the restored paths of the staged directories follow the host again, where they now equal the host's.
async fn release_restored(config: &Config, connection: &mut Connection<'_>, paths: &[PathBuf]) -> Result<()> {
    let trees =
        read_from_shim(config, connection, Query { paths, only_staged: true, ..Query::default() }).await?;
    record_unchanged(config, &trees)?;
    connection.release_applied().await
}

/// Orders the work so that all removals come first, because they make room for what is restored.
fn plan<'a>(trees: &'a [Tree], earlier: &'a [Tree]) -> Result<Vec<Step<'a>>> {
    let mut steps = Vec::new();
    let mut restorations = Vec::new();
    for tree in trees {
        let needed =
            tree.changes(earlier, false)?.into_iter().filter(|change| change.is_needed_for(&change.before));
        let (added, others) = needed.partition(|change| change.kind == ChangeKind::Added);
        steps.push(Step { tree, changes: added });
        restorations.push(Step { tree, changes: others });
    }
    steps.append(&mut restorations);
    steps.retain(|step| !step.changes.is_empty());
    Ok(steps)
}

async fn write_steps(connection: &mut Connection<'_>, steps: &[Step<'_>]) -> Result<()> {
    let (sender, mut receiver) = mpsc::channel(1);
    let messages = futures_util::stream::poll_fn(move |context| receiver.poll_recv(context));
    let mut call = pin!(connection.write_changes(messages));
    tokio::select! {
        written = &mut call => written,
        sent = send_steps(sender, steps) => sent.and(call.await),
    }
}

/// Sends each step as a header, batches of pieces, and an empty message that ends the step.
async fn send_steps(sender: mpsc::Sender<Changes>, steps: &[Step<'_>]) -> Result<()> {
    // Only the first header says how much room all the steps need.
    let mut bytes = bytes_needed(steps.iter().flat_map(|step| &step.changes));
    for Step { tree, changes } in steps {
        let header = control::Tree {
            path: tree.mount_path().to_string_lossy().into(),
            bytes: std::mem::take(&mut bytes),
            ..Default::default()
        };
        let mut message = Changes { tree: Some(header), pieces: Vec::new() };
        let mut pieces = undo_pieces(tree.base(), changes);
        loop {
            let is_last = message == Changes::default();
            // If the shim has stopped listening, its response says why.
            if sender.send(message).await.is_err() || is_last {
                break;
            }
            message = Changes { tree: None, pieces: smolder_upper::batch(&mut pieces)? };
        }
    }
    Ok(())
}
