//! Tells whether something has written to a snapshot's large files, without reading them.
//!
//! When such files are known to be valid, a digest of their lengths and modification times is stored in an
//! extended attribute. The attribute is the inode's, so it holds for every snapshot that links to the file.
//! Losing the attribute hides nothing: memory without one is read in full, and a writable disk's digest is
//! also in the checkpoint's list of checksums.

use std::io;
use std::os::unix::fs::MetadataExt;

use rustix::fs::{XattrFlags, getxattr, setxattr};
use rustix::io::Errno;
use sha2::{Digest, Sha256};
use smolder_store::integrity::Stamp;

use super::checksum_list::ChecksumList;
use super::dir::Dir;
use super::layers;
use super::names::{CHECKSUMS, MEMORY, SPILL, writable_disk_name};
use crate::error::Damage;

const ATTRIBUTE: &str = "user.smolder.sound";

/// The digest of the stamps of one or more files.
type StampDigest = [u8; 32];

/// Records that the snapshot's own memory is valid as it is. If that record is lost, the only cost is that
/// the memory is read once more.
pub fn mark_memory_verified(dir: Dir) {
    store(dir, MEMORY, memory_digest(dir, [MEMORY, CHECKSUMS]));
}

/// Returns whether the snapshot's base, or else its own memory, is as it was when it was last verified.
pub fn is_memory_verified(dir: Dir) -> bool {
    let names @ [memory, _] = layers::lowest_files(dir);
    load(dir, memory).is_ok_and(|stored| memory_digest(dir, names).is_ok_and(|digest| digest == stored))
}

/// Returns whether the filesystem has extended attributes, without which no memory counts as verified.
pub fn are_supported(dir: Dir) -> bool {
    let [memory, _] = layers::lowest_files(dir);
    load(dir, memory) != Err(Errno::OPNOTSUPP)
}

/// Stamps a checkpoint's writable disks. They get no checksum, which would have each checkpoint read them.
pub fn stamp_writable_disks(dir: Dir, list: &mut ChecksumList) -> io::Result<()> {
    for name in disk_names(dir, dir.has(SPILL))? {
        let digest = disk_digest(dir, &name)?;
        store(dir, &name, Ok(digest));
        list.disk_stamps.insert(name, hex::encode(digest));
    }
    Ok(())
}

/// Fails if something has written to a checkpoint's writable disk. A checkpoint of release 0.1.0 lists no
/// stamps, and its disks are checked against their attributes if they have any.
pub fn check_writable_disks(dir: Dir) -> io::Result<()> {
    let mut listed = ChecksumList::read(dir)?.disk_stamps;
    for name in disk_names(dir, listed.contains_key(SPILL))? {
        let digest = hex::encode(disk_digest(dir, &name)?);
        let stored = listed.remove(&name).or_else(|| load(dir, &name).ok().map(hex::encode));
        if stored.is_some_and(|stored| stored != digest) {
            return Err(Damage::DiskChanged(name).into());
        }
    }
    Ok(())
}

fn disk_names(dir: Dir, has_spill_file: bool) -> io::Result<impl Iterator<Item = String> + use<>> {
    let writable_disks = (0..dir.manifest()?.writable_disks).map(writable_disk_name);
    Ok(writable_disks.chain(has_spill_file.then(|| SPILL.into())))
}

/// Returns the digest for a memory file and its checksums. It covers their inode numbers, so it holds only
/// for this very pair of files.
fn memory_digest(dir: Dir, names: [&str; 2]) -> io::Result<StampDigest> {
    let mut hash = Sha256::new();
    for name in names {
        let metadata = dir.metadata(name)?;
        hash.update(encode(metadata.ino(), &Stamp::of(&metadata)));
    }
    Ok(hash.finalize().into())
}

/// Returns the digest for a writable disk. It leaves the inode number out, so it also holds for a copy.
fn disk_digest(dir: Dir, name: &str) -> io::Result<StampDigest> {
    Ok(Sha256::digest(encode(0, &Stamp::of(&dir.metadata(name)?))).into())
}

fn encode(inode: u64, stamp: &Stamp) -> String {
    format!("{inode} {} ", stamp.encode(' '))
}

/// Stores a digest if it can. A full disk is no reason to give up a snapshot that is whole.
fn store(dir: Dir, name: &str, digest: io::Result<StampDigest>) {
    if let Ok(digest) = digest {
        let _ = setxattr(dir.path(name), ATTRIBUTE, &digest, XattrFlags::empty());
    }
}

fn load(dir: Dir, name: &str) -> rustix::io::Result<StampDigest> {
    let mut digest = StampDigest::default();
    getxattr(dir.path(name), ATTRIBUTE, &mut digest)?;
    Ok(digest)
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, UNIX_EPOCH};

    use super::*;

    #[test]
    fn the_digests_keep_their_released_form() {
        let root = tempfile::tempdir().unwrap();
        let dir = Dir::new(root.path());
        let [memory, checksums] = [MEMORY, CHECKSUMS].map(|name| {
            let file = dir.create(name).unwrap();
            file.set_len(9).unwrap();
            file.set_modified(UNIX_EPOCH + Duration::new(7, 5)).unwrap();
            file.metadata().unwrap().ino()
        });
        let expected = Sha256::digest(format!("{memory} 9 7.5 {checksums} 9 7.5 "));
        assert_eq!(memory_digest(dir, [MEMORY, CHECKSUMS]).unwrap(), expected[..]);
        assert_eq!(disk_digest(dir, MEMORY).unwrap(), Sha256::digest("0 9 7.5 ")[..]);
    }
}
