//! Copies a sparse file, or a part of one, and keeps its holes.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::Path;

use rustix::fs::{Mode, OFlags, copy_file_range, ioctl_ficlone};
use rustix::io::Errno;

use crate::extents::extents;

/// Copies `range` of `source` to `target_offset` in `target`. The target must be on the same filesystem, and
/// must hold no data there yet, since holes are skipped and not written.
pub fn copy_range(source: &File, range: Range<u64>, target: &File, target_offset: u64) -> io::Result<()> {
    for extent in extents(source, range.clone()) {
        let Range { mut start, end } = extent?;
        let mut destination = target_offset + (start - range.start);
        while start < end {
            let length = usize::try_from(end - start).unwrap_or(usize::MAX);
            if copy_file_range(source, Some(&mut start), target, Some(&mut destination), length)? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
    }
    Ok(())
}

/// Makes the empty file `target` a copy of `source`, by reflink if the filesystem can.
pub fn copy(source: &File, target: &File) -> io::Result<()> {
    match ioctl_ficlone(target, source) {
        Err(Errno::OPNOTSUPP) => {
            let length = source.metadata()?.len();
            target.set_len(length)?;
            copy_range(source, 0..length, target, 0)
        }
        cloned => Ok(cloned?),
    }
}

/// Returns whether a [`copy`] within `dir` shares its blocks with its source.
pub fn shares_blocks(dir: &Path) -> io::Result<bool> {
    let open = || rustix::fs::open(dir, OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC, Mode::empty());
    Ok(ioctl_ficlone(open()?, open()?).is_ok())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{FileExt, MetadataExt};

    use super::*;

    const MIB: u64 = 1 << 20;

    fn sparse_file() -> File {
        let file = tempfile::tempfile().unwrap();
        file.write_all_at(b"first", MIB).unwrap();
        file.write_all_at(b"second", 50 * MIB).unwrap();
        file.set_len(100 * MIB).unwrap();
        file
    }

    fn read<const N: usize>(file: &File, offset: u64) -> [u8; N] {
        let mut bytes = [0; N];
        file.read_exact_at(&mut bytes, offset).unwrap();
        bytes
    }

    #[test]
    fn a_copy_has_the_same_bytes_length_and_holes() {
        let target = tempfile::tempfile().unwrap();
        copy(&sparse_file(), &target).unwrap();
        assert_eq!((&read(&target, MIB), &read(&target, 50 * MIB)), (b"first", b"second"));
        let metadata = target.metadata().unwrap();
        assert_eq!(metadata.len(), 100 * MIB);
        assert!(metadata.blocks() * 512 < 5 * MIB);
    }

    #[test]
    fn a_range_lands_at_its_offset_and_stops_at_its_end() {
        let target = tempfile::tempfile().unwrap();
        copy_range(&sparse_file(), MIB..50 * MIB + 3, &target, 4096).unwrap();
        assert_eq!((&read(&target, 4096), &read(&target, 49 * MIB + 4096)), (b"first", b"sec"));
        assert_eq!(target.metadata().unwrap().len(), 49 * MIB + 4096 + 3);
    }
}
