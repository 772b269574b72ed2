//! The records of all snapshots in memory, and the questions that the store asks about them.

use std::collections::HashMap;

use super::error::{Error, Result};
use super::record::{Layer, Record};

/// The records, by their snapshots' keys.
#[derive(Default)]
pub struct Index {
    records: HashMap<String, Record>,
    last_id: u64,
}

impl Index {
    pub fn get(&self, key: &str) -> Result<&Record> {
        self.records.get(key).ok_or_else(|| Error::NotFound(key.into()))
    }

    pub fn records(&self) -> impl Iterator<Item = &Record> {
        self.records.values()
    }

    /// Fails if a snapshot has the key `key`.
    pub fn require_vacant(&self, key: &str) -> Result<()> {
        if self.records.contains_key(key) { Err(Error::Exists(key.into())) } else { Ok(()) }
    }

    /// Adds `record`, and returns the record that had its key before.
    pub fn insert(&mut self, record: Record) -> Option<Record> {
        self.last_id = self.last_id.max(record.id);
        self.records.insert(record.key.clone(), record)
    }

    pub fn remove(&mut self, key: &str) {
        self.records.remove(key);
    }

    /// Returns an ID that is higher than every ID so far.
    pub fn next_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    /// Returns the record of a snapshot's parent, or `None` if the snapshot was created without one.
    ///
    /// A snapshot that took the key of a lost parent is not that parent. The check of the IDs also rules out
    /// a cycle among damaged records.
    pub fn parent_of(&self, child: &Record) -> Result<Option<&Record>> {
        let Some(parent) = &child.parent else { return Ok(None) };
        match self.records.get(&parent.key) {
            Some(record) if record.id < child.id && record.own_image().as_ref() == Some(&parent.image) => {
                Ok(Some(record))
            }
            _ => Err(Error::MissingParent { key: child.key.clone(), parent: parent.key.clone() }),
        }
    }

    /// Returns the layers of a snapshot's ancestors, lowest first.
    pub fn ancestor_layers(&self, record: &Record) -> Result<Vec<&Layer>> {
        let mut layers = Vec::new();
        let mut next = self.parent_of(record)?;
        while let Some(ancestor) = next {
            layers.extend(ancestor.layer());
            next = self.parent_of(ancestor)?;
        }
        layers.reverse();
        Ok(layers)
    }

    pub fn has_children(&self, key: &str) -> bool {
        self.records().filter_map(|record| record.parent.as_ref()).any(|parent| parent.key == key)
    }

    /// Returns whether the blob `name` is the layer of a snapshot.
    pub fn uses_blob(&self, name: &str) -> bool {
        self.records().filter_map(Record::layer).any(|layer| layer.blob == name)
    }

    /// Returns whether the mount of a snapshot shows the image `name`.
    pub fn mounts_image(&self, name: &str) -> bool {
        self.records().any(|record| record.mounted_image() == Some(name))
    }

    /// Returns whether a committed snapshot stands for the image `name`.
    pub fn has_committed_image(&self, name: &str) -> bool {
        self.records().any(|record| record.own_image().as_deref() == Some(name))
    }
}
