//! The store of snapshots, and of the blobs and images behind them.
//!
//! containerd calls Commit and Update inside its metadata transaction, so the lock on the [`Index`] is held
//! only to change a record. Slow work, such as making a blob or a disk or deleting a tree, happens outside
//! that lock, under a lock for the one snapshot, blob or image that the work concerns.
//!
//! A record is saved before it is acted on, and everything else is rebuilt from the records. After a crash or
//! a reboot, [`Store::open`] is therefore the whole recovery.

mod blobs;
mod commit;
mod error;
mod images;
mod index;
mod keyed_mutex;
mod labels;
mod layout;
mod mounts;
mod record;
mod saved_upper;
mod scan;
#[cfg(test)]
mod tests;

use std::fs;
use std::io::{ErrorKind, Read};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Instant, SystemTime};

use smolder_config::{Compression, Config, Size};
use smolder_erofs::Limits;
use smolder_store::layout::snapshot;
use smolder_store::mount as host_mount;
use smolder_store::reserve::Reserve;

use self::blobs::{Blobs, NewBlob};
pub use self::error::Error;
use self::error::{Context, Result};
use self::images::{Images, Retain};
use self::index::Index;
use self::keyed_mutex::KeyedMutex;
use self::layout::Layout;
pub use self::mounts::{Mount, Usage};
use self::record::Layer;
pub use self::record::{Labels, Record, State};
use self::scan::{Pins, Scan};
use crate::unpack::{self, Unpacked};

/// How often the removal of a snapshot's directory is repeated because a file was added to it meanwhile.
const MAX_REMOVAL_RETRIES: u32 = 32;

/// All snapshots under one root directory. Every method may block.
pub struct Store {
    layout: Layout,
    limits: Limits,
    max_tmpfs_size: Size,
    reserve: Reserve,
    index: Mutex<Index>,
    /// Serializes the slow work on each snapshot's directory, by the snapshot's ID.
    snapshot_locks: KeyedMutex<u64>,
    blobs: Blobs,
    images: Images,
    pins: Pins,
    /// Keeps a second snapshotter out of the root directory.
    compression: Compression,
    _root_lock: layout::RootLock,
}

/// How long the disk of an image stays after no snapshot mounts the image any more.
#[derive(Clone, Copy, PartialEq)]
enum KeepDisk {
    /// The disk stays as long as a committed snapshot stands for the image.
    WhileCommitted,
    /// The disk is removed together with its mount.
    WhileMounted,
}

impl Store {
    /// Opens the store, removes what a crash left behind, and restores the mounts that a reboot took away.
    ///
    /// A fault in one snapshot, blob or image is logged and does not keep the others from being served.
    pub fn open(config: &Config) -> Result<Arc<Self>> {
        let layout = Layout::new(&config.root);
        let root_lock = layout.create_and_lock()?;
        let Scan { index, pins, leftovers } = scan::scan(&layout)?;
        let limits = Limits { layer_bytes: config.limits.layer_size.0, entries: config.limits.image_entries };
        let store = Arc::new(Self {
            limits,
            max_tmpfs_size: config.limits.host_upper_size,
            reserve: Reserve::new(config),
            index: Mutex::new(index),
            snapshot_locks: KeyedMutex::default(),
            blobs: Blobs::new(layout.clone(), config.verify),
            images: Images::new(layout.clone(), limits),
            layout,
            pins,
            compression: config.compression,
            _root_lock: root_lock,
        });
        store.collect_garbage(&leftovers)?;
        for record in store.list() {
            if let Err(error) = store.recover(&record) {
                // If a mount failed, the next request for this snapshot's mounts tries again.
                tracing::warn!(key = record.key, %error, "cannot recover a snapshot");
            }
        }
        Ok(store)
    }

    /// Removes the temporary files, the `leftovers` of snapshots, and the blobs and images that nothing uses.
    fn collect_garbage(&self, leftovers: &[PathBuf]) -> Result<()> {
        let log_failure = |removal: Result<()>| {
            if let Err(error) = removal {
                tracing::warn!(%error, "cannot remove an unused file");
            }
        };
        for temporary in layout::list(&self.layout.temporary_dir())? {
            log_failure(layout::delete(&temporary));
        }
        for dir in leftovers {
            log_failure(delete_snapshot_dir(dir));
        }
        for blob in layout::list(&self.layout.blobs_dir())? {
            log_failure(self.release_blob(&blob));
        }
        for dir in layout::list(&self.layout.images_dir())? {
            let name = dir.file_name().unwrap_or_default().to_string_lossy();
            log_failure(self.release_image(&name, KeepDisk::WhileCommitted));
        }
        Ok(())
    }

