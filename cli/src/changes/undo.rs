//! `smolder undo`.

use std::path::PathBuf;

use anyhow::{Result, bail};
use serde_json::json;
use smolder_changes::{ChangeKind, bytes_needed, restoring};
use smolder_proto::control::{self, Changes};
use tokio::sync::mpsc;

use super::diff::{shown, word};
use super::trees::{Subject, Wanted};
use crate::output::report;
use crate::sandboxes::{Place, answer};

pub async fn run(at: &Place<'_>, sandbox: &str, paths: &[PathBuf], to: Option<String>) -> Result<()> {
    let (mut subject, wanted) = (Subject::find(at, sandbox).await?, Wanted { paths, ..Wanted::default() });
    let earlier = match to {
        None => Vec::new(),
        checkpoint => {
            subject.read(at, &Wanted { checkpoint, largest_file: u64::MAX, ..wanted.clone() }).await?
        }
    };
    let trees = subject.read(at, &wanted).await?;
    let Subject::Live(mut connection) = subject else { bail!("it has stopped; start the container first") };
    // What is removed makes room for what is restored, so it goes first.
    let (mut work, mut later) = (Vec::new(), Vec::new());
    for tree in &trees {
        let changes = tree.changes(&earlier)?.into_iter().filter(|change| change.leads_to(&change.before));
        let (added, others): (Vec<_>, Vec<_>) =
            changes.partition(|change| change.verdict == ChangeKind::Added);
        work.push((tree, added));
        later.push((tree, others));
    }
    work.append(&mut later);
    work.retain(|(_, changes)| !changes.is_empty());

    let (sender, mut messages) = mpsc::channel(1);
    let send = async {
        let (sender, mut bytes) = (sender, bytes_needed(work.iter().flat_map(|(_, changes)| changes)));
        for (tree, changes) in &work {
            let told = control::Tree {
                path: tree.place.to_string_lossy().into(),
                bytes: std::mem::take(&mut bytes),
                ..Default::default()
            };
            let (mut message, mut rest) =
                (Changes { tree: Some(told), pieces: Vec::new() }, restoring(&tree.base, changes));
            loop {
                let is_last = message == Changes::default();
                // If the shim has stopped listening, it says why.
                if sender.send(message).await.is_err() || is_last {
                    break;
                }
                message = Changes { tree: None, pieces: smolder_upper::batch(&mut rest)? };
            }
        }
        anyhow::Ok(())
    };
    if !work.is_empty() {
        let messages = futures_util::stream::poll_fn(move |context| messages.poll_recv(context));
        let (mut written, mut send) =
            (std::pin::pin!(connection.client.write_changes(messages)), std::pin::pin!(send));
        tokio::select! {
            written = &mut written => answer(written)?,
            sent = &mut send => sent.and(answer(written.await))?,
        };
    }
    let undone = work.iter().flat_map(|(tree, changes)| {
        changes.iter().map(|change| (shown(&tree.name(&change.path)), change.verdict))
    });
    let objects: Vec<_> =
        undone.clone().map(|(path, verdict)| json!({"path": path, "change": word(verdict)})).collect();
    let line = |(path, verdict)| {
        format!("{} {path}", if verdict == ChangeKind::Added { "removed " } else { "restored" })
    };
    report(at.json, json!(objects), undone.map(line))
}
