//! A digest of a file's content that takes no time for holes, and does not depend on where they are.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use sha2::{Digest, Sha256};

const BLOCK: usize = 4096;

/// The SHA-256 of the blocks of `range` that are not zeros, each after its offset in the range. It begins on a block.
pub fn digest(file: &File, range: Range<u64>) -> io::Result<[u8; 32]> {
    let length = usize::try_from(range.end - range.start).map_or(64 * BLOCK, |length| length.min(64 * BLOCK));
    let (mut hash, mut buffer, mut position) = (Sha256::new(), vec![0; length], range.start);
    for extent in crate::extents(file, range.clone()) {
        let Range { start, end } = extent?;
        position = position.max(start - start % BLOCK as u64);
        while position < end {
            let rest = end.next_multiple_of(BLOCK as u64).min(range.end) - position;
            let part = &mut buffer[..usize::try_from(rest).map_or(length, |rest| rest.min(length))];
            file.read_exact_at(part, position)?;
            for block in part.chunks(BLOCK) {
                if block != &[0; BLOCK][..block.len()] {
                    hash.update((position - range.start).to_le_bytes());
                    hash.update(block);
                }
                position += block.len() as u64;
            }
        }
    }
    Ok(hash.finalize().into())
}

#[test]
fn zeros_and_holes_are_the_same_and_any_other_byte_counts() {
    let of = |length: usize, at: u64, base: u64| {
        let file = tempfile::tempfile().unwrap();
        file.write_all_at(&vec![0; length], base).and(file.write_all_at(b"x", base + at)).unwrap();
        file.set_len(base + 999_999).unwrap();
        digest(&file, base..base + 999_999).unwrap()
    };
    assert_eq!(of(0, 500_000, 0), of(999_999, 500_000, 8192));
    assert_ne!(of(0, 500_000, 0), of(0, 504_096, 0));
    assert_ne!(of(0, 999_997, 0), of(0, 999_998, 0));
}
