//! A blob that was made from an upper becomes that upper's pieces again. Reading its mount instead
//! would turn every hole into zeros.

use std::collections::HashMap;
use std::fs::File;
use std::io;

use rustix::fs::{FileType, makedev};
use smolder_proto::{Entry, Piece, Xattr, piece};
use smolder_upper::Extents;

use crate::budget::{Budget, Limits};
use crate::error::Error;
use crate::format::BLOCK_BYTES;
use crate::reader;
use crate::tree::{Content, Name, NodeId, Tree};

pub struct Replay {
    blob: File,
    tree: Tree,
    /// What is still to tell, next last: a depth, a name and a node.
    ahead: Vec<(u32, Name, NodeId)>,
    /// For each file, how many names it has, and whether one has been told.
    names: HashMap<NodeId, (u32, bool)>,
    data: Option<Extents>,
}

impl Replay {
    pub fn of(blob: File, limits: Limits) -> Result<Self, Error> {
        let tree = reader::read(&blob, &mut Budget::new(limits))?.tree;
        let mut names = HashMap::<_, (u32, bool)>::new();
        for directory in tree.nodes().filter_map(|(_, node)| node.directory()) {
            directory.entries.values().for_each(|&id| names.entry(id).or_default().0 += 1);
        }
        Ok(Self { blob, tree, ahead: vec![(0, Name::default(), Tree::ROOT)], names, data: None })
    }

    fn advance(&mut self) -> io::Result<Option<piece::Kind>> {
        if let Some(extent) = self.data.as_mut().map(|data| data.next(&self.blob)).transpose()?.flatten() {
            return Ok(Some(piece::Kind::Extent(extent)));
        }
        let Some((depth, name, id)) = self.ahead.pop() else { return Ok(None) };
        let (attributes, (names, told)) = (&self.tree[id].attributes, self.names.entry(id).or_default());
        let xattrs = attributes.xattrs.iter();
        let mut entry = Entry {
            depth,
            name: name.into(),
            uid: attributes.uid,
            gid: attributes.gid,
            mtime_seconds: attributes.mtime.seconds,
            mtime_nanos: attributes.mtime.nanos,
            xattrs: xattrs
                .map(|(name, value)| Xattr { name: name.to_vec(), value: value.to_vec() })
                .collect(),
            link_group: if *names > 1 { id.index() as u64 } else { 0 },
            ..Entry::default()
        };
        let mut device = |number: u32, kind| {
            entry.device = makedev(number >> 8 & 0xfff, number & 0xff | number >> 12 & !0xff);
            kind
        };
        let kind = match &self.tree[id].content {
            Content::Directory(directory) => {
                self.ahead
                    .extend(directory.entries.iter().rev().map(|(name, &id)| (depth + 1, name.clone(), id)));
                entry.opaque = directory.opaque;
                FileType::Directory
            }
            &Content::File { size, block } => {
                self.data = (!*told).then(|| Extents::new(u64::from(block) * BLOCK_BYTES, size));
                entry.size = size;
                FileType::RegularFile
            }
            Content::Symlink(target) => {
                entry.target = target.to_vec();
                FileType::Symlink
            }
            &Content::CharDevice(number) => device(number, FileType::CharacterDevice),
            &Content::BlockDevice(number) => device(number, FileType::BlockDevice),
            Content::Fifo => FileType::Fifo,
            Content::Socket => FileType::Socket,
            Content::LinkDown(_) => return Err(io::Error::other("the blob was not made from an upper")),
        };
        (entry.mode, *told) = (kind.as_raw_mode() | u32::from(attributes.permissions), true);
        Ok(Some(piece::Kind::Entry(Box::new(entry))))
    }
}

impl Iterator for Replay {
    type Item = io::Result<Piece>;

    fn next(&mut self) -> Option<Self::Item> {
        self.advance().map(|kind| kind.map(|kind| Piece { kind: Some(kind) })).transpose()
    }
}
