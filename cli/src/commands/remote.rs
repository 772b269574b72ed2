//! The commands for the checkpoints in the bucket.

use std::process::ExitCode;

use anyhow::{Context, Result};
use serde_json::json;
use smolder_node::checkpoints::remote::{Remote, Summary};
use smolder_node::{Error, Namespace};
use tokio::signal::unix::{SignalKind, signal};

use super::checkpoints::progress;
use crate::output::{Output, warn};
use crate::table;

/// A lock that an interrupted command has left lasts for five minutes.
const BUSY: &str = "a push or a prune is under way, or was interrupted in the last five minutes";

pub async fn push(namespace: &Namespace<'_>, name: &str, output: Output) -> Result<()> {
    let work = async { Remote::open(namespace)?.push(name, progress("pushed")).await };
    let pushed = work.await.with_context(|| format!("cannot push {name}"))?;
    let size = table::bytes(pushed.sent_bytes);
    output.lines(&pushed, [format!("sent {} of {} chunks, {size}", pushed.sent_chunks, pushed.chunks)])
}

pub async fn pull(
    namespace: &Namespace<'_>,
    name: &str,
    local_name: &str,
    any_kernel: bool,
    output: Output,
) -> Result<()> {
    let work =
        async { Remote::open(namespace)?.pull(name, local_name, any_kernel, progress("pulled")).await };
    let local_name = work.await.with_context(|| format!("cannot pull {name}"))?;
    output.lines(&json!({"name": local_name}), [&local_name])
}

pub async fn log(namespace: &Namespace<'_>, output: Output) -> Result<ExitCode> {
    let (summaries, errors) = Remote::open(namespace)?.list().await?;
    output.render(&summaries, || render(&summaries))?;
    Ok(output.errors(errors))
}

pub async fn forget(namespace: &Namespace<'_>, names: &[String], output: Output) -> Result<ExitCode> {
    let remote = Remote::open(namespace)?;
    let mut errors = Vec::new();
    for name in names {
        errors.extend(remote.forget(name).await.err());
    }
    if errors.len() < names.len() {
        let cause = match remote.collect(names, catch_interrupt()?).await {
            Ok(collected) => collected.is_none().then(|| BUSY.to_owned()),
            Err(error) => Some(error.to_string()),
        };
        warn(cause.map(|cause| format!("no space was freed: {cause}; run `smolder prune --remote` later")));
    }
    Ok(output.errors(errors))
}

pub async fn prune(namespace: &Namespace<'_>, output: Output) -> Result<()> {
    let collected = Remote::open(namespace)?
        .collect(&[], catch_interrupt()?)
        .await?
        .ok_or_else(|| Error::Unavailable(BUSY.into()))?;
    output.lines(
        &collected,
        [format!("deleted {} chunks, {}", collected.chunks, table::bytes(collected.bytes))],
    )
}

/// Returns a function that tells whether SIGINT or SIGTERM has come. Without this handler, the signal would end a prune before
/// the prune had removed its lock.
fn catch_interrupt() -> Result<impl Fn() -> bool> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let caught = tokio::spawn(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    });
    Ok(move || caught.is_finished())
}

fn render(summaries: &[Summary]) -> Result<String> {
    let rows = summaries.iter().map(|summary| {
        let baked = if summary.baked { " (baked)" } else { "" };
        [
            format!("{}{baked}", summary.name),
            table::date(summary.created_unix_millis),
            format!("{:.12}", summary.sandbox),
            summary.image.clone(),
        ]
        .map(Some)
    });
    table::with_titles(["CHECKPOINT", "CREATED", "SANDBOX", "IMAGE"], rows)
}
