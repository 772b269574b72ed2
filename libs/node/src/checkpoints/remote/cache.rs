//! What this host keeps only so that it need not be fetched again: the chunks of unfinished pulls, and the checkpoints that were
//! fetched for clones. `remote.cache_size` bounds both together.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use smolder_config::Config;
use smolder_store::layout::store::PULLS;
use smolder_store::{create_locked, ignore_not_found};
use smolder_vm_snapshot::Name;

use crate::checkpoints::store::Store;
use crate::error::Result;

/// The file whose lock lets one process at a time fetch all of a checkpoint.
const TURN: &str = "turn";

/// The directory of one checkpoint's chunks. Any number of processes can have it open, and it is not removed meanwhile.
pub struct Chunks {
    dir: PathBuf,
    lock: File,
}

impl Chunks {
    pub fn open(config: &Config, namespace: &str, name: &Name) -> io::Result<Self> {
        Self::named(config, &format!("{namespace}+{}", name.to_dir_name()))
    }

    pub fn named(config: &Config, name: &str) -> io::Result<Self> {
        let dir = config.root.join(PULLS).join(name);
        let lock = create_locked(&dir, File::lock_shared)?;
        lock.set_modified(SystemTime::now())?;
        Ok(Self { dir, lock })
    }

    pub fn dir(&self) -> PathBuf {
        self.dir.clone()
    }

    /// Waits until no other process has the turn, which lasts until the result is dropped.
    pub fn wait_for_turn(&self) -> io::Result<File> {
        let turn = File::create(self.dir.join(TURN))?;
        turn.lock().map(|()| turn)
    }

    /// Closes the directory, and removes it unless another process has it open.
    pub fn remove_unless_used(&self) -> io::Result<()> {
        self.lock.unlock()?;
        remove_unless_locked(&self.dir).map(drop)
    }
}

impl Drop for Chunks {
    /// A name that the bucket lacks must leave nothing behind.
    fn drop(&mut self) {
        if entries(&self.dir).all(|file| file.ends_with(TURN)) {
            let _ = self.remove_unless_used();
        }
    }
}

/// Removes the chunks that interrupted pulls and clones have fetched.
pub fn remove_unused_chunks(config: &Config) -> io::Result<()> {
    entries(&config.root.join(PULLS)).try_for_each(|dir| remove_unless_locked(&dir).map(drop))
}

/// Something that the cache can remove.
struct Entry {
    last_used: SystemTime,
    bytes: u64,
    kind: Kind,
}

enum Kind {
    Chunks(PathBuf),
    Checkpoint { namespace: String, name: Name },
}

/// Removes the least recently used entries until the cache takes at most `max_bytes`, and returns whether it then does. The
/// caller's own chunks do not count, and running clones have their own links to all that they need.
pub async fn shrink(config: &Config, own: &Chunks, max_bytes: u64) -> Result<bool> {
    let mut all = list(config, own)?;
    all.sort_by_key(|entry| entry.last_used);
    let mut bytes: u64 = all.iter().map(|entry| entry.bytes).sum();
    for entry in all {
        if bytes > max_bytes && remove(config, &entry.kind).await? {
            bytes -= entry.bytes;
        }
    }
    Ok(bytes <= max_bytes)
}

fn list(config: &Config, own: &Chunks) -> Result<Vec<Entry>> {
    let mut all = Vec::new();
    for dir in entries(&config.root.join(PULLS)).filter(|dir| *dir != own.dir) {
        let Ok(last_used) = dir.metadata().and_then(|metadata| metadata.modified()) else { continue };
        let bytes =
            entries(&dir).filter_map(|file| file.metadata().ok()).map(|file| file.blocks() * 512).sum();
        all.push(Entry { last_used, bytes, kind: Kind::Chunks(dir) });
    }
    for dir in entries(&config.checkpoints()) {
        let namespace = dir.file_name().unwrap_or_default().to_string_lossy();
        let checkpoints = Store::open(config, &namespace)?.checkpoints;
        // A pager that is ended with its clone leaves a temporary checkpoint.
        checkpoints.remove_abandoned()?;
        for (name, last_used) in checkpoints.cached()? {
            let bytes = checkpoints.disk_usage(&name, &mut Default::default())?;
            all.push(Entry {
                last_used,
                bytes,
                kind: Kind::Checkpoint { namespace: namespace.to_string(), name },
            });
        }
    }
    Ok(all)
}

/// Returns whether the entry is gone.
async fn remove(config: &Config, entry: &Kind) -> Result<bool> {
    match entry {
        Kind::Chunks(dir) => Ok(remove_unless_locked(dir)?),
        Kind::Checkpoint { namespace, name } => {
            remove_checkpoint(&Store::open(config, namespace)?, name).await.map(|()| true)
        }
    }
}

/// Removes a checkpoint if it is only in the cache.
pub async fn remove_checkpoint(store: &Store, name: &Name) -> Result<()> {
    ignore_not_found(store.checkpoints.remove_if_cached(name))?;
    store.release_images().await
}

fn remove_unless_locked(dir: &Path) -> io::Result<bool> {
    let Ok(lock) = File::open(dir) else { return Ok(true) };
    let is_same = |locked: fs::Metadata| dir.metadata().is_ok_and(|present| present.ino() == locked.ino());
    if lock.try_lock().is_err() || !is_same(lock.metadata()?) {
        return Ok(false);
    }
    ignore_not_found(fs::remove_dir_all(dir)).map(|()| true)
}

fn entries(dir: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path())
}
