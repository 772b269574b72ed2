//! The manifest of a checkpoint, and the indexes that it names.
//!
//! A file is cut into chunks at fixed offsets, so a checkpoint shares with its parent every chunk that has not changed.
//! An *index* is a chunk that lists the IDs of the chunks in 128 MiB of a file. An ID of zeros stands for a chunk of
//! zeros, which is not stored.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::codec::{ID_BYTES, Id};

/// The size of a chunk. A guest changes pages all over its memory, so larger chunks would make a child's push much larger.
pub const CHUNK_BYTES: usize = 64 << 10;
/// How much of a file one index covers.
pub const INDEXED_BYTES: u64 = (CHUNK_BYTES / ID_BYTES * CHUNK_BYTES) as u64;
pub const MAX_MANIFEST_BYTES: usize = 4 << 20;
/// An export's head is shorter than this.
const MAX_HEAD_BYTES: usize = 288 << 20;
/// An export has fewer files than this. Most of those can only be the archives of a pod state.
const MAX_FILES: usize = 128;

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
enum Format {
    #[default]
    #[serde(rename = "smolder-remote-1")]
    V1,
}

/// What a listing shows of a checkpoint.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Summary {
    /// The checkpoint's name.
    pub name: String,
    /// When the checkpoint was made.
    pub created_unix_millis: u64,
    /// The ID of the sandbox that it was made of.
    pub sandbox: String,
    /// The name of the sandbox's image.
    pub image: String,
    /// Whether `smolder bake` made it.
    pub baked: bool,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Manifest {
    format: Format,
    pub summary: Summary,
    /// The length of the export's head.
    pub head_bytes: usize,
    /// The chunks of the head. The last is padded with zeros.
    pub head: Vec<Id>,
    /// For each file, its indexes by their positions in the file.
    pub files: Vec<BTreeMap<u32, Id>>,
}

impl Manifest {
    pub fn new(summary: Summary) -> Self {
        Self { summary, ..Self::default() }
    }

    /// Parses an untrusted manifest, which must be that of the checkpoint `name`.
    pub fn parse(json: &[u8], name: &str) -> Option<Self> {
        serde_json::from_slice(json).ok().filter(|manifest: &Self| {
            manifest.summary.name == name
                && manifest.files.len() <= MAX_FILES
                && manifest.head_bytes <= MAX_HEAD_BYTES
                && manifest.head.len() == manifest.head_bytes.div_ceil(CHUNK_BYTES)
        })
    }

    pub fn indexes(&self) -> impl Iterator<Item = Id> {
        self.files.iter().flat_map(BTreeMap::values).copied()
    }
}

/// Returns the chunks that an index lists, each with its offset from the start of the index's part of the file.
pub fn index_entries(index: &[u8]) -> Vec<(u64, Id)> {
    let ids = index.as_chunks().0.iter().copied().map(Id);
    (0..).step_by(CHUNK_BYTES).zip(ids).filter(|(_, id)| id.0 != [0; ID_BYTES]).collect()
}
