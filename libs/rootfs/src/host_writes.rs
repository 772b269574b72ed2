//! Reads what other programs have written to a container's root filesystem on the host.

use std::io;
use std::path::Path;

use serde::{Deserialize, Serialize};
use smolder_confine::Fd;
use smolder_proto::{Entry, Extent};
use smolder_upper::{DirSource, Found, Source};

use crate::barrier::MARKER;
use crate::delta::{is_dir, whiteout};
use crate::stamps::{ROOT, Stamps, inode_of};
use crate::xattrs;

/// A file of Smolder's own in the root directory, which the guest is never given.
pub const USAGE_FILE: &str = ".smolder-usage";

/// The open directory that has the host's writes. It can be given to a parser process.
#[derive(Serialize, Deserialize)]
pub struct HostWrites {
    dir: Fd,
    /// The encoded [`Stamps`] of the directory, unless everything in it is a write of the host's.
    stamps: Option<Vec<u8>>,
}

impl HostWrites {
    /// Opens the upper directory of one of Smolder's own containerd snapshots.
    pub fn of_upper(path: &Path) -> io::Result<Self> {
        Ok(Self { dir: Fd::open(path)?, stamps: None })
    }

    pub(crate) fn since(dir: Fd, stamps: &Stamps) -> Self {
        let mut encoded = Vec::new();
        stamps.encode(&mut encoded);
        Self { dir, stamps: Some(encoded) }
    }

    /// Reads the writes as an upper.
    pub fn source(&self) -> io::Result<Box<dyn Source>> {
        let Some(stamps) = &self.stamps else { return Ok(Box::new(DirSource::open(&self.dir.path())?)) };
        let stamps = Stamps::decode(stamps).ok_or(io::ErrorKind::InvalidData)?;
        Ok(Box::new(ChangedEntries::open(&self.dir.path(), stamps)?))
    }
}

/// The [`Source`] for an upper that has the changes to a tree since its stamps were taken.
struct ChangedEntries {
    tree: DirSource,
    stamps: Stamps,
    /// The directories from the root down to the current one. A directory that had no stamp is `None`.
    dirs: Vec<Option<u64>>,
    /// The directory that was found last, if it had a stamp.
    found_dir: Option<u64>,
    is_found_removed: bool,
}

impl ChangedEntries {
    fn open(root: &Path, stamps: Stamps) -> io::Result<Self> {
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

impl Source for ChangedEntries {
    fn find_root(&mut self) -> io::Result<Found> {
        self.tree.find_root()
    }

    fn find(&mut self, name: &[u8]) -> io::Result<Option<Found>> {
        if self.current_dir() == Some(ROOT) && [USAGE_FILE, MARKER].map(str::as_bytes).contains(&name) {
            return Ok(None);
        }
        let stamp = self.current_dir().and_then(|dir| self.stamps.get(dir, name));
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
        xattrs::hide_trusted(entry);
        xattrs::for_guest(entry);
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
            names.extend(self.stamps.names_in(dir));
        }
        Ok(names)
    }

    fn leave(&mut self) -> io::Result<()> {
        self.dirs.pop();
        self.tree.leave()
    }
}
