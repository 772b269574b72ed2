//! Finds out what other programs have written to a container's root filesystem on the host.
//!
//! The same directory also holds the files that Smolder has written back. So after each write-back, Smolder notes the inode
//! and the change time of every entry. Whatever differs from those *stamps* later is another program's write.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;

use sha2::{Digest, Sha256};
use smolder_proto::Entry;
use smolder_upper::{DirSource, Source};

use crate::barrier::MARKER;
use crate::delta::is_dir;

/// The number that stands for the root directory. No inode has it.
pub const ROOT: u64 = 0;

/// The inode number of an entry's directory, and the entry's name.
type Key = (u64, Vec<u8>);

/// The [version](Source::version) of each entry of a tree.
#[derive(Clone, Default, PartialEq)]
pub struct Stamps(BTreeMap<Key, u128>);

pub fn inode_of(version: u128) -> u64 {
    (version >> 64) as u64
}

/// Calls `visit` with the key, the version and the status of each entry under `root`, in a fixed order.
fn walk(root: &Path, mut visit: impl FnMut(Key, u128, &Entry)) -> io::Result<()> {
    let mut source = DirSource::open(root)?;
    let sorted_names = |source: &mut DirSource| {
        source.names().map(|mut names| {
            names.sort_unstable();
            names
        })
    };
    let mut open = vec![(ROOT, sorted_names(&mut source)?)];
    while let Some((dir, names)) = open.last_mut() {
        let dir = *dir;
        let Some(name) = names.pop() else {
            open.pop();
            source.leave()?;
            continue;
        };
        if dir == ROOT && name == MARKER.as_bytes() {
            continue;
        }
        let (Some(found), Some(version)) = (source.find(&name)?, source.version()) else { continue };
        if is_dir(&found.entry) {
            source.enter(&name);
            open.push((inode_of(version), sorted_names(&mut source)?));
        }
        visit((dir, name), version, &found.entry);
    }
    Ok(())
}

/// Returns a digest that changes when a file under `root` does. A directory's change time does not count, because a
/// write-back renews that even if it changes nothing.
pub fn fingerprint(root: &Path) -> io::Result<String> {
    let mut hash = Sha256::new();
    walk(root, |(dir, name), version, entry| {
        let version = if is_dir(entry) { inode_of(version).into() } else { version };
        let Entry { mode, uid, gid, mtime_seconds, mtime_nanos, .. } = entry;
        hash.update(format!("{dir} {version} {mode} {uid} {gid} {mtime_seconds} {mtime_nanos} "));
        hash.update([&name[..], b"\0"].concat());
    })?;
    Ok(hex::encode(hash.finalize()))
}

impl Stamps {
    pub fn take(root: &Path) -> io::Result<Self> {
        let mut stamps = BTreeMap::new();
        walk(root, |key, version, _| stamps.extend([(key, version)]))?;
        Ok(Self(stamps))
    }

    /// Returns the stamp of the entry `name` in the directory with the inode number `dir`.
    pub fn get(&self, dir: u64, name: &[u8]) -> Option<u128> {
        self.0.get(&(dir, name.into())).copied()
    }

    /// Returns the names that have stamps in the directory with the inode number `dir`.
    pub fn names_in(&self, dir: u64) -> impl Iterator<Item = Vec<u8>> {
        let entries = self.0.range((dir, Vec::new())..).take_while(move |((other, _), _)| *other == dir);
        entries.map(|((_, name), _)| name.clone())
    }

    /// Restores the old stamp of each entry that the host changed and this write-back left alone, so that the guest still gets
    /// the change. `earlier` is from the end of the previous write-back, and `before` from the start of this one.
    pub fn keep_changes(&mut self, earlier: &Self, before: &Self) {
        for key in earlier.0.keys().chain(before.0.keys()) {
            if self.0.get(key) == before.0.get(key) {
                match earlier.0.get(key) {
                    Some(&version) => self.0.insert(key.clone(), version),
                    None => self.0.remove(key),
                };
            }
        }
    }

    /// Appends each entry as its directory, its version, the length of its name, and its name.
    pub fn encode(&self, bytes: &mut Vec<u8>) {
        for ((dir, name), version) in &self.0 {
            bytes.extend(dir.to_le_bytes());
            bytes.extend(version.to_le_bytes());
            bytes.extend((name.len() as u64).to_le_bytes());
            bytes.extend(name);
        }
    }

    pub fn decode(mut bytes: &[u8]) -> Option<Self> {
        let mut stamps = BTreeMap::new();
        while let Some((dir, rest)) = bytes.split_first_chunk() {
            let (version, rest) = rest.split_first_chunk()?;
            let (length, rest) = rest.split_first_chunk()?;
            let name;
            (name, bytes) = rest.split_at_checked(u64::from_le_bytes(*length).try_into().ok()?)?;
            stamps.insert((u64::from_le_bytes(*dir), name.into()), u128::from_le_bytes(*version));
        }
        Some(Self(stamps))
    }
}
