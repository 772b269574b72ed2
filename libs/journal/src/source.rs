//! Reads one upper of a journal's tree.

use std::collections::{HashSet, VecDeque};
use std::fs::File;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::sync::Arc;

use prost::Message;
use smolder_proto::{Entry, Extent};
use smolder_upper::{Extents, Found, Source, without_zero_blocks};

use crate::format::{BLOCK_BYTES, offset_of_block};
use crate::tree::{Inode, Tree};

/// The [`Source`] for an upper in a journal.
pub struct TreeSource {
    /// The tree, and the file that has its data.
    journal: Arc<(File, Tree)>,
    /// The inode number of the journal's file, if the nodes are to have versions.
    journal_id: Option<u64>,
    /// The files whose data is not to be read.
    skipped: HashSet<u64>,
    /// The directories from the upper's root down to the current one.
    dirs: Vec<u64>,
    found: u64,
    /// The block of the found file from which to look for the next run.
    next_file_block: u64,
    /// The offset in the found file of the run that is being read.
    run_offset: u64,
    run: Extents,
    queued: VecDeque<Extent>,
}

impl TreeSource {
    pub fn new(journal: Arc<(File, Tree)>, root: u64, skipped: HashSet<u64>) -> Self {
        Self {
            journal,
            journal_id: None,
            skipped,
            dirs: Vec::new(),
            found: root,
            next_file_block: 0,
            run_offset: 0,
            run: Extents::new(0, 0),
            queued: VecDeque::new(),
        }
    }

    pub fn with_versions(self, journal_id: Option<u64>) -> Self {
        Self { journal_id, ..self }
    }

    fn inode(&self, number: u64) -> &Inode {
        &self.journal.1.inodes[&number]
    }

    fn current_dir(&self) -> &Inode {
        self.inode(*self.dirs.last().expect("the root has been entered"))
    }

    fn visit(&mut self, number: u64) -> Found {
        self.found = number;
        self.next_file_block = if self.skipped.contains(&number) { u64::MAX } else { 0 };
        self.run.move_to(0, 0);
        self.queued.clear();
        let inode = self.inode(number);
        let Entry { mode, uid, gid, mtime_seconds, mtime_nanos, size, device, .. } = inode.attributes;
        let entry = Entry {
            mode,
            uid,
            gid,
            mtime_seconds,
            mtime_nanos,
            size,
            device,
            inode: number,
            ..Entry::default()
        };
        Found { entry, link_id: (inode.link_count > 1).then_some(number.into()) }
    }

    /// Begins to read the next run of the found file. Returns whether there is one.
    fn begin_run(&mut self) -> bool {
        let inode = self.inode(self.found);
        let Some(run) = inode.runs.first_from(self.next_file_block) else { return false };
        let offset = run.file_block * BLOCK_BYTES;
        let length = offset_of_block(run.length).min(inode.attributes.size - offset);
        self.next_file_block = run.file_blocks().end;
        self.run_offset = offset;
        self.run.move_to(offset_of_block(run.block), length);
        true
    }
}

impl Source for TreeSource {
    fn find_root(&mut self) -> io::Result<Found> {
        Ok(self.visit(self.found))
    }

    fn find(&mut self, name: &[u8]) -> io::Result<Option<Found>> {
        Ok(self.current_dir().children.get(name).copied().map(|number| self.visit(number)))
    }

    fn describe(&mut self, entry: &mut Entry) -> io::Result<()> {
        let attributes = &self.inode(self.found).attributes;
        entry.xattrs.clone_from(&attributes.xattrs);
        entry.target.clone_from(&attributes.target);
        entry.redirect.clone_from(&attributes.redirect);
        entry.opaque = attributes.opaque;
        entry.is_metacopy = attributes.is_metacopy;
        entry.is_copied_up = attributes.is_copied_up;
        Ok(())
    }

    fn next_extent(&mut self) -> io::Result<Option<Extent>> {
        while self.queued.is_empty() {
            match self.run.next(&self.journal.0)? {
                Some(extent) => self.queued.extend(without_zero_blocks(self.run_offset, &extent)),
                None if self.begin_run() => {}
                None => break,
            }
        }
        Ok(self.queued.pop_front())
    }

    /// A journal never overwrites data, so a file with the same attributes and the same runs has the same contents.
    fn version(&self) -> Option<u128> {
        let inode = self.inode(self.found);
        let mut hasher = DefaultHasher::new();
        (self.journal_id?, inode.attributes.encode_to_vec(), inode.link_count).hash(&mut hasher);
        inode.runs.iter().for_each(|run| (run.file_block, run.block, run.length).hash(&mut hasher));
        Some(u128::from(self.found) << 64 | u128::from(hasher.finish()))
    }

    fn enter(&mut self, _name: &[u8]) {
        self.dirs.push(self.found);
    }

    fn names(&mut self) -> io::Result<Vec<Vec<u8>>> {
        Ok(self.current_dir().children.keys().cloned().collect())
    }

    fn leave(&mut self) -> io::Result<()> {
        self.dirs.pop();
        Ok(())
    }
}
