//! Moves a pod state of either kind between a node and the bucket.

use smolder_config::Config;
use smolder_remote::{Pull, Repository, Summary};
use smolder_vm_snapshot::archive::{FilesReader, Sink, send_files_state};
use smolder_vm_snapshot::{Checkpoint, StateDir};

use crate::checkpoints::remote::{self, fetch_rest, finish_pull, header_of, settings};
use crate::error::{Error, Result};

/// Stores the state of `dir` in a repository, as `id`.
pub async fn push(repository: &Repository, id: &str, dir: &StateDir) -> Result<()> {
    let state = dir.open()?;
    let Some(record) = dir.record()?.filter(|record| !record.has_guest) else {
        return remote::push(repository, id, state, dir.name(), |_, _| {}).await.map(drop);
    };
    let summary = Summary {
        name: id.into(),
        created_unix_millis: record.unix_millis,
        sandbox: record.sandbox,
        ..Summary::default()
    };
    let source = move |sink: &mut dyn Sink| send_files_state(&state, sink);
    Ok(smolder_remote::push(repository, summary, source, |_, _| {}).await.map(drop)?)
}

/// Fetches the rest of a state, and unpacks it into `temporary`. A state with a guest is refused first if it does not fit this node.
pub async fn fetch(config: &Config, pull: Pull, temporary: &Checkpoint) -> Result<()> {
    if let Some(reader) = FilesReader::from_frame(pull.frame())? {
        finish_pull(config, &pull, |_, _| {}).await?;
        return Ok(reader.unpack(temporary, config)?);
    }
    let mismatches = header_of(&pull)?.mismatches(config, None, settings(config)?.any_kernel)?;
    if !mismatches.is_empty() {
        return Err(Error::precondition(format_args!(
            "it does not fit this node: {}",
            mismatches.join("; ")
        )));
    }
    let reader = fetch_rest(config, pull, temporary, |_, _| {}).await?;
    Ok(reader.unpack(temporary, config, None, |_, _| {})?)
}
