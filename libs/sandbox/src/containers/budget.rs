//! Bounds what a guest may send as its upper, by what such a guest can hold.

use smolder_config::{MIB, Upper, VmSize};
use smolder_journal::Usage;
use smolder_proto::Piece;
use smolder_upper::size_bound;

use crate::error::{Error, Result};

/// The size of the kernel's record of a name, which a tmpfs keeps in memory for as long as the name exists.
const DENTRY_BYTES: u64 = 192;

/// Returns what the journal of a guest's uppers may cost. One save may send a tree three times over: twice while it
/// changes, and once while it is frozen.
pub fn journal_limit(size: &VmSize) -> Usage {
    /// The metadata that is allowed for one named inode, or for one 64 KiB run of a file's data.
    const RECORD_BYTES: u64 = 2048;
    const ALLOWANCE_BYTES: u64 = 64 * MIB;
    let Upper { size: upper_size, inodes, is_on_disk, .. } = size.upper;
    let named_inodes = if is_on_disk { inodes } else { inodes.min(memory_bytes(size) / DENTRY_BYTES) };
    let records = named_inodes + upper_size.0 / (64 << 10);
    Usage {
        data_bytes: 3 * upper_size.0 + ALLOWANCE_BYTES,
        metadata_bytes: 3 * records * RECORD_BYTES + metadata_bytes(size) + ALLOWANCE_BYTES,
    }
}

/// Returns a bound on an upper's names, link targets and extended attributes. No limit of a tmpfs counts ACLs, so
/// the bound comes from the guest's memory, in which each of these takes at least half as much as on the host.
fn metadata_bytes(size: &VmSize) -> u64 {
    2 * memory_bytes(size)
}

fn memory_bytes(size: &VmSize) -> u64 {
    u64::from(size.installed_mib()) * MIB
}

/// The number of bytes that a stream of pieces may still contain.
pub struct PieceBudget(u64);

impl PieceBudget {
    /// Returns the budget for a stream of changes, which may have the files of the upper and up to `image_bytes` of
    /// the image's. A guest of release 0.1.0 sends a file once for each of its names.
    pub fn for_changes(upper: &Upper, image_bytes: u64) -> Self {
        // The upper's size does not count names or the pieces' own encoding, so each inode and each block gets an
        // allowance for those.
        let upper_bytes = upper.size.0 + (upper.inodes + upper.size.0 / 4096) * 1024;
        Self((upper_bytes + image_bytes).saturating_mul(4))
    }

    /// Charges `pieces` to the budget, and returns whether they fit.
    pub fn take(&mut self, pieces: &[Piece]) -> bool {
        let bytes = pieces.iter().map(size_bound).sum::<usize>() as u64;
        self.0.checked_sub(bytes).inspect(|&rest| self.0 = rest).is_some()
    }

    /// Charges pieces from the guest to the budget, and fails if they do not fit.
    pub fn take_from_guest(&mut self, pieces: &[Piece]) -> Result<()> {
        if self.take(pieces) {
            Ok(())
        } else {
            Err(Error::Guest("the guest sent more than its upper can hold".into()))
        }
    }
}
