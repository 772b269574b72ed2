//! An upper, from its pieces: its entries in memory, and the data that came with them in a temporary file.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use rustix::fs::FileType;
use smolder_proto::{Entry, Piece, piece};

/// For names and attributes, here and again in a comparison.
pub(crate) const MAX_BYTES: usize = 1 << 30;
/// Of the files that come with their data, holes included.
const MAX_DATA: u64 = 1 << 40;

pub struct TreeIndex {
    /// The first is the root.
    pub(crate) nodes: Vec<Node>,
    pub(crate) spool: File,
    /// The directories from the root to the latest entry.
    open: Vec<usize>,
    /// The first node of each.
    link_groups: BTreeMap<u64, usize>,
    end: u64,
    bytes: usize,
}

pub(crate) struct Node {
    pub entry: Entry,
    pub children: BTreeMap<Vec<u8>, usize>,
    /// Where a file's data begins in the spool, unless it has only a digest.
    pub data: u64,
}

pub(crate) fn kind(entry: &Entry) -> FileType {
    FileType::from_raw_mode(entry.mode)
}

pub(crate) fn too_many() -> io::Error {
    io::Error::other("the changes are too many or too large to hold at once; name the paths that matter")
}

fn out_of_order() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "the guest told its files out of order")
}

impl TreeIndex {
    pub fn new(spool_folder: &Path) -> io::Result<Self> {
        let (nodes, open, link_groups, end, bytes) = Default::default();
        Ok(Self { nodes, spool: tempfile::tempfile_in(spool_folder)?, open, link_groups, end, bytes })
    }

    pub fn take(&mut self, piece: Piece) -> io::Result<()> {
        match piece.kind.ok_or_else(out_of_order)? {
            piece::Kind::Entry(entry) => self.add(*entry),
            piece::Kind::Extent(extent) => {
                let end = extent.offset.saturating_add(extent.bytes.len() as u64);
                let file =
                    self.nodes.last().filter(|file| file.entry.digest.is_empty() && end <= file.entry.size);
                self.spool.write_all_at(&extent.bytes, file.ok_or_else(out_of_order)?.data + extent.offset)
            }
        }
    }

    fn add(&mut self, mut entry: Entry) -> io::Result<()> {
        let (depth, id, name) = (entry.depth as usize, self.nodes.len(), std::mem::take(&mut entry.name));
        let is_name = !matches!(&name[..], b"" | b"." | b"..")
            && name.len() < 256
            && !name.contains(&b'/')
            && !name.contains(&0);
        self.open.truncate(depth);
        match self.open.last() {
            None if id == 0 && depth == 0 && kind(&entry).is_dir() => {}
            Some(&parent) if is_name && self.open.len() == depth => {
                self.nodes[parent].children.insert(name.clone(), id);
            }
            _ => return Err(out_of_order()),
        }
        if !kind(&entry).is_file() {
            entry.size = 0;
        }
        let first =
            if entry.link_group == 0 { id } else { *self.link_groups.entry(entry.link_group).or_insert(id) };
        let data = self.nodes.get(first).map_or(self.end, |first| first.data);
        if let Some(first) = self.nodes.get(first) {
            entry = first.entry.clone();
        } else if entry.digest.is_empty() && entry.size > 0 {
            self.end += entry.size.min(MAX_DATA + 1).next_multiple_of(4096);
            self.spool.set_len(self.end.min(MAX_DATA))?;
        }
        // A link costs as much as the entry that it repeats.
        let xattrs = entry.xattrs.iter().map(|xattr| 64 + xattr.name.len() + xattr.value.len());
        self.bytes +=
            size_of::<Node>() + name.len() + entry.target.len() + entry.digest.len() + xattrs.sum::<usize>();
        if self.bytes > MAX_BYTES || self.end > MAX_DATA {
            return Err(too_many());
        }
        self.open.extend(kind(&entry).is_dir().then_some(id));
        self.nodes.push(Node { entry, children: BTreeMap::new(), data });
        Ok(())
    }
}
