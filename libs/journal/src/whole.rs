//! Saves whole uppers, which a guest sends as pieces when it does not track its changes.

use std::collections::HashMap;

use smolder_proto::change::Kind;
use smolder_proto::{Change, Empty, Entry, Link, Listing, Piece, piece};

use crate::error::Error;
use crate::transaction::Transaction;

/// The number of the directory that has each upper under its overlay's number.
const ROOT: u64 = 1;

/// The first commit of a new journal or index, which is being written. It numbers the inodes as they come.
pub struct WholeSave {
    transaction: Transaction,
    is_index: bool,
    last_inode: u64,
    /// The inodes from [`ROOT`] down to the latest entry.
    path: Vec<u64>,
    /// The inode of each group of hard links in the present upper.
    link_groups: HashMap<u64, u64>,
}

impl WholeSave {
    pub(crate) fn new(mut transaction: Transaction, is_index: bool) -> Result<Self, Error> {
        transaction.append(Change { inode: ROOT, kind: Some(Kind::Reset(Empty {})) })?;
        Ok(Self { transaction, is_index, last_inode: ROOT, path: vec![ROOT], link_groups: HashMap::new() })
    }

    /// Adds the next piece of the upper of the overlay with this number.
    pub fn append(&mut self, overlay: u32, piece: Piece) -> Result<(), Error> {
        let inode = *self.path.last().expect("the root stays in the path");
        let kind = match piece.kind {
            Some(piece::Kind::Entry(entry)) => return self.append_entry(overlay, entry),
            Some(piece::Kind::DiskRun(run)) if self.is_index => return self.transaction.refer(inode, run),
            Some(piece::Kind::Extent(extent)) if !self.is_index => Kind::Write(extent),
            Some(piece::Kind::Xattr(xattr)) => Kind::Xattr(xattr),
            _ => return Err(Error::InvalidChange),
        };
        self.transaction.append(Change { inode, kind: Some(kind) })
    }

    /// Makes the save durable under the ID `id`. The guest had its trees at `unix_millis`.
    pub fn commit(self, id: u64, unix_millis: u64) -> Result<(), Error> {
        self.transaction.commit(id, unix_millis)
    }

    fn append_entry(&mut self, overlay: u32, mut entry: Box<Entry>) -> Result<(), Error> {
        let depth = entry.depth as usize;
        let parent = *self.path.get(depth).ok_or(Error::InvalidChange)?;
        let mut name = std::mem::take(&mut entry.name);
        if depth == 0 {
            name = overlay.to_string().into();
            self.link_groups.clear();
        }
        let inode = match self.link_groups.get(&entry.link_group) {
            Some(&inode) => inode,
            None => self.add_inode(entry)?,
        };
        self.path.truncate(depth + 1);
        self.path.push(inode);
        let listing = Listing { continues: true, links: vec![Link { name, inode }] };
        self.transaction.append(Change { inode: parent, kind: Some(Kind::Listing(listing)) })
    }

    fn add_inode(&mut self, entry: Box<Entry>) -> Result<u64, Error> {
        self.last_inode += 1;
        let inode = self.last_inode;
        if entry.link_group != 0 {
            self.link_groups.insert(entry.link_group, inode);
        }
        self.transaction.append(Change { inode, kind: Some(Kind::Attributes(entry)) })?;
        Ok(inode)
    }
}
