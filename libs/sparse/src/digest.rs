//! A digest of a file's content that takes no time for holes, and does not depend on where they are.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use sha2::{Digest as _, Sha256};

const BLOCK: usize = 4096;
const BLOCK_BYTES: u64 = BLOCK as u64;
/// The zeros that end a block are left out in lines of this length. Most of a small file's block is such.
const LINE: usize = 64;

/// The SHA-256 of the blocks that are not zeros, each after its offset and its length.
#[derive(Default)]
pub struct Digest {
    hash: Sha256,
    end: u64,
}

/// Of `range` alone, which begins on a block.
pub fn digest(file: &File, range: Range<u64>) -> io::Result<[u8; 32]> {
    let mut digest = Digest::default();
    digest.read(file, range.start, range)?;
    Ok(digest.hash.finalize().into())
}

impl Digest {
    /// Takes whole blocks, in order, as they are written. What lies between them must stay zeros.
    pub fn add(&mut self, offset: u64, blocks: &[u8]) {
        for (block, offset) in blocks.chunks(BLOCK).zip((offset..).step_by(BLOCK)) {
            if let Some(last) = block.chunks(LINE).rposition(|line| line != &[0; LINE][..line.len()]) {
                let used = &block[..block.len().min((last + 1) * LINE)];
                self.hash.update([offset, used.len() as u64].map(u64::to_le_bytes).as_flattened());
                self.hash.update(used);
            }
        }
        self.end = offset + blocks.len() as u64;
    }

    /// Reads what has not been added, and last the first block, which a writer may thus leave as zeros until the end.
    pub fn of_file(mut self, file: &File) -> io::Result<[u8; 32]> {
        let length = file.metadata()?.len();
        self.read(file, 0, self.end.max(BLOCK_BYTES).min(length)..length)?;
        self.read(file, 0, 0..BLOCK_BYTES.min(length))?;
        Ok(self.hash.finalize().into())
    }

    fn read(&mut self, file: &File, base: u64, range: Range<u64>) -> io::Result<()> {
        let most = |bytes: u64| usize::try_from(bytes).map_or(64 * BLOCK, |bytes| bytes.min(64 * BLOCK));
        let (mut buffer, mut position) = (vec![0; most(range.end - range.start)], range.start);
        for extent in crate::extents(file, range.clone()) {
            let Range { start, end } = extent?;
            position = position.max(start - start % BLOCK_BYTES);
            while position < end {
                let part = &mut buffer[..most(end.next_multiple_of(BLOCK_BYTES).min(range.end) - position)];
                file.read_exact_at(part, position)?;
                self.add(position - base, part);
                position += part.len() as u64;
            }
        }
        Ok(())
    }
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

#[test]
fn every_byte_of_a_file_counts_wherever_it_is_in_its_block() {
    let file = tempfile::tempfile().unwrap();
    file.set_len(9000).unwrap();
    let digests = (0..9000).map(|at| {
        file.write_all_at(b"x", at).unwrap();
        let digest = Digest::default().of_file(&file).unwrap();
        file.write_all_at(b"\0", at).unwrap();
        digest
    });
    assert_eq!(digests.collect::<std::collections::HashSet<_>>().len(), 9000);
}
