//! Snapshots, and the blobs and images behind them.
//!
//! containerd calls Commit and Update inside its metadata transaction, so the index's lock is held
//! only to change a record. Slow work (making a blob or a disk, deleting a tree) happens outside
//! it, under that one thing's [`Turns`]. A record is saved before it is acted on, and all else is
//! rebuilt from the records: after a crash or a reboot, [`Store::open`] is the whole recovery.

mod error;
mod host_mount;
mod images;
mod layers;
mod layout;
mod mounts;
mod record;
mod saved;
#[cfg(test)]
mod tests;
mod turns;

use std::collections::HashMap;
use std::fs;
use std::io::ErrorKind;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::SystemTime;

use smolder_config::{Config, Size};
use smolder_erofs::Limits;

pub use self::error::Error;
use self::error::{Doing, Result};
use self::images::Keep;
use self::layout::Layout;
pub use self::mounts::Mount;
use self::record::Parent;
pub use self::record::{Labels, Record, State};
use self::turns::Turns;

const MAX_LATE_FILES: u32 = 32;

pub struct Store {
    layout: Layout,
    limits: Limits,
    most_tmpfs: Size,
    verifies: bool,
    index: Mutex<Index>,
    turns: Turns,
}

#[derive(Default)]
struct Index {
    records: HashMap<String, Record>,
    last_id: u64,
}

impl Index {
    fn get(&self, key: &str) -> Result<&Record> {
        self.records.get(key).ok_or_else(|| Error::NotFound(key.into()))
    }

    fn vacant(&self, key: &str) -> Result<()> {
        if self.records.contains_key(key) { Err(Error::Exists(key.into())) } else { Ok(()) }
    }
}

/// containerd's keys are `NAMESPACE/NUMBER/KEY`, and an unpack's KEY is `extract-UNIQUE CHAIN`.
/// A container's is its ID, which may start alike but cannot hold a space.
fn is_for_unpacking(key: &str) -> bool {
    key.splitn(3, '/').nth(2).unwrap_or(key).strip_prefix("extract-").is_some_and(|rest| rest.contains(' '))
}

impl Store {
    pub fn open(config: &Config) -> Result<Arc<Self>> {
        let store = Arc::new(Self {
            layout: Layout::open(&config.root)?,
            limits: Limits { layer_bytes: config.limits.layer_size.0, entries: config.limits.image_entries },
            most_tmpfs: config.limits.host_upper_size,
            verifies: config.verify,
            index: Mutex::default(),
            turns: Turns::default(),
        });
        for folder in layout::list(&store.layout.snapshots())? {
            let Some(record) = Layout::load(&folder)? else {
                store.delete_folder(&folder)?;
                continue;
            };
            let mut index = store.index();
            index.last_id = index.last_id.max(record.id);
            index.records.insert(record.key.clone(), record);
        }
        store.sweep_blobs()?;
        store.sweep_images()?;
        for record in store.list() {
            if record.state == State::Sealing {
                store.seal_in_background(record.key);
            } else if record.is_committed() {
                store.drop_uppers(&record)?;
            } else if let Err(error) = store.mounts(&record.key) {
                // The same error reaches whoever next asks for this snapshot's mounts.
                tracing::warn!("cannot restore the mounts of {:?}: {error}", record.key);
            }
        }
        Ok(store)
    }

