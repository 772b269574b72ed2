//! Finds out what other programs have written to a container's root filesystem on the host.
//!
//! The same directory also holds the files that Smolder has written back. So after each write-back, Smolder notes the inode
//! and the change time of every entry. Whatever differs from those *stamps* later is another program's write.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;

use sha2::{Digest, Sha256};
use smolder_proto::{Entry, Extent};
use smolder_upper::{DirSource, Found, Source};

use crate::delta::{is_dir, whiteout};

/// The number that stands for the root directory. No inode has it.
const ROOT: u64 = 0;

/// A file of Smolder's own in the root directory, which the guest is never given.
pub const USAGE_FILE: &str = ".smolder-usage";

/// The inode number of an entry's directory, and the entry's name.
type Key = (u64, Vec<u8>);

/// The [version](Source::version) of each entry of a tree.
#[derive(Clone, Default, PartialEq)]
pub struct Stamps(BTreeMap<Key, u128>);

fn inode_of(version: u128) -> u64 {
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

/// The [`Source`] for an upper that has the changes to a tree since its stamps were taken.
pub struct HostWrites {
    tree: DirSource,
    stamps: Stamps,
    /// The directories from the root down to the current one. A directory that had no stamp is `None`.
    dirs: Vec<Option<u64>>,
    /// The directory that was found last, if it had a stamp.
    found_dir: Option<u64>,
    is_found_removed: bool,
}

impl HostWrites {
    pub fn open(root: &Path, stamps: Stamps) -> io::Result<Self> {
        Ok(Self {
            tree: DirSource::open(root)?,
            stamps,
            dirs: Vec::new(),
            found_dir: Some(ROOT),
            is_found_removed: false,
        })
    }

    fn current_dir(&self) -> Option<u64> {
        self.dirs.last().copied().flatten()
    }
}

impl Source for HostWrites {
    fn find_root(&mut self) -> io::Result<Found> {
        self.tree.find_root()
    }

    fn find(&mut self, name: &[u8]) -> io::Result<Option<Found>> {
        if self.current_dir() == Some(ROOT) && name == USAGE_FILE.as_bytes() {
            return Ok(None);
        }
        let stamp = self.current_dir().and_then(|dir| self.stamps.0.get(&(dir, name.into())).copied());
        let found = self.tree.find(name)?;
        let version = self.tree.version();
        self.is_found_removed = found.is_none();
        self.found_dir = version.map(inode_of).filter(|&inode| stamp.map(inode_of) == Some(inode));
        Ok(match found {
            None => stamp.map(|_| whiteout()),
            Some(found) if !is_dir(&found.entry) && version == stamp => None,
            // A directory that has taken the place of another has none of the other's entries.
            Some(mut found) => {
                found.entry.opaque = is_dir(&found.entry) && stamp.is_some() && self.found_dir.is_none();
                Some(found)
            }
        })
    }

    fn describe(&mut self, entry: &mut Entry) -> io::Result<()> {
        if self.is_found_removed {
            return Ok(());
        }
        self.tree.describe(entry)?;
        crate::xattrs::for_guest(entry);
        // The guest already has what is in a directory that was opaque before.
        entry.opaque &= self.found_dir.is_none();
        Ok(())
    }

    fn next_extent(&mut self) -> io::Result<Option<Extent>> {
        self.tree.next_extent()
    }

    fn enter(&mut self, name: &[u8]) {
        self.tree.enter(name);
        self.dirs.push(self.found_dir);
    }

    fn names(&mut self) -> io::Result<Vec<Vec<u8>>> {
        let mut names = self.tree.names()?;
        if let Some(dir) = self.current_dir() {
            let stamped =
                self.stamps.0.range((dir, Vec::new())..).take_while(|((other, _), _)| *other == dir);
            names.extend(stamped.map(|((_, name), _)| name.clone()));
        }
        Ok(names)
    }

    fn leave(&mut self) -> io::Result<()> {
        self.dirs.pop();
        self.tree.leave()
    }
}
