//! `storage.json`, in a container's snapshot: what holds for the container from task to task, beyond its spec.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use smolder_config::Attachment;

use crate::files::write_json;

const NAME: &str = "storage.json";

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
enum Format {
    #[default]
    #[serde(rename = "smolder-storage-1")]
    V1,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct StorageConfig {
    format: Format,
    pub gates: Vec<Gate>,
    /// Where the guest has a bind mount whose destination leads through a link: that, and the place.
    pub aliases: Vec<(PathBuf, PathBuf)>,
    /// In place of the annotations', once one has been attached or detached.
    pub drives: Option<Vec<Attachment>>,
    /// Likewise, once it has been resized.
    pub upper_bytes: Option<u64>,
    /// For when it has no task to ask.
    pub staged: Vec<Staged>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Gate {
    pub path: PathBuf,
    pub access: Access,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Access {
    Allow,
    ReadOnly,
    Deny,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Staged {
    pub path: PathBuf,
    pub source: PathBuf,
}

impl StorageConfig {
    pub fn load(snapshot: &Path) -> io::Result<Self> {
        match fs::read(snapshot.join(NAME)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Self::default()),
            read => serde_json::from_slice(&read?).map_err(|error| {
                io::Error::other(format!("{NAME} is damaged, or of a later release: {error}"))
            }),
        }
    }

    pub fn save(&self, snapshot: &Path) -> io::Result<()> {
        write_json(&snapshot.join(NAME), self)
    }
}
