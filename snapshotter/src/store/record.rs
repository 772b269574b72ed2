//! The record of a snapshot, which is stored as `snapshots/ID/snapshot.json`.

use std::collections::BTreeMap;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::error::{Error, Result};

/// containerd's labels of a snapshot.
pub type Labels = BTreeMap<String, String>;

/// A record as it is stored, with the version of its format.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "format")]
pub enum VersionedRecord {
    #[serde(rename = "smolder-snapshot-1")]
    V1(Record),
}

/// Everything that is stored about one snapshot, apart from its files.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Record {
    /// The name of the snapshot's directory. A commit changes the key, but not the ID.
    pub id: u64,
    /// containerd's name for the snapshot.
    pub key: String,
    pub parent: Option<Parent>,
    pub state: State,
    pub labels: Labels,
    pub created: SystemTime,
    pub updated: SystemTime,
}

/// A reference to the committed snapshot that lies beneath another snapshot.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Parent {
    pub key: String,
    /// The name of the image that the layers of the parent and its ancestors make.
    pub image: String,
}

/// The stage of a snapshot's life.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    /// The snapshot shows its parent read-only.
    View,
    /// The snapshot has a writable upper, which is in this tmpfs or else on disk.
    Active(Option<Tmpfs>),
    /// The snapshot is active, but exists only to take one layer from a differ. No image is mounted beneath
    /// it, since a pull would otherwise build a disk for every prefix of the chain of layers.
    Unpacking(Option<Layer>),
    /// The snapshot is committed, but its upper has not yet become a blob.
    #[serde(rename = "sealing")]
    Committing,
    /// The snapshot is committed, and its changes are this layer.
    Committed(Layer),
}

/// The limits of a tmpfs that holds an upper on the host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tmpfs {
    pub bytes: u64,
    pub inodes: u64,
}

/// A snapshot's own changes, stored as a blob.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Layer {
    /// The blob's name, without its extension.
    pub blob: String,
    /// The disk space that the blob takes.
    pub bytes: u64,
    /// The number of inodes in the blob.
    pub inodes: u64,
}

impl Record {
    /// Returns whether containerd sees the snapshot as committed.
    pub fn is_committed(&self) -> bool {
        matches!(self.state, State::Committing | State::Committed(_))
    }

    /// Returns the snapshot's layer, if it has one yet.
    pub fn layer(&self) -> Option<&Layer> {
        match &self.state {
            State::Committed(layer) | State::Unpacking(Some(layer)) => Some(layer),
            _ => None,
        }
    }

    /// Returns the name of the image that the snapshot's mount shows.
    pub fn mounted_image(&self) -> Option<&str> {
        let parent = self.parent.as_ref()?;
        matches!(self.state, State::View | State::Active(_)).then_some(&parent.image)
    }

    /// Returns the name of the image that the children of a committed snapshot see.
    ///
    /// The name follows from the blobs alone, so equal chains of layers share a disk across namespaces.
    pub fn own_image(&self) -> Option<String> {
        let State::Committed(layer) = &self.state else { return None };
        let parent_image = self.parent.as_ref().map_or("", |parent| &parent.image);
        Some(hex::encode(Sha256::digest(format!("{parent_image} {}", layer.blob))))
    }

    /// Returns the reference by which a child names this snapshot. Fails unless this snapshot is committed.
    pub fn as_parent(&self) -> Result<Parent> {
        let key = self.key.clone();
        match self.own_image() {
            Some(image) => Ok(Parent { key, image }),
            None => Err(Error::Invalid(format!("snapshot {key:?} is not committed, so cannot be a parent"))),
        }
    }
}
