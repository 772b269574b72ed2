//! An upper rebuilt from its pieces. The entries are in memory, and the files' data is in a temporary spool file.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use rustix::fs::FileType;
use smolder_proto::{Entry, Extent, Piece, Xattr, piece};

use smolder_upper::Extents;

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
    /// The nodes of each group of hard links.
    link_groups: BTreeMap<u64, Vec<usize>>,
    metadata_bytes: usize,
}

pub(crate) struct Node {
    pub entry: Entry,
    /// The node's directory, and its name there. The root has neither.
    link: Option<(usize, Vec<u8>)>,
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
    let xattrs = entry.xattrs.iter().map(xattr_bytes);
    size_of::<Node>() + 2 * name.len() + entry.target.len() + entry.digest.len() + xattrs.sum::<usize>()
}

fn xattr_bytes(xattr: &Xattr) -> usize {
    XATTR_OVERHEAD_BYTES + xattr.name.len() + xattr.value.len()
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

    /// Adds the next piece: an entry, or an extended attribute or data of the latest entry.
    pub fn push(&mut self, piece: Piece) -> Result<(), Error> {
        match piece.kind.ok_or(Error::OutOfOrder)? {
            piece::Kind::Entry(entry) => self.push_entry(*entry),
            piece::Kind::Xattr(xattr) => self.push_xattr(xattr),
            piece::Kind::Extent(extent) => self.push_extent(&extent),
            piece::Kind::DiskRun(_) => Err(Error::OutOfOrder),
        }
    }

    /// Returns the paths of the files that have one of these names and came with a digest in place of their data.
    pub fn files_without_data(&self, names: &[&str]) -> impl Iterator<Item = PathBuf> {
        let is_wanted = |node: &&Node| {
            let has_name =
                |(_, name): &(usize, Vec<u8>)| names.iter().any(|wanted| wanted.as_bytes() == name);
            !node.entry.digest.is_empty() && node.link.as_ref().is_some_and(has_name)
        };
        self.nodes.iter().filter(is_wanted).map(|node| self.path_of(node))
    }

    /// Replaces the regular file at `path` with the one that a later read, `other`, has there with its data. Does
    /// nothing unless both have such a file.
    pub fn take_file_from(&mut self, other: &Self, path: &Path) -> Result<(), Error> {
        let Some((id, source)) = self.find_file(path).zip(other.find_file(path)) else { return Ok(()) };
        let source = &other.nodes[source];
        if !source.entry.digest.is_empty() {
            return Ok(());
        }
        let spool_offset = self.reserve_spool(&source.entry)?;
        if self.spool_bytes > MAX_SPOOL_BYTES {
            return Err(Error::TooLarge);
        }
        let mut extents = Extents::new(source.spool_offset, source.entry.size);
        while let Some(extent) = extents.next(&other.spool)? {
            self.spool.write_all_at(&extent.bytes, spool_offset + extent.offset)?;
        }
        let node = &mut self.nodes[id];
        node.entry = Entry { link_group: 0, ..source.entry.clone() };
        node.spool_offset = spool_offset;
        Ok(())
    }

    /// Returns the paths of a group of hard links.
    pub(crate) fn hard_links(&self, link_group: u64) -> impl Iterator<Item = PathBuf> {
        self.link_groups.get(&link_group).into_iter().flatten().map(|&id| self.path_of(&self.nodes[id]))
    }

    fn find_file(&self, path: &Path) -> Option<usize> {
        let id =
            path.iter().try_fold(0, |id, name| self.nodes.get(id)?.children.get(name.as_bytes()).copied())?;
        file_type(&self.nodes.get(id)?.entry).is_file().then_some(id)
    }

    fn path_of(&self, node: &Node) -> PathBuf {
        let links =
            std::iter::successors(node.link.as_ref(), |(parent, _)| self.nodes[*parent].link.as_ref());
        let names: Vec<_> = links.map(|(_, name)| OsStr::from_bytes(name)).collect();
        names.into_iter().rev().collect()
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

    fn push_xattr(&mut self, xattr: Xattr) -> Result<(), Error> {
        self.metadata_bytes += xattr_bytes(&xattr);
        if self.metadata_bytes > MAX_METADATA_BYTES {
            return Err(Error::TooLarge);
        }
        self.nodes.last_mut().ok_or(Error::OutOfOrder)?.entry.xattrs.push(xattr);
        Ok(())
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
        let parent = self.ancestors.last().copied();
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
        self.nodes.push(Node {
            entry,
            link: parent.map(|parent| (parent, name)),
            children: BTreeMap::new(),
            spool_offset,
        });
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
        let group = self.link_groups.entry(link_group).or_default();
        group.push(id);
        self.nodes.get(group[0])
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