    /// Makes a snapshot's directory and mounts agree with its record.
    fn recover(self: &Arc<Self>, record: &Record) -> Result<()> {
        match record.state {
            State::Committing => {
                self.commit_upper_in_background(record.key.clone());
                Ok(())
            }
            State::Committed(_) => self.delete_uppers(record.id),
            State::View | State::Active(_) | State::Unpacking(_) => self.mount(&record.key).map(drop),
        }
    }

    fn index(&self) -> MutexGuard<'_, Index> {
        self.index.lock().expect("nothing panics under this lock")
    }

    /// Saves `record` durably, and then puts it in the index.
    fn save(&self, index: &mut Index, record: Record) -> Result<()> {
        self.layout.save_record(&record)?;
        index.insert(record);
        Ok(())
    }

    /// Returns the record of the snapshot `key`.
    pub fn stat(&self, key: &str) -> Result<Record> {
        self.index().get(key).cloned()
    }

    /// Returns the records of all snapshots, in no particular order.
    pub fn list(&self) -> Vec<Record> {
        self.index().records().cloned().collect()
    }

    /// Creates a writable snapshot on top of `parent`, and returns its mount.
    pub fn prepare(&self, key: &str, parent: Option<&str>, labels: Labels) -> Result<Mount> {
        let state = if is_unpack_key(key) {
            State::Unpacking(None)
        } else {
            State::Active(labels::requested_tmpfs(&labels, self.max_tmpfs_size)?)
        };
        self.create(key, parent, state, labels)
    }

    /// Creates a read-only snapshot that shows `parent`, and returns its mount.
    pub fn view(&self, key: &str, parent: Option<&str>, labels: Labels) -> Result<Mount> {
        self.create(key, parent, State::View, labels)
    }

    fn create(&self, key: &str, parent: Option<&str>, state: State, labels: Labels) -> Result<Mount> {
        if let Some(parent) = parent {
            self.commit_upper(parent)?;
        }
        self.create_record(key, parent, state, labels)?;
        self.mount(key).or_else(|error| self.remove(key).and(Err(error)))
    }

    fn create_record(&self, key: &str, parent: Option<&str>, state: State, labels: Labels) -> Result<()> {
        let mut index = self.index();
        index.require_vacant(key)?;
        let parent = parent.map(|parent| index.get(parent)?.as_parent()).transpose()?;
        let id = self.create_snapshot_dir(&mut index)?;
        let now = SystemTime::now();
        let record = Record { id, key: key.into(), parent, state, labels, created: now, updated: now };
        let saved =
            self.layout.save_record(&record).and_then(|()| layout::sync(&self.layout.snapshots_dir()));
        if let Err(error) = saved {
            layout::delete(&self.layout.snapshot_dir(id))?;
            return Err(error);
        }
        index.insert(record);
        Ok(())
    }

    /// Creates the directory of a new snapshot, and returns the snapshot's ID.
    fn create_snapshot_dir(&self, index: &mut Index) -> Result<u64> {
        loop {
            let id = index.next_id();
            let dir = self.layout.snapshot_dir(id);
            match fs::create_dir(&dir) {
                // The number belongs to a snapshot whose record is unreadable, or to a stray file.
                Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
                created => return created.context("create", &dir).map(|()| id),
            }
        }
    }

    /// Returns a snapshot's mount, which shows everything that the snapshot's guest has written so far.
    pub fn current_mount(&self, key: &str) -> Result<Mount> {
        let dir = self.layout.snapshot_dir(self.stat(key)?.id);
        let is_current = saved_upper::refresh(&dir)?;
        let mut mount = self.mount(key)?;
        if let Mount::Overlay { saved, .. } = &mut mount
            && !is_current
        {
            *saved = Some(saved_upper::stale_placeholder(&dir)?);
        }
        Ok(mount)
    }

    /// Returns a snapshot's mount, and first creates whatever the mount needs and does not have. A crash or a
    /// reboot may have taken any of that away.
    fn mount(&self, key: &str) -> Result<Mount> {
        let id = self.stat(key)?.id;
        let _lock = self.snapshot_locks.lock(id);
        let record = self.stat(key)?;
        if record.is_committed() {
            return Err(Error::WrongState(key.into(), "is committed, and has no mounts"));
        }
        if let Some(image) = record.mounted_image() {
            self.images.mount(image, &self.blobs, || self.ancestor_blobs(&record))?;
        }
        mounts::prepare(&self.layout, &record)
    }

    /// Returns the paths of the blobs of a snapshot's ancestors, lowest first.
    fn ancestor_blobs(&self, record: &Record) -> Result<Vec<PathBuf>> {
        let index = self.index();
        let layers = index.ancestor_layers(record)?;
        Ok(layers.iter().map(|layer| self.layout.blob(&layer.blob)).collect())
    }

    /// Returns the key of the snapshot that was prepared for an unpack and has `upper` as its upper
    /// directory.
    pub fn find_unpack_target(&self, upper: &Path) -> Option<String> {
        let index = self.index();
        let target = index
            .records()
            .filter(|record| matches!(record.state, State::Unpacking(_)))
            .find(|record| self.layout.upper_dir(record.id) == upper)?;
        Some(target.key.clone())
    }

    /// Converts a tar stream, compressed or not, to a blob, and makes that blob the layer of snapshot `key`.
    pub fn apply(&self, key: &str, layer: impl Read) -> Result<Unpacked> {
        let started = Instant::now();
        self.reserve.check_free_space().map_err(Error::NoRoom)?;
        let file = self.layout.create_temporary()?;
        let unpacked = unpack::unpack(layer, file.as_file(), self.limits).map_err(Error::Layer)?;
        if unpacked.summary.has_lower_links {
            let mut chain = self.blobs.open(&self.ancestor_blobs(&self.stat(key)?)?)?;
            chain.push(file.reopen().context("open", file.path())?);
            smolder_erofs::confined::check_chain(chain, self.limits).map_err(Error::Layer)?;
        }
        smolder_store::Seal::note_data(file.as_file(), unpacked.data_digest);
        let blob = NewBlob {
            name: format!("tar-{}", unpacked.diff_id),
            file,
            digest: unpacked.blob_digest,
            inodes: unpacked.summary.inodes,
        };
        self.attach_blob(key, blob, |state, layer| match state {
            State::Unpacking(None) => Some(State::Unpacking(Some(layer))),
            _ => None,
        })?;
        tracing::info!(key, bytes = unpacked.tar_bytes, duration = ?started.elapsed(), "unpacked a layer");
        Ok(unpacked)
    }

    /// Returns `blob` in the form that the configuration asks for. A compressed blob has another name, and so has each image that
    /// includes it, because a guest can run only on the very disk that it has mounted.
    fn compress(&self, blob: NewBlob) -> Result<NewBlob> {
        if self.compression == Compression::None {
            return Ok(blob);
        }
        smolder_store::kernel::check_compression().map_err(Error::Layer)?;
        let file = self.layout.create_temporary()?;
        smolder_erofs::confined::compress_blob(blob.file.as_file(), file.as_file(), self.limits)
            .map_err(Error::Layer)?;
        Ok(NewBlob {
            name: format!("{}-lz4", blob.name),
            digest: layout::digest(&file)?,
            file,
            inodes: blob.inodes,
        })
    }

    /// Stores `blob`, and moves snapshot `key` to the state that `next_state` makes from its present state
    /// and its new layer. `next_state` returns `None` if the snapshot cannot take a layer.
    fn attach_blob(
        &self,
        key: &str,
        blob: NewBlob,
        next_state: impl FnOnce(&State, Layer) -> Option<State>,
    ) -> Result<()> {
        let blob = self.compress(blob)?;
        let path = self.layout.blob(&blob.name);
        let attached = self.blobs.insert(blob, |layer| {
            let mut index = self.index();
            let record = index.get(key)?.clone();
            let Some(state) = next_state(&record.state, layer) else {
                return Err(Error::WrongState(key.into(), "already has a layer"));
            };
            self.save(&mut index, Record { state, ..record })
        });
        attached.or_else(|error| self.release_blob(&path).and(Err(error)))
    }

    /// Commits the active snapshot `key` under the new key `name`.
    ///
    /// This returns at once. If the snapshot has an upper, that upper becomes a blob in the background, and
    /// any call that needs the blob waits for it.
    pub fn commit(self: &Arc<Self>, name: &str, key: &str, labels: Labels) -> Result<()> {
        let mut index = self.index();
        let active = index.get(key)?;
        let state = match &active.state {
            State::Unpacking(Some(layer)) => State::Committed(layer.clone()),
            State::Unpacking(None) | State::Active(_) => State::Committing,
            _ => return Err(Error::WrongState(key.into(), "is not active")),
        };
        index.require_vacant(name)?;
        let has_upper = state == State::Committing;
        let now = SystemTime::now();
        let record = Record { key: name.into(), state, labels, created: now, updated: now, ..active.clone() };
        self.save(&mut index, record)?;
        index.remove(key);
        if has_upper {
            self.commit_upper_in_background(name.into());
        }
        Ok(())
    }

    fn commit_upper_in_background(self: &Arc<Self>, key: String) {
        let store = Arc::clone(self);
        std::thread::spawn(move || match store.commit_upper(&key) {
            Ok(()) | Err(Error::NotFound(_)) => {}
            // The upper stays, so the next call that needs the layer tries again and returns the error.
            Err(error) => tracing::warn!(key, %error, "cannot make a layer from a committed snapshot"),
        });
    }

    /// Converts a committed snapshot's upper to a blob, or waits for the thread that is converting it.
    fn commit_upper(&self, key: &str) -> Result<()> {
        let record = self.stat(key)?;
        if record.state != State::Committing {
            return Ok(());
        }
        let _lock = self.snapshot_locks.lock(record.id);
        if self.stat(key)?.state != State::Committing {
            return Ok(());
        }
        let started = Instant::now();
        let blob = self.blob_from_uppers(&record)?;
        self.attach_blob(key, blob, |_, layer| Some(State::Committed(layer)))?;
        self.delete_uppers(record.id)?;
        tracing::info!(key, duration = ?started.elapsed(), "made a layer from a committed snapshot");
        if let Some(parent) = &record.parent {
            // An image build commits step after step, and never needs the disk of the previous step again.
            self.release_image(&parent.image, KeepDisk::WhileMounted)?;
        }
        Ok(())
    }

    /// Makes one blob from the host's upper of a snapshot and, beneath it, the guest's saved upper.
    fn blob_from_uppers(&self, record: &Record) -> Result<NewBlob> {
        let dir = self.layout.snapshot_dir(record.id);
        let host_upper = self.layout.upper_dir(record.id);
        if !host_upper.exists() {
            let reason = "was in a tmpfs, and the host restarted before it was stored";
            return Err(Error::WrongState(record.key.clone(), reason));
        }
        let file = self.layout.create_temporary()?;
        if !saved_upper::refresh(&dir)? {
            let reason = "has files that only its guest can read; start the container first";
            return Err(Error::WrongState(record.key.clone(), reason));
        }
        let mut saved = None;
        if let Some(parent) = &record.parent {
            let mount_image =
                || self.images.mount(&parent.image, &self.blobs, || self.ancestor_blobs(record));
            saved = saved_upper::open(&dir, mount_image)?;
        }
        let summary = commit::layer_from_uppers(&host_upper, saved, file.as_file(), self.limits)
            .map_err(Error::Layer)?;
        let digest = layout::digest(&file)?;
        Ok(NewBlob { name: format!("dir-{}", hex::encode(digest)), file, digest, inodes: summary.inodes })
    }

    /// Removes the uppers and the links to the image that a committed snapshot had while it was active.
    fn delete_uppers(&self, id: u64) -> Result<()> {
        let dir = self.layout.snapshot_dir(id);
        let writable = self.layout.writable_dir(id);
        saved_upper::discard(&dir)?;
        host_mount::unmount(&writable).context("unmount", &writable)?;
        layout::delete(&writable)?;
        layout::delete(&dir.join(snapshot::LOWER))?;
        layout::delete(&dir.join(snapshot::DISK))
    }

    /// Lets `change` edit a snapshot's labels, and returns the saved record.
    pub fn update_labels(&self, key: &str, change: impl FnOnce(&mut Labels)) -> Result<Record> {
        let mut index = self.index();
        let mut record = Record { updated: SystemTime::now(), ..index.get(key)?.clone() };
        change(&mut record.labels);
        self.save(&mut index, record.clone())?;
        Ok(record)
    }

    /// Removes a snapshot, together with the blob and the image that only this snapshot was using.
    pub fn remove(&self, key: &str) -> Result<()> {
        let id = self.stat(key)?.id;
        let _lock = self.snapshot_locks.lock(id);
        let record = self.remove_record(key)?;
        delete_snapshot_dir(&self.layout.snapshot_dir(record.id))?;
        let parent_image = record.parent.as_ref().map(|parent| parent.image.clone());
        if let Some(image) = record.own_image().or(parent_image) {
            self.release_image(&image, KeepDisk::WhileCommitted)?;
        }
        if let Some(layer) = record.layer() {
            self.release_blob(&self.layout.blob(&layer.blob))?;
        }
        Ok(())
    }

    fn remove_record(&self, key: &str) -> Result<Record> {
        let mut index = self.index();
        let record = index.get(key)?.clone();
        if index.has_children(key) {
            return Err(Error::WrongState(key.into(), "has children, so cannot be removed"));
        }
        if self.pins.contains(&self.layout.snapshot_dir(record.id)) {
            return Err(Error::Pinned(key.into()));
        }
        self.layout.remove_record(record.id)?;
        index.remove(key);
        Ok(record)
    }

    /// Removes the blob at `path`, unless a snapshot uses it or may use it.
    fn release_blob(&self, path: &Path) -> Result<()> {
        let name = path.file_stem().unwrap_or_default().to_string_lossy();
        self.blobs.release(path, || self.pins.contains(path) || self.index().uses_blob(&name))
    }

    /// Unmounts an image that no snapshot shows, and then removes its disk unless `keep` says otherwise.
    fn release_image(&self, name: &str, keep: KeepDisk) -> Result<()> {
        self.images.release(name, || {
            let index = self.index();
            if self.pins.contains(&self.layout.image_dir(name)) || index.mounts_image(name) {
                Retain::Mount
            } else if keep == KeepDisk::WhileCommitted && index.has_committed_image(name) {
                Retain::Disk
            } else {
                Retain::Nothing
            }
        })
    }

    /// Returns the space that a snapshot's own layer or uppers take, without its ancestors.
    pub fn usage(&self, key: &str) -> Result<Usage> {
        self.commit_upper(key)?;
        let record = self.stat(key)?;
        if let Some(layer) = record.layer() {
            return Ok(Usage { bytes: layer.bytes, inodes: layer.inodes });
        }
        let mut usage = Usage::of_dir(&self.layout.upper_dir(record.id));
        usage.bytes += saved_upper::disk_usage(&self.layout.snapshot_dir(record.id));
        Ok(usage)
    }
}

/// Returns whether containerd prepares the snapshot `key` to unpack a layer into it.
///
/// containerd's keys are `NAMESPACE/NUMBER/KEY`, and the KEY of an unpack is `extract-UNIQUE CHAIN`. The KEY
/// of a container is the container's ID, which may also begin with `extract-` but cannot hold a space.
fn is_unpack_key(key: &str) -> bool {
    let client_key = key.splitn(3, '/').nth(2).unwrap_or(key);
    client_key.strip_prefix("extract-").is_some_and(|rest| rest.contains(' '))
}

/// Unmounts everything in a snapshot's directory, and removes the directory.
fn delete_snapshot_dir(dir: &Path) -> Result<()> {
    saved_upper::discard(dir)?;
    host_mount::unmount(&dir.join(layout::WRITABLE)).context("unmount the upper in", dir)?;
    // A shim that containerd has given up on may still add a few files.
    for _ in 0..MAX_REMOVAL_RETRIES {
        match layout::delete(dir) {
            Err(Error::Io { error, .. }) if error.kind() == ErrorKind::DirectoryNotEmpty => {}
            result => return result,
        }
    }
    layout::delete(dir)
}
