//! Copies a directory tree to another filesystem, with its hard links, its attributes and exactly its holes.
//!
//! `cp -a` would not do, because some of its versions turn written zeros into holes. In a memory layer, a hole stands
//! for an unchanged page.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::{MetadataExt, PermissionsExt, lchown, symlink};
use std::path::{Path, PathBuf};

use rustix::fs::{
    AtFlags, CWD, FileType, Mode, Timespec, Timestamps, XattrFlags, lgetxattr, llistxattr, lsetxattr,
    mknodat, utimensat,
};

use super::file::allocate;
use crate::drive_disk;
use crate::layout::snapshot::MERGE_RESERVATION;
use crate::layout::store::RESERVE;

/// The most that Linux allows for the value of an extended attribute, and for a file's list of them.
const MAX_XATTR_BYTES: usize = 64 << 10;
/// The names of the files that are preallocated with `fallocate`. Their copies must be preallocated too.
const PREALLOCATED: [&str; 3] = [drive_disk::DISK, MERGE_RESERVATION, RESERVE];

/// Copies trees, and keeps the hard links among all of them.
#[derive(Default)]
pub struct Copier {
    /// The first copy of each file that has several names, by the original's inode number.
    copies: HashMap<u64, PathBuf>,
}

impl Copier {
    /// Copies the file or tree `source` to `target`, which must not exist.
    pub fn copy(&mut self, source: &Path, target: &Path) -> io::Result<()> {
        let metadata = source.symlink_metadata()?;
        if !metadata.is_dir() && metadata.nlink() > 1 {
            match self.copies.entry(metadata.ino()) {
                Entry::Occupied(copy) => return fs::hard_link(copy.get(), target),
                Entry::Vacant(entry) => entry.insert(target.into()),
            };
        }
        match FileType::from_raw_mode(metadata.mode()) {
            FileType::Directory => {
                fs::create_dir(target)?;
                // Listing first keeps a deep tree from holding a descriptor for each level.
                let names = fs::read_dir(source)?.map(|entry| Ok(entry?.file_name()));
                for name in names.collect::<io::Result<Vec<_>>>()? {
                    self.copy(&source.join(&name), &target.join(&name))?;
                }
            }
            FileType::RegularFile => copy_data(source, target, &metadata)?,
            FileType::Symlink => symlink(fs::read_link(source)?, target)?,
            kind => mknodat(CWD, target, kind, Mode::empty(), metadata.rdev())?,
        }
        copy_attributes(source, target, &metadata)
    }
}

fn copy_data(source_path: &Path, target: &Path, metadata: &Metadata) -> io::Result<()> {
    let mut source = &File::open(source_path)?;
    let mut target = File::create_new(target)?;
    target.set_len(metadata.len())?;
    let has_all_blocks = metadata.blocks() * 512 >= metadata.len();
    if has_all_blocks && PREALLOCATED.iter().any(|name| source_path.ends_with(name)) {
        allocate(&target, 0..metadata.len())?;
    }
    for extent in smolder_sparse::extents(source, 0..metadata.len()) {
        let extent = extent?;
        source.seek(SeekFrom::Start(extent.start))?;
        target.seek(SeekFrom::Start(extent.start))?;
        io::copy(&mut source.take(extent.end - extent.start), &mut target)?;
    }
    Ok(())
}

/// Gives `target` the owner, mode, extended attributes and times of `source`, whose status is `metadata`.
pub fn copy_attributes(source: &Path, target: &Path, metadata: &Metadata) -> io::Result<()> {
    // A change of the owner clears the setuid bit and the capabilities, so it comes first.
    lchown(target, Some(metadata.uid()), Some(metadata.gid()))?;
    if !metadata.is_symlink() {
        fs::set_permissions(target, Permissions::from_mode(metadata.mode()))?;
    }
    let mut names = vec![0; MAX_XATTR_BYTES];
    let length = llistxattr(source, &mut names)?;
    for name in names[..length].split(|&byte| byte == 0).filter(|name| !name.is_empty()) {
        let mut value = vec![0; MAX_XATTR_BYTES];
        let length = lgetxattr(source, name, &mut value)?;
        lsetxattr(target, name, &value[..length], XattrFlags::empty())?;
    }
    let times = Timestamps {
        last_access: Timespec { tv_sec: metadata.atime(), tv_nsec: metadata.atime_nsec() },
        last_modification: Timespec { tv_sec: metadata.mtime(), tv_nsec: metadata.mtime_nsec() },
    };
    Ok(utimensat(CWD, target, &times, AtFlags::SYMLINK_NOFOLLOW)?)
}
