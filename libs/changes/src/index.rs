//! An upper rebuilt from its pieces. The entries are in memory, and the files' data is in a temporary spool file.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use rustix::fs::FileType;
use smolder_proto::{Entry, Extent, Piece, piece};

use crate::error::Error;

/// The most memory that names and attributes may take in an index, and again in a comparison.
pub(crate) const MAX_METADATA_BYTES: usize = 1 << 30;
/// The largest total size, holes included, of the files that come with their data.
const MAX_SPOOL_BYTES: u64 = 1 << 40;
const SPOOL_ALIGNMENT: u64 = 4096;
const MAX_NAME_BYTES: usize = 255;
/// What an extended attribute is charged beyond its name and value.
const XATTR_OVERHEAD_BYTES: usize = 64;

/// The entries of an upper, as a guest has reported them.
pub struct TreeIndex {
    /// The first node is the root.
    nodes: Vec<Node>,
    spool: File,
    spool_bytes: u64,
    /// The directories from the root down to the latest entry.
    ancestors: Vec<usize>,
    /// The first node of each group of hard links.
    link_groups: BTreeMap<u64, usize>,
    metadata_bytes: usize,
}

pub(crate) struct Node {
    pub entry: Entry,
    pub children: BTreeMap<Vec<u8>, usize>,
    /// Where a file's data begins in the spool. It means nothing if the entry has a digest in place of data.
    pub spool_offset: u64,
}

pub(crate) fn file_type(entry: &Entry) -> FileType {
    FileType::from_raw_mode(entry.mode)
}

fn is_valid_name(name: &[u8]) -> bool {
    !matches!(name, b"" | b"." | b"..")
        && name.len() <= MAX_NAME_BYTES
        && !name.contains(&b'/')
        && !name.contains(&0)
}

/// Returns about how much memory a node takes.
fn node_bytes(name: &[u8], entry: &Entry) -> usize {
    let xattrs = entry.xattrs.iter().map(|xattr| XATTR_OVERHEAD_BYTES + xattr.name.len() + xattr.value.len());
    size_of::<Node>() + name.len() + entry.target.len() + entry.digest.len() + xattrs.sum::<usize>()
}

impl TreeIndex {
    /// Creates an empty index, whose spool is an unnamed file in `spool_dir`.
    pub fn new(spool_dir: &Path) -> io::Result<Self> {
        Ok(Self {
            nodes: Vec::new(),
            spool: tempfile::tempfile_in(spool_dir)?,
            spool_bytes: 0,
            ancestors: Vec::new(),
            link_groups: BTreeMap::new(),
            metadata_bytes: 0,
        })
    }

    /// Adds the next piece: an entry, or data of the latest entry.
    pub fn push(&mut self, piece: Piece) -> Result<(), Error> {
        match piece.kind.ok_or(Error::OutOfOrder)? {
            piece::Kind::Entry(entry) => self.push_entry(*entry),
            piece::Kind::Extent(extent) => self.push_extent(&extent),
        }
    }

    pub(crate) fn root(&self) -> Option<&Node> {
        self.nodes.first()
    }

    pub(crate) fn child(&self, directory: &Node, name: &[u8]) -> Option<&Node> {
        Some(&self.nodes[*directory.children.get(name)?])
    }

    pub(crate) fn spool(&self) -> &File {
        &self.spool
    }

    fn push_extent(&mut self, extent: &Extent) -> Result<(), Error> {
        let end = extent.offset.saturating_add(extent.bytes.len() as u64);
        let file = self.nodes.last().filter(|file| file.entry.digest.is_empty() && end <= file.entry.size);
        let offset = file.ok_or(Error::OutOfOrder)?.spool_offset + extent.offset;
        Ok(self.spool.write_all_at(&extent.bytes, offset)?)
    }

    fn push_entry(&mut self, mut entry: Entry) -> Result<(), Error> {
        let id = self.nodes.len();
        let name = std::mem::take(&mut entry.name);
        self.link_to_parent(id, &name, &entry)?;
        if !file_type(&entry).is_file() {
            entry.size = 0;
        }
        let (entry, spool_offset) = match self.earlier_link(id, entry.link_group) {
            Some(first) => (first.entry.clone(), first.spool_offset),
            None => {
                let spool_offset = self.reserve_spool(&entry)?;
                (entry, spool_offset)
            }
        };
        // A hard link takes as much memory as the entry that it repeats.
        self.metadata_bytes += node_bytes(&name, &entry);
        if self.metadata_bytes > MAX_METADATA_BYTES || self.spool_bytes > MAX_SPOOL_BYTES {
            return Err(Error::TooLarge);
        }
        if file_type(&entry).is_dir() {
            self.ancestors.push(id);
        }
        self.nodes.push(Node { entry, children: BTreeMap::new(), spool_offset });
        Ok(())
    }

    /// Enters node `id` in the directory that its depth implies. Only the first node, the root, has no parent.
    fn link_to_parent(&mut self, id: usize, name: &[u8], entry: &Entry) -> Result<(), Error> {
        let depth = entry.depth as usize;
        self.ancestors.truncate(depth);
        match self.ancestors.last() {
            None if id == 0 && depth == 0 && file_type(entry).is_dir() => Ok(()),
            Some(&parent) if is_valid_name(name) && self.ancestors.len() == depth => {
                self.nodes[parent].children.insert(name.into(), id);
                Ok(())
            }
            _ => Err(Error::OutOfOrder),
        }
    }

    /// Returns the earlier node that node `id` is a hard link to. Group 0 means that it has no other links.
    fn earlier_link(&mut self, id: usize, link_group: u64) -> Option<&Node> {
        if link_group == 0 {
            return None;
        }
        self.nodes.get(*self.link_groups.entry(link_group).or_insert(id))
    }

    /// Makes room in the spool for an entry that comes with data, and returns where that room begins.
    fn reserve_spool(&mut self, entry: &Entry) -> io::Result<u64> {
        let offset = self.spool_bytes;
        if entry.digest.is_empty() && entry.size > 0 {
            self.spool_bytes += entry.size.min(MAX_SPOOL_BYTES + 1).next_multiple_of(SPOOL_ALIGNMENT);
            self.spool.set_len(self.spool_bytes.min(MAX_SPOOL_BYTES))?;
        }
        Ok(offset)
    }
}
