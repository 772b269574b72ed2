//! Bounds on what a hostile layer can make the host store or hold in memory.

use serde::{Deserialize, Serialize};

use crate::error::Error;

/// The most memory that the names, link targets and extended attributes of a layer or an image may take.
const MAX_METADATA_BYTES: usize = 512 << 20;

/// The operator's limits on layers and images.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Limits {
    /// The maximum length of a layer's tar stream, and also of the sum of its files' sizes. In a layer that is
    /// made from an upper, holes do not count.
    pub layer_bytes: u64,
    /// The maximum number of entries in one layer, and also in all layers of an image together.
    pub entries: u32,
}

/// Counts what a layer or an image has used so far, and fails when that exceeds a limit.
pub(crate) struct Budget {
    limits: Limits,
    max_metadata_bytes: usize,
    file_bytes: u64,
    entries: u32,
    metadata_bytes: usize,
}

impl Budget {
    pub fn new(limits: Limits) -> Self {
        Self { limits, max_metadata_bytes: MAX_METADATA_BYTES, file_bytes: 0, entries: 0, metadata_bytes: 0 }
    }

    /// Returns the budget for a guest's saved upper, whose data is not limited. A limit on metadata that is below the
    /// one for an image is raised to it.
    pub fn for_saved_upper(entries: u32, metadata_bytes: usize) -> Self {
        let max_metadata_bytes = metadata_bytes.max(MAX_METADATA_BYTES);
        Self { max_metadata_bytes, ..Self::new(Limits { layer_bytes: u64::MAX, entries }) }
    }

    /// Counts bytes of a file. A tar stream's file counts by its declared size, so that a decompression bomb
    /// is refused before it is read.
    pub fn charge_file(&mut self, size: u64) -> Result<(), Error> {
        self.file_bytes = self.file_bytes.saturating_add(size);
        if self.file_bytes > self.limits.layer_bytes {
            return Err(Error::TooLarge(self.limits.layer_bytes));
        }
        Ok(())
    }

    /// Counts one entry, and the memory that its metadata takes.
    pub fn charge_entry(&mut self, metadata_bytes: usize) -> Result<(), Error> {
        if self.entries == self.limits.entries {
            return Err(Error::TooManyEntries(self.limits.entries));
        }
        self.entries += 1;
        self.charge_metadata(metadata_bytes)
    }

    /// Counts memory that names, link targets or extended attributes take.
    pub fn charge_metadata(&mut self, bytes: usize) -> Result<(), Error> {
        self.metadata_bytes = self.metadata_bytes.saturating_add(bytes);
        if self.metadata_bytes > self.max_metadata_bytes {
            return Err(Error::TooMuchMetadata(self.max_metadata_bytes));
        }
        Ok(())
    }
}