    fn index(&self) -> MutexGuard<'_, Index> {
        self.index.lock().expect("nothing panics under this lock")
    }

    pub fn stat(&self, key: &str) -> Result<Record> {
        self.index().get(key).cloned()
    }

    pub fn list(&self) -> Vec<Record> {
        self.index().records.values().cloned().collect()
    }

    pub fn prepare(&self, key: &str, parent: Option<&str>, labels: Labels) -> Result<Mount> {
        let state = if is_for_unpacking(key) {
            State::Unpacking(None)
        } else {
            State::Active(mounts::tmpfs_from_labels(&labels, self.most_tmpfs)?)
        };
        self.create(key, parent, state, labels)
    }

    pub fn view(&self, key: &str, parent: Option<&str>, labels: Labels) -> Result<Mount> {
        self.create(key, parent, State::View, labels)
    }

    fn create(&self, key: &str, parent: Option<&str>, state: State, labels: Labels) -> Result<Mount> {
        if let Some(parent) = parent {
            self.seal(parent)?;
        }
        {
            let mut index = self.index();
            index.vacant(key)?;
            let parent = parent.map(|key| match index.get(key)?.own_image() {
                Some(image) => Ok(Parent { key: key.into(), image }),
                None => {
                    Err(Error::Invalid(format!("snapshot {key:?} is not committed, so cannot be a parent")))
                }
            });
            let (parent, now) = (parent.transpose()?, SystemTime::now());
            index.last_id += 1;
            let record = Record {
                id: index.last_id,
                key: key.into(),
                parent,
                state,
                labels,
                created: now,
                updated: now,
            };
            let folder = self.layout.snapshot(record.id);
            fs::create_dir(&folder).doing("create", &folder)?;
            if let Err(error) =
                self.layout.save(&record).and_then(|()| layout::sync(&self.layout.snapshots()))
            {
                layout::delete(&folder)?;
                return Err(error);
            }
            index.records.insert(key.into(), record);
        }
        self.mounts(key).or_else(|error| self.remove(key).and(Err(error)))
    }

    /// Returns at once. An upper becomes a blob in the background, and whoever needs that waits for it.
    pub fn commit(self: &Arc<Self>, name: &str, key: &str, labels: Labels) -> Result<()> {
        let mut index = self.index();
        let active = index.get(key)?;
        let state = match &active.state {
            State::Unpacking(Some(layer)) => State::Committed(layer.clone()),
            State::Unpacking(None) | State::Active(_) => State::Sealing,
            _ => return Err(Error::WrongState(key.into(), "is not active")),
        };
        index.vacant(name)?;
        let now = SystemTime::now();
        let record = Record { key: name.into(), state, labels, created: now, updated: now, ..active.clone() };
        self.layout.save(&record)?;
        if record.state == State::Sealing {
            self.seal_in_background(name.into());
        }
        index.records.remove(key);
        index.records.insert(name.into(), record);
        Ok(())
    }

    pub fn relabel(&self, key: &str, change: impl FnOnce(&mut Labels)) -> Result<Record> {
        let mut index = self.index();
        let mut record = Record { updated: SystemTime::now(), ..index.get(key)?.clone() };
        change(&mut record.labels);
        self.layout.save(&record)?;
        index.records.insert(key.into(), record.clone());
        Ok(record)
    }

    /// Also removes the blob and the image that only this snapshot was using.
    pub fn remove(&self, key: &str) -> Result<()> {
        let folder = self.layout.snapshot(self.stat(key)?.id);
        let _turn = self.turns.take(&folder.to_string_lossy());
        let record = {
            let mut index = self.index();
            let record = index.get(key)?.clone();
            if index
                .records
                .values()
                .any(|other| other.parent.as_ref().is_some_and(|parent| parent.key == key))
            {
                return Err(Error::WrongState(key.into(), "has children, so cannot be removed"));
            }
            self.layout.forget(record.id)?;
            index.records.remove(key);
            record
        };
        self.delete_folder(&self.layout.snapshot(record.id))?;
        if let Some(image) = record.own_image().or(record.parent.as_ref().map(|parent| parent.image.clone()))
        {
            self.release_image(&image, Keep::WhileCommitted)?;
        }
        record.layer().map_or(Ok(()), |layer| self.release_blob(&self.layout.blob(&layer.blob)))
    }

    fn delete_folder(&self, folder: &Path) -> Result<()> {
        saved::discard(folder)?;
        host_mount::unmount(&folder.join("rw")).doing("unmount the upper in", folder)?;
        // A shim that containerd has given up on may still add a few files.
        for _ in 0..MAX_LATE_FILES {
            match layout::delete(folder) {
                Err(Error::Io(.., error)) if error.kind() == ErrorKind::DirectoryNotEmpty => {}
                result => return result,
            }
        }
        layout::delete(folder)
    }

    /// Bytes and inodes of the snapshot's own layer or upper.
    pub fn usage(&self, key: &str) -> Result<(u64, u64)> {
        self.seal(key)?;
        let record = self.stat(key)?;
        Ok(record.layer().map(|layer| (layer.bytes, layer.inodes)).unwrap_or_else(|| {
            let (bytes, inodes) = mounts::usage(&self.layout.upper(record.id));
            (bytes + saved::bytes(&self.layout.snapshot(record.id)), inodes)
        }))
    }
}
