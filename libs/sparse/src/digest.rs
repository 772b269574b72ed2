//! A digest of a file's content that spends no time on holes, and is the same for a hole as for written
//! zeros.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use sha2::{Digest as _, Sha256};

use crate::extents::extents;

const BLOCK: usize = 4096;
const BLOCK_BYTES: u64 = BLOCK as u64;
/// The zeros at the end of a block are left out of the digest in units of this many bytes. That saves time,
/// since most of a small file's block is zeros.
const TRIM_UNIT: usize = 64;
const MAX_READ_BYTES: usize = 64 * BLOCK;

/// Computes the SHA-256 of a file's blocks that are not all zeros, each preceded by its offset and its
/// length.
#[derive(Default)]
pub struct Digest {
    hasher: Sha256,
    /// The offset that follows the blocks that were added last.
    end: u64,
}

/// Returns the digest of `range`, as if that range were a file of its own. The range must begin on a block.
pub fn digest(file: &File, range: Range<u64>) -> io::Result<[u8; 32]> {
    digest_and_visit_extents(file, range, drop)
}

/// Returns the digest that a file would have if it held only a block of zeros and then a copy of `range`.
pub fn digest_after_first_block(file: &File, range: Range<u64>) -> io::Result<[u8; 32]> {
    let base = range.start.checked_sub(BLOCK_BYTES).ok_or(io::ErrorKind::InvalidInput)?;
    let mut digest = Digest::default();
    digest.add_range(file, base, range, drop)?;
    Ok(digest.finish())
}

/// Does what [`digest`] does, and passes each extent in `range` to `visit` on the way.
pub fn digest_and_visit_extents(
    file: &File,
    range: Range<u64>,
    visit: impl FnMut(Range<u64>),
) -> io::Result<[u8; 32]> {
    let mut digest = Digest::default();
    digest.add_range(file, range.start, range, visit)?;
    Ok(digest.hasher.finalize().into())
}

impl Digest {
    /// Returns the offset at which the added blocks end, and the digest of those blocks.
    pub fn so_far(&self) -> (u64, [u8; 32]) {
        (self.end, self.hasher.clone().finalize().into())
    }

    /// Adds whole blocks as they are written at `offset`. Calls must come in the order of their offsets, and
    /// any gap between two calls must stay zeros in the file.
    pub fn add(&mut self, offset: u64, blocks: &[u8]) {
        for (block, block_offset) in blocks.chunks(BLOCK).zip((offset..).step_by(BLOCK)) {
            let data = trim_zeros(block);
            if !data.is_empty() {
                self.hasher.update([block_offset, data.len() as u64].map(u64::to_le_bytes).as_flattened());
                self.hasher.update(data);
            }
        }
        self.end = offset + blocks.len() as u64;
    }

    /// Returns the digest of a file whose blocks have all been added. It equals the file's [`digest`].
    pub fn finish(self) -> [u8; 32] {
        self.hasher.finalize().into()
    }

    /// Reads the part of `file` that follows the added blocks, and returns the digest of the whole file.
    ///
    /// The first block is read last. A writer may therefore add that block as zeros, and fill it in at the
    /// end.
    pub fn of_file(mut self, file: &File) -> io::Result<[u8; 32]> {
        let length = file.metadata()?.len();
        let unread = self.end.max(BLOCK_BYTES).min(length);
        self.add_range(file, 0, unread..length, drop)?;
        self.add_range(file, 0, 0..BLOCK_BYTES.min(length), drop)?;
        Ok(self.hasher.finalize().into())
    }

    /// Reads the data in `range` of `file`, and adds it with offsets that count from `base`.
    fn add_range(
        &mut self,
        file: &File,
        base: u64,
        range: Range<u64>,
        mut visit: impl FnMut(Range<u64>),
    ) -> io::Result<()> {
        let read_length = |bytes: u64| usize::try_from(bytes).unwrap_or(usize::MAX).min(MAX_READ_BYTES);
        let mut buffer = vec![0; read_length(range.end - range.start)];
        let mut position = range.start;
        for extent in extents(file, range.clone()) {
            let Range { start, end } = extent?;
            visit(start..end);
            // A filesystem with small blocks can have holes inside a block, so the extent is widened to
            // blocks.
            position = position.max(start - start % BLOCK_BYTES);
            let aligned_end = end.next_multiple_of(BLOCK_BYTES).min(range.end);
            while position < end {
                let part = &mut buffer[..read_length(aligned_end - position)];
                file.read_exact_at(part, position)?;
                self.add(position - base, part);
                position += part.len() as u64;
            }
        }
        Ok(())
    }
}

/// Returns `block` without the units of zeros at its end.
fn trim_zeros(block: &[u8]) -> &[u8] {
    let last_used = block.chunks(TRIM_UNIT).rposition(|unit| unit != &[0; TRIM_UNIT][..unit.len()]);
    let length = last_used.map_or(0, |index| (index + 1) * TRIM_UNIT);
    &block[..length.min(block.len())]
}

#[test]
fn zeros_and_holes_are_the_same_and_any_other_byte_counts() {
    // The digest of a range at `base` that has `zeros` written zeros, one other byte at `offset`, and holes
    // elsewhere.
    let digest_of = |zeros: usize, offset: u64, base: u64| {
        let file = tempfile::tempfile().unwrap();
        file.write_all_at(&vec![0; zeros], base).unwrap();
        file.write_all_at(b"x", base + offset).unwrap();
        file.set_len(base + 999_999).unwrap();
        digest(&file, base..base + 999_999).unwrap()
    };
    assert_eq!(digest_of(0, 500_000, 0), digest_of(999_999, 500_000, 8192));
    assert_ne!(digest_of(0, 500_000, 0), digest_of(0, 504_096, 0));
    assert_ne!(digest_of(0, 999_997, 0), digest_of(0, 999_998, 0));
}

#[test]
fn every_byte_of_a_file_counts_wherever_it_is_in_its_block() {
    let file = tempfile::tempfile().unwrap();
    file.set_len(9000).unwrap();
    let digests = (0..9000).map(|offset| {
        file.write_all_at(b"x", offset).unwrap();
        let digest = Digest::default().of_file(&file).unwrap();
        file.write_all_at(b"\0", offset).unwrap();
        digest
    });
    assert_eq!(digests.collect::<std::collections::HashSet<_>>().len(), 9000);
}
