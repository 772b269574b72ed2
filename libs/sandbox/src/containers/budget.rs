//! Bounds a stream of an upper's pieces by the size of the upper.

use smolder_config::Upper;
use smolder_proto::Piece;
use smolder_upper::size_bound;

use crate::error::{Error, Result};

/// The number of bytes that a stream of pieces may still contain.
pub struct PieceBudget(u64);

impl PieceBudget {
    /// Returns the budget for one whole upper. The upper's size does not count names or the pieces' own encoding,
    /// so each inode and each block gets an allowance for those.
    pub fn for_upper(upper: &Upper) -> Self {
        Self(upper.size.0 + (upper.inodes + upper.size.0 / 4096) * 1024)
    }

    /// Returns the budget for a stream of changes, in which a file with several names comes once for each name.
    pub fn for_changes(upper: &Upper) -> Self {
        Self(Self::for_upper(upper).0.saturating_mul(4))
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
