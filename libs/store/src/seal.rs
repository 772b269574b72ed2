//! The digest of a whole blob or image disk.
//!
//! Most of an image disk is its blobs' data, which was hashed while each blob was written. So that a new disk need not be read,
//! its digest is built from the digests of those *parts*, and from those of the ranges between the parts.

use std::fs::File;
use std::io;
use std::ops::Range;

use rustix::fs::{XattrFlags, fgetxattr, fsetxattr};
use sha2::{Digest as _, Sha256};
use smolder_sparse::{Digest, digest, digest_after_first_block};

/// The attribute of a blob that holds the offset at which its hashed data ends, and the digest of that data.
const DATA_ATTRIBUTE: &str = "user.smolder.data";
/// A blob's data begins after its first block.
const DATA_START: u64 = 4096;
/// A smaller part is quick to read, and is not worth its place in the record.
const MIN_PART_BYTES: u64 = 1 << 20;
/// The record must fit in an extended attribute on every filesystem.
const MAX_PARTS: usize = 100;

/// A file's digest, and what is needed to compute that digest again.
pub struct Seal {
    pub(crate) digest: [u8; 32],
    /// The parts, in ascending order. With none, the digest is that of [`Digest::of_file`].
    pub(crate) parts: Vec<Range<u64>>,
}

impl From<[u8; 32]> for Seal {
    fn from(digest: [u8; 32]) -> Self {
        Self { digest, parts: Vec::new() }
    }
}

impl Seal {
    /// Notes on a new blob what [`Digest::so_far`] returned after the blob's data. If the note cannot be stored, the only cost is
    /// that [`Self::of_disk`] reads the data.
    pub fn note_data(blob: &File, (end, digest): (u64, [u8; 32])) {
        let note = [&end.to_le_bytes()[..], &digest].concat();
        let _ = fsetxattr(blob, DATA_ATTRIBUTE, &note, XattrFlags::empty());
    }

    /// Returns the seal of a new disk. `areas` has, for each of `blobs`, the range of the disk that its data was copied to.
    pub fn of_disk(disk: &File, blobs: &[File], areas: &[Range<u64>]) -> io::Result<Self> {
        let known = blobs.iter().zip(areas).filter_map(|(blob, area)| known_part(blob, area));
        let (parts, digests): (Vec<_>, Vec<_>) = known.take(MAX_PARTS).unzip();
        Ok(Self { digest: combine(disk, &parts, |index| Ok(digests[index]))?, parts })
    }

    /// Reads all of a file that has these parts, and returns its seal.
    pub(crate) fn read(file: &File, parts: Vec<Range<u64>>) -> io::Result<Self> {
        let digest = combine(file, &parts, |index| digest_after_first_block(file, parts[index].clone()))?;
        Ok(Self { digest, parts })
    }
}

/// Returns the range of the disk for which a blob has noted a digest, with that digest.
fn known_part(blob: &File, area: &Range<u64>) -> Option<(Range<u64>, [u8; 32])> {
    let mut note = [0; 40];
    let length = fgetxattr(blob, DATA_ATTRIBUTE, &mut note).ok()?;
    let (end, digest) = note[..length].split_first_chunk()?;
    let bytes = u64::from_le_bytes(*end).checked_sub(DATA_START)?;
    let part = area.start..area.start.checked_add(bytes)?;
    (bytes >= MIN_PART_BYTES && part.end <= area.end).then_some((part, digest.try_into().ok()?))
}

/// `digest_of_part` returns the digest of the part with an index. The rest of the file is read.
fn combine(
    file: &File,
    parts: &[Range<u64>],
    digest_of_part: impl Fn(usize) -> io::Result<[u8; 32]>,
) -> io::Result<[u8; 32]> {
    if parts.is_empty() {
        return Digest::default().of_file(file);
    }
    let length = file.metadata()?.len();
    let mut hash = Sha256::new();
    let mut position = 0;
    for (index, part) in parts.iter().enumerate() {
        if !(position..=length).contains(&part.end) || !(position..=part.end).contains(&part.start) {
            return Err(io::ErrorKind::InvalidData.into());
        }
        hash.update(digest(file, position..part.start)?);
        hash.update(digest_of_part(index)?);
        position = part.end;
    }
    hash.update(digest(file, position..length)?);
    Ok(hash.finalize().into())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use super::*;
    use crate::integrity::{Depth, Finding, check, record_known};

    #[test]
    fn a_disk_that_was_sealed_unread_is_checked_in_every_range() {
        const MIB: u64 = 1 << 20;
        let disk = tempfile::tempfile().unwrap();
        let data = vec![7; 1 << 20];
        let areas = [DATA_START..2 * MIB, 2 * MIB..3 * MIB, 3 * MIB..4 * MIB];
        let blobs = [true, false, true].map(|is_noted| {
            let blob = tempfile::tempfile().unwrap();
            let mut digest = Digest::default();
            digest.add(DATA_START, &data);
            is_noted.then(|| Seal::note_data(&blob, digest.so_far()));
            blob
        });
        areas.iter().for_each(|area| disk.write_all_at(&data, area.start).unwrap());
        disk.set_len(5 * MIB).unwrap();
        let seal = Seal::of_disk(&disk, &blobs, &areas).unwrap();
        assert_eq!(seal.parts.len(), 2);
        record_known(&disk, seal).unwrap();

        for offset in (0..5 * MIB).step_by(1 << 19) {
            assert_eq!(check(&disk, Depth::Whole).unwrap(), Finding::Valid);
            let mut byte = [0];
            disk.read_exact_at(&mut byte, offset).unwrap();
            disk.write_all_at(b"x", offset).unwrap();
            assert_eq!(check(&disk, Depth::Whole).unwrap(), Finding::Changed, "{offset}");
            disk.write_all_at(&byte, offset).unwrap();
        }
        disk.set_len(3 * MIB).unwrap();
        assert_eq!(check(&disk, Depth::Whole).unwrap(), Finding::Changed);
    }
}
