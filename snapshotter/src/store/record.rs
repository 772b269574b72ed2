//! What is stored about a snapshot: `snapshots/ID/snapshot.json`.

use std::collections::BTreeMap;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

pub type Labels = BTreeMap<String, String>;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "format")]
pub enum Stored {
    #[serde(rename = "smolder-snapshot-1")]
    V1(Record),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Record {
    pub id: u64,
    pub key: String,
    pub parent: Option<Parent>,
    pub state: State,
    pub labels: Labels,
    pub created: SystemTime,
    pub updated: SystemTime,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Parent {
    pub key: String,
    /// The name of the image that its layers make.
    pub image: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    View,
    /// Has a writable upper: on disk, or in this tmpfs.
    Active(Option<Tmpfs>),
    /// Active, and made only to take one layer from a differ. It has no image beneath it, since a
    /// pull would otherwise build a disk for every prefix of the chain.
    Unpacking(Option<Layer>),
    /// Committed, but its upper has not yet become a blob.
    Sealing,
    Committed(Layer),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tmpfs {
    pub bytes: u64,
    pub inodes: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Layer {
    pub blob: String,
    pub bytes: u64,
    pub inodes: u64,
}

impl Record {
    pub fn is_committed(&self) -> bool {
        matches!(self.state, State::Sealing | State::Committed(_))
    }

    pub fn layer(&self) -> Option<&Layer> {
        match &self.state {
            State::Committed(layer) | State::Unpacking(Some(layer)) => Some(layer),
            _ => None,
        }
    }

    /// The image that its mounts show.
    pub fn mounted_image(&self) -> Option<&str> {
        let parent = self.parent.as_ref()?;
        matches!(self.state, State::View | State::Active(_)).then_some(&parent.image)
    }

    /// The image that its children see. The name follows from the blobs alone, so equal chains
    /// share a disk across namespaces.
    pub fn own_image(&self) -> Option<String> {
        let State::Committed(layer) = &self.state else { return None };
        let beneath = self.parent.as_ref().map_or("", |parent| &parent.image);
        Some(hex::encode(Sha256::digest(format!("{beneath} {}", layer.blob))))
    }
}
