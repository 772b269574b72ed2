//! Moves a sleeping sandbox's memory to the bucket, and back.
//!
//! A container can be removed while it has no shim, and nothing then tells the bucket. So the file `offloaded/ID` under `root` says
//! which sandbox each ID is for, and [`discard_unused`] deletes what no sandbox names any more. That file is written before the
//! first chunk is sent, and stays locked until the sandbox names the ID.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use smolder_config::Config;
use smolder_remote::{Pull, Summary};
use smolder_store::layout::store::OFFLOADED;
use smolder_store::reserve::Reserve;
use smolder_store::{ignore_not_found, sync_dirs};
use smolder_vm_snapshot::archive::Sink;
use smolder_vm_snapshot::offload::{self, OwnPages};
use smolder_vm_snapshot::{SnapshotDir, random_id};

use super::cache::Chunks;
use super::{finish_pull, open_repository};
use crate::error::{Error, Result};

/// The name of the only manifest in a sleeper's repository.
const MANIFEST: &str = "memory";

#[derive(Serialize, Deserialize)]
#[serde(tag = "format", rename = "smolder-sleeper-1")]
struct Entry {
    namespace: String,
    /// The snapshot's directory, as a path from `root`.
    dir: PathBuf,
}

/// Does [`Job::Offload`](super::transfer::Job::Offload). It may be killed at any moment.
pub async fn offload(config: &Config, namespace: &str, dir: &Path) -> Result<()> {
    let snapshot = SnapshotDir(dir.into());
    let pages = std::sync::Arc::new(OwnPages::of(&snapshot)?);
    if pages.bytes() == 0 || offload::id(&snapshot)?.is_some() {
        return Ok(());
    }
    let id = random_id() + &random_id();
    let repository = open_repository(config, namespace)?.of_sleeper(&id);
    let _entry = write_entry(config, &id, namespace, dir)?;
    let source = {
        let pages = pages.clone();
        let id = id.clone();
        move |sink: &mut dyn Sink| pages.send(&id, sink)
    };
    smolder_remote::push(
        &repository,
        Summary { name: MANIFEST.into(), ..Summary::default() },
        source,
        |_, _| {},
    )
    .await?;
    Ok(pages.remove(&snapshot, &id)?)
}

/// Does [`Job::Fetch`](super::transfer::Job::Fetch).
pub async fn fetch(config: &Config, namespace: &str, dir: &Path) -> Result<()> {
    let snapshot = SnapshotDir(dir.into());
    let Some(id) = offload::id(&snapshot)? else { return Ok(()) };
    let chunks = Chunks::named(config, &id)?;
    let pull =
        Pull::start(&open_repository(config, namespace)?.of_sleeper(&id), MANIFEST, chunks.dir()).await?;
    finish_pull(config, &pull, |_, _| {}).await?;
    offload::restore(&snapshot, &id, pull.frame(), &Reserve::new(config))?;
    Ok(chunks.remove_unless_used()?)
}

/// Deletes the memory with this ID from the bucket, unless its sandbox needs it or is still sending it.
pub async fn discard(config: &Config, id: &str) -> Result<()> {
    let path = config.root.join(OFFLOADED).join(id);
    let file = match File::open(&path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        opened => opened?,
    };
    if file.try_lock().is_err() {
        return Ok(());
    }
    let Entry { namespace, dir } = serde_json::from_reader(&file)?;
    if offload::id(&SnapshotDir(config.root.join(dir)))?.as_deref() != Some(id) {
        open_repository(config, &namespace)?.of_sleeper(id).purge().await?;
        ignore_not_found(fs::remove_file(path))?;
    }
    Ok(())
}

/// Does [`discard`] for every ID, and returns the failures.
pub async fn discard_unused(config: &Config) -> Vec<Error> {
    let mut errors = Vec::new();
    for entry in fs::read_dir(config.root.join(OFFLOADED)).into_iter().flatten().flatten() {
        let id = entry.file_name().to_string_lossy().into_owned();
        // A temporary file's name begins with a dot.
        if !id.starts_with('.') {
            errors
                .extend(discard(config, &id).await.err().map(|error| error.context(format!("sleeper {id}"))));
        }
    }
    errors
}

/// Writes the entry for `id` durably, and returns it locked.
fn write_entry(config: &Config, id: &str, namespace: &str, dir: &Path) -> Result<File> {
    let entries = config.root.join(OFFLOADED);
    fs::create_dir_all(&entries)?;
    let dir =
        dir.canonicalize()?.strip_prefix(config.root.canonicalize()?).map_err(Error::precondition)?.into();
    let mut file = tempfile::NamedTempFile::new_in(&entries)?;
    file.as_file().lock()?;
    file.write_all(&serde_json::to_vec(&Entry { namespace: namespace.into(), dir })?)?;
    file.as_file().sync_all()?;
    let file = file.persist(entries.join(id)).map_err(|failure| failure.error)?;
    sync_dirs(&entries, 2)?;
    Ok(file)
}
