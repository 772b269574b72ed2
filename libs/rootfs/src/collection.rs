//! Removes what was kept for containers and images that have been removed.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};
use smolder_config::Config;
use smolder_store::layout::converted;
use smolder_store::lock_dir;
use smolder_store::reserve::Reserve;

use crate::container::{self, ConvertedRoot, Owner, Record};
use crate::error::Result;
use crate::images::{Images, Keep, entries};
use crate::origin::Origin;
use crate::write_back::Written;

/// A removal has several steps, and containerd removes many directories at once. One collection serves them all.
const SETTLING_TIME: Duration = Duration::from_millis(200);

/// Removes the directories of containers that are gone, and the layers and images that nothing can use again.
///
/// Unless `waits` is set, this does nothing while a conversion or another collection is under way.
pub fn collect(config: &Config, waits: bool) -> io::Result<()> {
    collect_keeping(config, waits, Keep::AllUsable)
}

/// If the disk is too full for new work, removes the conversions that no container uses. Kubelet would not make room by removing
/// images, if Smolder's `root` is on a filesystem that kubelet does not watch.
pub(crate) fn make_room(config: &Config) -> io::Result<()> {
    if Reserve::new(config).check_free_space().is_ok() {
        Ok(())
    } else {
        collect_keeping(config, false, Keep::OnlyUsed)
    }
}

fn collect_keeping(config: &Config, waits: bool, keep: Keep) -> io::Result<()> {
    if !config.root.join(converted::CONTAINERS).exists() {
        return Ok(());
    }
    let lock = std::fs::File::open(config.root.join(converted::ALL))?;
    if waits {
        lock.lock()?;
    } else if lock.try_lock().is_err() {
        return Ok(());
    }
    collect_locked(config, &Images::with_lock(config, lock), keep).map(drop)
}

/// Finishes the write-back of each stopped container whose task could not do it, as after a power cut or on a full disk.
/// Returns a message for each container whose files on the host are still out of date. With `allows_stale`, other programs may read
/// those files from now on.
pub fn write_back_stopped(config: &Config, allows_stale: bool) -> io::Result<Vec<String>> {
    let write_back = |dir: &Path, record: &Record| -> Result<()> {
        if Written::load(dir)?.is_current()? {
            return Ok(record.unblock_readers()?);
        }
        ConvertedRoot::open_stopped(config, dir)?.map_or(Ok(()), |root| root.write_back_without_task())
    };
    let mut failures = Vec::new();
    for (dir, record) in Record::list(config)? {
        let Err(error) = write_back(&dir, &record) else { continue };
        if allows_stale {
            record.unblock_readers()?;
        }
        let Owner { name, id, .. } = record.owner;
        failures.push(format!(
            "the host's copy of the files of {:?} is out of date: {error}; Smolder's copy is in {}",
            name.unwrap_or(id),
            dir.display()
        ));
    }
    Ok(failures)
}

/// Collects whenever a directory that something was made from is removed. Returns only if that has become impossible.
pub fn collect_on_every_removal(config: &Config) -> io::Result<Infallible> {
    drop(Images::open(config)?);
    let events = Inotify::init(InitFlags::IN_CLOEXEC)?;
    // A new container brings new origins. The collection waits for the cache's lock, and so finds their records.
    events.add_watch(&config.root.join(converted::CONTAINERS), AddWatchFlags::IN_CREATE)?;
    let mut watched = BTreeSet::new();
    loop {
        let lock = lock_dir(&config.root.join(converted::ALL))?;
        let origins = collect_locked(config, &Images::with_lock(config, lock), Keep::AllUsable)
            .unwrap_or_else(|error| {
                tracing::warn!(%error, "cannot remove unused converted images");
                Vec::new()
            });
        let earlier = std::mem::take(&mut watched);
        let flags = AddWatchFlags::IN_DELETE | AddWatchFlags::IN_MOVED_FROM;
        watched
            .extend(origins.iter().flat_map(parents_of).filter_map(|dir| events.add_watch(&dir, flags).ok()));
        for &watch in earlier.difference(&watched) {
            let _ = events.rm_watch(watch);
        }
        // An origin may have been removed before its watch was in place.
        if watched.is_subset(&earlier) {
            events.read_events()?;
            std::thread::sleep(SETTLING_TIME);
        }
    }
}

/// Returns the directories to watch for the removal of `origin`. A snapshotter may begin by renaming its parent.
fn parents_of(origin: &Origin) -> Vec<PathBuf> {
    origin.path().ancestors().skip(1).take(2).map(Path::to_owned).collect()
}

/// Returns the origins of what remains. A container's directory that cannot be judged is kept, and so is every image then.
fn collect_locked(config: &Config, images: &Images, keep: Keep) -> io::Result<Vec<Origin>> {
    let mut origins = Vec::new();
    let mut used_images = BTreeSet::new();
    for (_, dir) in entries(&config.root.join(converted::CONTAINERS))? {
        let lock = container::lock(&dir)?;
        let record = Record::read(&dir).map_err(|error| io::Error::other(format!("{dir:?}: {error}")))?;
        match record {
            Some(record) if lock.is_none() || !record.is_obsolete(&dir).unwrap_or(false) => {
                origins.extend(record.origin);
                used_images.insert(record.image);
            }
            _ => container::remove(&dir)?,
        }
    }
    origins.extend(images.collect(&used_images, keep)?);
    Ok(origins)
}
