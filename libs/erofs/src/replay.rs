//! Converts a blob that was made from an upper back to that upper's pieces.
//!
//! Reading the mounted blob would not do, since that turns every hole into zeros.

use std::collections::HashMap;
use std::fs::File;
use std::io;

use rustix::fs::FileType;
use smolder_proto::{Entry, Piece, Xattr, piece};
use smolder_upper::Extents;

use crate::error::Error;
use crate::format::{BLOCK_BYTES, decode_device};
use crate::limits::{Budget, Limits};
use crate::reader;
use crate::tree::{Attributes, Content, Name, NodeId, Tree};

/// An iterator over the pieces of the upper that a blob was made from.
pub struct Replay {
    blob: File,
    tree: Tree,
    /// The entries that are still to be returned, in reverse order.
    pending: Vec<PendingEntry>,
    links: HashMap<NodeId, Links>,
    /// The data of the latest regular file.
    extents: Option<Extents>,
}

struct PendingEntry {
    depth: u32,
    name: Name,
    node: NodeId,
}

/// The hard links of one node.
#[derive(Default)]
struct Links {
    count: u32,
    /// Whether one of the node's names has been returned. Only the first name is followed by the data.
    is_visited: bool,
}

impl Replay {
    /// Reads the metadata of `blob`, within `limits`. File data is read as the pieces are taken.
    pub fn open(blob: File, limits: Limits) -> Result<Self, Error> {
        let tree = reader::read(&blob, &mut Budget::new(limits))?.tree;
        let mut links = HashMap::<NodeId, Links>::new();
        for directory in tree.nodes().filter_map(|(_, node)| node.directory()) {
            for &child in directory.entries.values() {
                links.entry(child).or_default().count += 1;
            }
        }
        let root = PendingEntry { depth: 0, name: Name::default(), node: Tree::ROOT };
        Ok(Self { blob, tree, pending: vec![root], links, extents: None })
    }

    fn next_piece(&mut self) -> io::Result<Option<piece::Kind>> {
        if let Some(extents) = &mut self.extents
            && let Some(extent) = extents.next(&self.blob)?
        {
            return Ok(Some(piece::Kind::Extent(extent)));
        }
        let Some(pending) = self.pending.pop() else { return Ok(None) };
        Ok(Some(piece::Kind::Entry(Box::new(self.visit(pending)?))))
    }

    /// Returns the entry for one name, and prepares to return what the entry contains.
    fn visit(&mut self, PendingEntry { depth, name, node: id }: PendingEntry) -> io::Result<Entry> {
        let node = &self.tree[id];
        let links = self.links.entry(id).or_default();
        let mut entry = Entry {
            depth,
            name: name.into(),
            link_group: if links.count > 1 { id.index() as u64 } else { 0 },
            ..entry_with(&node.attributes)
        };
        let file_type = match &node.content {
            Content::Directory(directory) => {
                for (name, &child) in directory.entries.iter().rev() {
                    self.pending.push(PendingEntry { depth: depth + 1, name: name.clone(), node: child });
                }
                entry.opaque = directory.opaque;
                FileType::Directory
            }
            &Content::File { size, block } => {
                self.extents =
                    (!links.is_visited).then(|| Extents::new(u64::from(block) * BLOCK_BYTES, size));
                entry.size = size;
                FileType::RegularFile
            }
            Content::Symlink(target) => {
                entry.target = target.to_vec();
                FileType::Symlink
            }
            &Content::CharDevice(device) => {
                entry.device = decode_device(device);
                FileType::CharacterDevice
            }
            &Content::BlockDevice(device) => {
                entry.device = decode_device(device);
                FileType::BlockDevice
            }
            Content::Fifo => FileType::Fifo,
            Content::Socket => FileType::Socket,
            Content::LowerLink(_) => return Err(io::Error::other("the blob was not made from an upper")),
        };
        entry.mode |= file_type.as_raw_mode();
        links.is_visited = true;
        Ok(entry)
    }
}

impl Iterator for Replay {
    type Item = io::Result<Piece>;

    fn next(&mut self) -> Option<Self::Item> {
        let kind = self.next_piece().transpose()?;
        Some(kind.map(|kind| Piece { kind: Some(kind) }))
    }
}

/// Returns an entry that has `attributes`, but neither a name nor a type yet.
fn entry_with(attributes: &Attributes) -> Entry {
    let xattrs = attributes.xattrs.iter();
    Entry {
        mode: attributes.permissions.into(),
        uid: attributes.uid,
        gid: attributes.gid,
        mtime_seconds: attributes.mtime.seconds,
        mtime_nanos: attributes.mtime.nanos,
        xattrs: xattrs.map(|(name, value)| Xattr { name: name.to_vec(), value: value.to_vec() }).collect(),
        ..Entry::default()
    }
}
