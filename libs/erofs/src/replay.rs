//! Reads the upper that a blob was made from. Release 0.1.0 saved each upper as a blob.
//!
//! Reading the mounted blob would not do, because that turns holes into zeros.

use std::collections::VecDeque;
use std::fs::File;
use std::io;

use rustix::fs::FileType;
use smolder_proto::{Entry, Extent, Xattr};
use smolder_upper::{Extents, Found, Pieces, Source, without_zero_blocks};

use crate::error::Error;
use crate::format::{BLOCK_BYTES, decode_device};
use crate::reader;
use crate::sparse_file::SparseFile;
use crate::tree::{Content, NodeId, Tree};

/// The [`Source`] for an upper that was saved as a blob.
pub struct Replay {
    blob: File,
    tree: Tree,
    /// The number of names of each node, by the node's index.
    link_counts: Vec<u32>,
    current_dir: NodeId,
    found: NodeId,
    /// How many runs of the found file have been begun. An ordinary file is one run.
    begun_runs: usize,
    /// The offset in the found file of the run that is being read.
    run_offset: u64,
    run: Extents,
    /// The extents that have been read and not yet returned.
    queued: VecDeque<Extent>,
}

impl Replay {
    /// Reads the metadata of `blob`. File data is read as the extents are taken.
    pub fn open(blob: File) -> Result<Self, Error> {
        let tree = reader::read_saved(&blob)?.tree;
        let mut link_counts = vec![0; tree.nodes().len()];
        for directory in tree.nodes().filter_map(|(_, node)| node.directory()) {
            for child in directory.entries.values() {
                link_counts[child.index()] += 1;
            }
        }
        Ok(Self {
            blob,
            tree,
            link_counts,
            current_dir: Tree::ROOT,
            found: Tree::ROOT,
            begun_runs: 0,
            run_offset: 0,
            run: Extents::new(0, 0),
            queued: VecDeque::new(),
        })
    }

    /// Returns the pieces of this upper alone.
    pub fn into_pieces(self) -> Pieces {
        Pieces::new(vec![Box::new(self)])
    }

    /// Makes `id` the found node.
    fn visit(&mut self, id: NodeId) -> io::Result<Found> {
        self.found = id;
        self.begun_runs = 0;
        self.run.move_to(0, 0);
        self.queued.clear();

        let node = &self.tree[id];
        let (file_type, size, device) = match node.content {
            Content::Directory(_) => (FileType::Directory, 0, 0),
            Content::File { size, .. } | Content::Sparse(SparseFile { size, .. }) => {
                (FileType::RegularFile, size, 0)
            }
            Content::Symlink(_) => (FileType::Symlink, 0, 0),
            Content::CharDevice(device) => (FileType::CharacterDevice, 0, device),
            Content::BlockDevice(device) => (FileType::BlockDevice, 0, device),
            Content::Fifo => (FileType::Fifo, 0, 0),
            Content::Socket => (FileType::Socket, 0, 0),
            Content::Compressed(_) | Content::Fragment(_) | Content::LowerLink(_) => {
                return Err(io::Error::other("the blob was not made from an upper"));
            }
        };
        let entry = Entry {
            mode: file_type.as_raw_mode() | u32::from(node.attributes.permissions),
            uid: node.attributes.uid,
            gid: node.attributes.gid,
            mtime_seconds: node.attributes.mtime.seconds,
            mtime_nanos: node.attributes.mtime.nanos,
            size,
            device: decode_device(device),
            ..Entry::default()
        };
        Ok(Found { entry, link_id: (self.link_counts[id.index()] > 1).then_some(id.index() as u128) })
    }

    /// Begins to read the next run of the found file. Returns whether there is one.
    fn begin_run(&mut self) -> bool {
        let (offset, block, length) = match &self.tree[self.found].content {
            &Content::File { size, block } if self.begun_runs == 0 => (0, block, size),
            Content::Sparse(file) if self.begun_runs < file.runs.len() => {
                let run = file.runs[self.begun_runs];
                let offset = run.file_block * BLOCK_BYTES;
                (offset, run.block, (u64::from(run.length) * BLOCK_BYTES).min(file.size - offset))
            }
            _ => return false,
        };
        self.begun_runs += 1;
        self.run_offset = offset;
        self.run.move_to(u64::from(block) * BLOCK_BYTES, length);
        true
    }
}

impl Source for Replay {
    fn find_root(&mut self) -> io::Result<Found> {
        self.visit(Tree::ROOT)
    }

    fn find(&mut self, name: &[u8]) -> io::Result<Option<Found>> {
        self.tree.child(self.current_dir, name).map(|id| self.visit(id)).transpose()
    }

    fn describe(&mut self, entry: &mut Entry) -> io::Result<()> {
        let node = &self.tree[self.found];
        let xattrs = node.attributes.xattrs.iter();
        entry.xattrs =
            xattrs.map(|(name, value)| Xattr { name: name.to_vec(), value: value.to_vec() }).collect();
        match &node.content {
            Content::Directory(directory) => entry.opaque = directory.opaque,
            Content::Symlink(target) => entry.target = target.to_vec(),
            _ => {}
        }
        Ok(())
    }

    fn next_extent(&mut self) -> io::Result<Option<Extent>> {
        while self.queued.is_empty() {
            match self.run.next(&self.blob)? {
                Some(extent) => self.queued.extend(without_zero_blocks(self.run_offset, &extent)),
                None if self.begin_run() => {}
                None => break,
            }
        }
        Ok(self.queued.pop_front())
    }

    fn enter(&mut self, _name: &[u8]) {
        self.current_dir = self.found;
    }

    fn names(&mut self) -> io::Result<Vec<Vec<u8>>> {
        Ok(self.tree.directory(self.current_dir).entries.keys().map(|name| name.to_vec()).collect())
    }

    fn leave(&mut self) -> io::Result<()> {
        self.current_dir = self.tree.directory(self.current_dir).parent();
        Ok(())
    }
}
