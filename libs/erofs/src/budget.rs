//! Bounds on what a hostile layer can make the host store or hold in memory.

use crate::error::Error;

const MAX_METADATA: usize = 512 << 20;

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// For a layer's tar stream, and again for the sum of its files' sizes.
    pub layer_bytes: u64,
    /// For one layer, and for all the layers of an image together.
    pub entries: u32,
}

pub(crate) struct Budget {
    limits: Limits,
    bytes: u64,
    entries: u32,
    metadata: usize,
}

impl Budget {
    pub fn new(limits: Limits) -> Self {
        Self { limits, bytes: 0, entries: 0, metadata: 0 }
    }

    /// Charged by declared size, so a bomb is refused before it is read.
    pub fn file(&mut self, size: u64) -> Result<(), Error> {
        self.bytes = self.bytes.saturating_add(size);
        if self.bytes > self.limits.layer_bytes {
            return Err(Error::TooLarge(self.limits.layer_bytes));
        }
        Ok(())
    }

    pub fn entry(&mut self, metadata: usize) -> Result<(), Error> {
        if self.entries == self.limits.entries {
            return Err(Error::TooManyEntries(self.limits.entries));
        }
        self.entries += 1;
        self.metadata(metadata)
    }

    pub fn metadata(&mut self, bytes: usize) -> Result<(), Error> {
        self.metadata += bytes;
        if self.metadata > MAX_METADATA {
            return Err(Error::TooMuchMetadata(MAX_METADATA));
        }
        Ok(())
    }
}
