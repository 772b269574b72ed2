//! Tells whether a filesystem's holes show which pages of a file were written.

use std::fs::File;
use std::io;
use std::path::Path;

use rustix::fs::fstatfs;

use crate::sys::inherits_extent_size;

const PAGE_BYTES: libc::c_long = 4096;
const EXACT_FILESYSTEMS: [libc::c_long; 3] =
    [libc::EXT4_SUPER_MAGIC, libc::XFS_SUPER_MAGIC, libc::BTRFS_SUPER_MAGIC];

/// Returns whether the extents of a new file in `dir` are exactly the pages that were written to the file.
///
/// POSIX does not promise that, and no quick experiment can prove it, so only known filesystems qualify.
/// ZFS turns written zeros into holes, tmpfs may allocate huge pages, and a FUSE or network filesystem may
/// report no holes at all. Where XFS allocates ahead of a write, the spare blocks count as data for as long
/// as they are in the page cache.
pub fn has_exact_holes(dir: &Path) -> io::Result<bool> {
    let dir = File::open(dir)?;
    let filesystem = fstatfs(&dir)?;
    Ok(EXACT_FILESYSTEMS.contains(&filesystem.f_type)
        && filesystem.f_bsize <= PAGE_BYTES
        && !inherits_extent_size(&dir))
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    #[test]
    fn holes_are_exact_on_ext4_and_xfs_but_not_on_tmpfs_or_under_an_extent_size_hint() {
        assert!(!has_exact_holes("/dev/shm".as_ref()).unwrap());
        for (mkfs, is_exact) in
            [("mkfs.ext4 -b 4096", true), ("mkfs.xfs", true), ("mkfs.xfs -d extszinherit=256", false)]
        {
            let root = tempfile::tempdir().unwrap();
            let sh = |script: &str| {
                let status = Command::new("sh").args(["-ec", script]).current_dir(&root).status();
                assert!(status.unwrap().success(), "{script}");
            };
            sh(&format!("truncate -s 300M image; {mkfs} -q image; mkdir fs; mount -o loop image fs"));
            let answer = has_exact_holes(&root.path().join("fs"));
            sh("umount fs");
            assert_eq!(answer.unwrap(), is_exact, "{mkfs}");
        }
    }
}
