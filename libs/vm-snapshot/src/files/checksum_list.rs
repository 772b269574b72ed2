//! The list of a snapshot's layers, states and writable disks, with a checksum or a stamp for each.
//!
//! The list is the field `checksums` of a JSON file. Where there is a record that commits the snapshot, the
//! list is in that record, so it needs no sync of its own and cannot be lost apart from the snapshot.
//!
//! | Snapshot | File | Lists |
//! |---|---|---|
//! | A checkpoint | `checkpoint.json` | The layers, the states and the writable disks |
//! | A suspended sandbox with layers | `asleep.json` | The layers |
//! | A running sandbox with layers | `checksums.json`, which is not synced | The layers |
//! | A merged sandbox, or a template | `checksums.json` | The states |
//!
//! The list cannot be in `manifest.json`. A shim of release 0.1.0 links to that file when it rolls back to a
//! checkpoint, and would keep the checkpoint's checksums beside the files that it writes later.
//!
//! A file that is not listed was written by that release or only a moment ago. It is checked against its
//! extended attribute, if it has one.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Write};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use smolder_store::layout::snapshot::SUSPEND_RECORD;

use super::checksum::{self, Checksum};
use super::dir::{Dir, make_readonly};
use super::layers;
use super::names::{CHECKPOINT_RECORD, CHECKSUM_LIST, NEW_CHECKSUM_LIST, SHARES, STATE, layer_name};
use crate::error::Damage;

#[derive(Default, Serialize, Deserialize)]
enum Format {
    #[default]
    #[serde(rename = "smolder-checksums-1")]
    V1,
}

/// What a snapshot's files held when they were finished.
#[derive(Default, Serialize, Deserialize)]
pub struct ChecksumList {
    format: Format,
    /// The checksums of the VM's state and of the file server's, by file name.
    states: BTreeMap<String, Checksum>,
    /// The checksums of the layers, from the oldest on.
    layers: Vec<Checksum>,
    /// The stamps of a checkpoint's writable disks, by file name.
    pub disk_stamps: BTreeMap<String, String>,
}

/// A JSON file that may hold a list.
#[derive(Deserialize)]
struct Holder {
    #[serde(default)]
    checksums: ChecksumList,
}

impl ChecksumList {
    /// Reads the snapshot's list, which is empty if the snapshot has none.
    pub fn read(dir: Dir) -> io::Result<Self> {
        let name = if dir.has(CHECKPOINT_RECORD) {
            CHECKPOINT_RECORD
        } else if dir.has(SUSPEND_RECORD) && layers::has_any(dir) {
            SUSPEND_RECORD
        } else if dir.has(CHECKSUM_LIST) {
            CHECKSUM_LIST
        } else {
            return Ok(Self::default());
        };
        Ok(dir.read_json::<Holder>(name)?.checksums)
    }

    /// Fails if the state `name` is damaged, or is listed and missing.
    pub fn check_state(&self, dir: Dir, name: &str) -> io::Result<()> {
        match self.states.get(name) {
            None if name == SHARES && !dir.has(SHARES) => Ok(()),
            listed => open_verified(dir, name, listed).map(drop),
        }
    }

    /// Opens the layers, from the oldest on, each with its name. This fails if a layer is damaged or missing.
    pub fn open_layers(&self, dir: Dir) -> io::Result<Vec<(String, File)>> {
        let open = |index| {
            let name = layer_name(index);
            let file = open_verified(dir, &name, self.layers.get(index))?;
            Ok((name, file))
        };
        (0..self.layers.len().max(layers::list(dir).len())).map(open).collect()
    }

    /// Adds the states that are not listed yet, and returns whether there were any.
    pub fn add_states(&mut self, dir: Dir) -> io::Result<bool> {
        let count = self.states.len();
        for name in [STATE, SHARES] {
            if dir.has(name) && !self.states.contains_key(name) {
                self.states.insert(name.into(), attach(name, &dir.open(name)?)?.without_extents());
            }
        }
        Ok(self.states.len() > count)
    }

    /// Returns the JSON object `record` with this list as one more field.
    pub fn embed_in(&self, record: &[u8]) -> io::Result<Vec<u8>> {
        let mut fields: Map<String, Value> = serde_json::from_slice(record)?;
        fields.insert("checksums".into(), serde_json::to_value(self)?);
        Ok(serde_json::to_vec(&fields)?)
    }

    /// Replaces `checksums.json` by this list, after `prepare` has had the new file.
    fn write(&self, dir: Dir, prepare: impl FnOnce(&File) -> io::Result<()>) -> io::Result<()> {
        let mut file = dir.create(NEW_CHECKSUM_LIST)?;
        file.write_all(&checksum::append(&self.embed_in(b"{}")?))?;
        prepare(&file)?;
        dir.rename(NEW_CHECKSUM_LIST, CHECKSUM_LIST)
    }
}

/// Lists the layers of a running sandbox that are not listed yet, and makes them read-only.
pub fn add_layers(dir: Dir) -> io::Result<()> {
    let mut list = ChecksumList::read(dir)?;
    let unlisted: Vec<_> = layers::list(dir).into_iter().skip(list.layers.len()).collect();
    if unlisted.is_empty() {
        return Ok(());
    }
    // Elsewhere a layer lies over a blank base, where a hole means the same as zeros, and the filesystem may
    // yet turn the one into the other.
    let has_exact_holes = smolder_sparse::has_exact_holes(dir.as_path())?;
    for name in unlisted {
        let file = dir.open(&name)?;
        make_readonly(&file)?;
        let checksum = attach(&name, &file)?;
        list.layers.push(if has_exact_holes { checksum } else { checksum.without_extents() });
    }
    list.write(dir, |_| Ok(()))
}

/// Makes the list that of a snapshot whose layers have been merged: it has the states and no layers.
/// A checkpoint's list stays as it is, because its record never changes.
pub fn replace_after_merge(dir: Dir) -> io::Result<()> {
    if dir.has(CHECKPOINT_RECORD) {
        return Ok(());
    }
    let replace = || {
        let mut list = ChecksumList::read(dir)?;
        let had_layers = !std::mem::take(&mut list.layers).is_empty();
        if list.add_states(dir)? || had_layers { list.write(dir, File::sync_data) } else { Ok(()) }
    };
    // A full disk is no reason to give up a snapshot that is whole. Each state has a checksum of its own,
    // so Firecracker or the file server still refuses a damaged one.
    replace().or_else(|_| remove(dir))
}

/// Takes states that are about to be written again off the list of a sandbox.
pub fn remove_states(dir: Dir, names: &[&str]) -> io::Result<()> {
    // A list that cannot be read must not keep a guest from ever writing a snapshot again.
    let mut list = ChecksumList::read(dir).unwrap_or_default();
    let count = list.states.len();
    list.states.retain(|name, _| !names.contains(&name.as_str()));
    if list.states.is_empty() && list.layers.is_empty() {
        remove(dir)
    } else if list.states.len() < count {
        list.write(dir, |_| Ok(()))
    } else {
        Ok(())
    }
}

/// Removes `checksums.json`, if it exists.
pub fn remove(dir: Dir) -> io::Result<()> {
    dir.remove(CHECKSUM_LIST)
}

fn attach(name: &str, file: &File) -> io::Result<Checksum> {
    checksum::attach(file)?.ok_or_else(|| Damage::Checksum(name.into()).into())
}

fn open_verified(dir: Dir, name: &str, listed: Option<&Checksum>) -> io::Result<File> {
    let file = dir.open(name)?;
    if !checksum::matches(&file, listed)? {
        return Err(Damage::Checksum(name.into()).into());
    }
    Ok(file)
}
