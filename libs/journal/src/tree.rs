//! The tree that a journal's last commit describes, in memory.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;

use rustix::fs::FileType;
use smolder_erofs::Run;
use smolder_proto::Entry;
use smolder_proto::change::Kind;

use crate::error::Error;
use crate::format::{BLOCK_BYTES, Header, Record, StoredRun};
use crate::runs::Runs;

const MAX_NAME_BYTES: usize = 255;

#[derive(Default)]
pub struct Inode {
    pub attributes: Entry,
    /// The entries of a directory.
    pub children: BTreeMap<Vec<u8>, u64>,
    /// The data of a regular file.
    pub runs: Runs,
    pub link_count: u32,
}

/// The inodes that can be reached from the root, by their numbers. Every directory has exactly one name.
#[derive(Default)]
pub struct Tree {
    pub root: u64,
    pub inodes: HashMap<u64, Inode>,
}

impl Inode {
    pub fn file_type(&self) -> FileType {
        FileType::from_raw_mode(self.attributes.mode)
    }
}

impl Tree {
    /// Replays the last of `headers`, after its ancestors.
    pub fn load(file: &File, headers: &[Header]) -> Result<Self, Error> {
        let mut wanted = headers.last().map_or(0, |last| last.id.get());
        let mut lineage = Vec::new();
        for header in headers.iter().rev() {
            if header.id == wanted {
                wanted = header.parent.get();
                lineage.push(header);
            }
        }
        if wanted != 0 {
            return Err(Error::Damaged("a commit's parent is missing"));
        }
        let mut tree = Self::default();
        for header in lineage.into_iter().rev() {
            let mut forgotten = HashMap::new();
            header.read_records(file, |record| tree.apply(record, &mut forgotten))?;
        }
        Ok(tree.prune())
    }

    /// Applies one record. `forgotten` has the data of the inodes that this commit's reset has dropped.
    fn apply(&mut self, Record { change, run }: Record, forgotten: &mut HashMap<u64, Runs>) {
        if let Some(Kind::Reset(_)) = change.kind {
            *forgotten = self.inodes.drain().map(|(number, inode)| (number, inode.runs)).collect();
            self.root = change.inode;
        }
        let inode = self.inodes.entry(change.inode).or_default();
        if let Some(StoredRun { file_block, block, length }) = run {
            inode.runs.insert(Run { file_block, block, length });
        }
        match change.kind {
            Some(Kind::Attributes(attributes)) => {
                inode.runs.remove(attributes.size.div_ceil(BLOCK_BYTES)..u64::MAX);
                inode.attributes = *attributes;
            }
            Some(Kind::Xattr(xattr)) => inode.attributes.xattrs.push(xattr),
            Some(Kind::Listing(listing)) => {
                if !listing.continues {
                    inode.children.clear();
                }
                inode.children.extend(listing.links.into_iter().map(|link| (link.name, link.inode)));
            }
            Some(Kind::Hole(hole)) => inode.runs.remove(hole.first_block..hole.end_block),
            // The data is moved and not copied, so a guest cannot make the tree larger than the journal.
            Some(Kind::Inherit(number)) => {
                if let Some(runs) = forgotten.remove(&number) {
                    inode.runs = runs;
                }
            }
            Some(Kind::Reset(_) | Kind::Write(_)) | None => {}
        }
    }

    /// Keeps only the inodes that have a name. It also drops what only a compromised guest sends: an entry with an
    /// invalid name, and a second name for a directory.
    fn prune(mut self) -> Self {
        let mut root = self.inodes.remove(&self.root).unwrap_or_default();
        root.attributes.mode = FileType::Directory.as_raw_mode();
        let mut kept = HashMap::from([(self.root, root)]);
        let mut unvisited = vec![self.root];
        while let Some(dir) = unvisited.pop() {
            let mut children = std::mem::take(&mut kept.get_mut(&dir).expect("it was kept").children);
            children.retain(|name, number| {
                if !is_valid_name(name) {
                    return false;
                }
                if let Some(inode) = kept.get_mut(number) {
                    inode.link_count += u32::from(!inode.file_type().is_dir());
                    return !inode.file_type().is_dir();
                }
                let Some(mut inode) = self.inodes.remove(number) else { return false };
                if inode.file_type().is_dir() {
                    unvisited.push(*number);
                } else {
                    inode.children.clear();
                }
                if !inode.file_type().is_file() {
                    inode.attributes.size = 0;
                }
                inode.runs.remove(inode.attributes.size.div_ceil(BLOCK_BYTES)..u64::MAX);
                kept.insert(*number, Inode { link_count: 1, ..inode });
                true
            });
            kept.get_mut(&dir).expect("it was kept").children = children;
        }
        Self { root: self.root, inodes: kept }
    }

    /// Returns the root directory of the upper of the overlay with this number.
    pub fn upper_root(&self, overlay: u32) -> Option<u64> {
        let root = *self.inodes[&self.root].children.get(overlay.to_string().as_bytes())?;
        self.inodes[&root].file_type().is_dir().then_some(root)
    }
}

fn is_valid_name(name: &[u8]) -> bool {
    !matches!(name, b"" | b"." | b"..")
        && name.len() <= MAX_NAME_BYTES
        && !name.contains(&b'/')
        && !name.contains(&0)
}
