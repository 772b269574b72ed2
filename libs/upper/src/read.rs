//! Reads upper directories. A container wrote them and may still be writing: what vanishes
//! meanwhile is passed over, and a file is cut or padded to the size that it first had.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use smolder_proto::{Entry, Piece, Selection, piece};

use crate::Extents;
use crate::pinned::Pinned;

/// The one upper that has the effect of a stack of them. Equal stacks give equal pieces.
pub struct Pieces {
    /// Until it has been told.
    root: Option<Vec<Pinned>>,
    open: Vec<Level>,
    file: Option<(File, Extents)>,
    link_groups: HashMap<(u64, u64), u64>,
    selection: Option<Selection>,
    /// Of files with several names.
    digests: HashMap<(u64, u64), [u8; 32]>,
    buffer: Vec<u8>,
}

/// A directory: its namesakes in each upper from the top, and the names still to tell, last first.
struct Level {
    stack: Vec<Pinned>,
    names: Vec<Vec<u8>>,
    /// Its path, if it is only on the way to what is selected.
    way: Option<PathBuf>,
}

impl Pieces {
    /// `uppers` come topmost first, and there is at least one.
    pub fn of(uppers: &[impl AsRef<Path>]) -> io::Result<Self> {
        let root = uppers.iter().map(|upper| Pinned::new(File::open(upper)?)).collect::<io::Result<_>>()?;
        let (link_groups, buffer) = (HashMap::new(), vec![0; 1 << 16]);
        let (open, file, selection, digests) = Default::default();
        Ok(Self { root: Some(root), open, file, link_groups, selection, digests, buffer })
    }

    #[must_use]
    pub fn only(self, selection: Selection) -> Self {
        Self { selection: Some(selection), ..self }
    }

    /// For a directory that is only on the way: its path, and the names in it that lead on.
    fn way_through(&self, name: &[u8]) -> Option<(PathBuf, Vec<Vec<u8>>)> {
        let above = self.open.last().map_or(Some(Path::new("")), |level| level.way.as_deref())?;
        let (way, mut names) = (above.join(OsStr::from_bytes(name)), Vec::new());
        for path in &self.selection.as_ref()?.paths {
            if let Ok(rest) = Path::new(OsStr::from_bytes(path)).strip_prefix(&way) {
                names.push(rest.iter().next()?.as_bytes().to_vec());
            }
        }
        Some((way, names))
    }

    fn digest(&mut self, inode: &Pinned) -> io::Result<[u8; 32]> {
        let identity = (inode.status.dev(), inode.status.ino());
        if let Some(&digest) = self.digests.get(&identity) {
            return Ok(digest);
        }
        let digest = match smolder_sparse::digest(&File::open(inode.path())?, 0..inode.status.len()) {
            // It has been cut meanwhile, and so is like no other.
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => [0; 32],
            digest => digest?,
        };
        self.digests.extend((inode.status.nlink() > 1).then_some((identity, digest)));
        Ok(digest)
    }

    fn advance(&mut self) -> io::Result<Option<piece::Kind>> {
        if let Some(root) = self.root.take() {
            return self.tell(Vec::new(), root).map(Some);
        }
        if let Some(extent) = self.file.as_mut().map(|(file, data)| data.next(file)).transpose()?.flatten() {
            return Ok(Some(piece::Kind::Extent(extent)));
        }
        self.file = None;
        while let Some(level) = self.open.last_mut() {
            let Some(name) = level.names.pop() else {
                self.open.pop();
                continue;
            };
            let stack = level.stack.iter().filter_map(|parent| Pinned::open(&parent.file, &name).transpose());
            let stack: Vec<_> = stack.collect::<io::Result<_>>()?;
            if !stack.is_empty() {
                return self.tell(name, stack).map(Some);
            }
        }
        Ok(None)
    }

    fn tell(&mut self, name: Vec<u8>, mut stack: Vec<Pinned>) -> io::Result<piece::Kind> {
        let mut entry = self.describe(name, &stack[0])?;
        let status = &stack[0].status;
        if status.is_dir() {
            let mut merged = 1;
            while !entry.opaque && merged < stack.len() {
                let below = &stack[merged];
                entry.opaque = !below.status.is_dir() || self.describe(Vec::new(), below)?.opaque;
                merged += usize::from(below.status.is_dir());
            }
            stack.truncate(merged);
            let (way, mut names) = match self.way_through(&entry.name) {
                Some((way, names)) => (Some(way), names),
                None => (None, stack.iter().map(Pinned::names).collect::<io::Result<Vec<_>>>()?.concat()),
            };
            names.sort_unstable_by(|a, b| b.cmp(a));
            names.dedup();
            self.open.push(Level { stack, names, way });
            return Ok(piece::Kind::Entry(Box::new(entry)));
        }
        let fresh = self.link_groups.len() as u64 + 1;
        if status.nlink() > 1 && self.selection.is_none() {
            entry.link_group = *self.link_groups.entry((status.dev(), status.ino())).or_insert(fresh);
        }
        if self.selection.as_ref().is_some_and(|selection| entry.size > selection.largest_file) {
            entry.digest = self.digest(&stack[0])?.into();
        } else if entry.size > 0 && [0, fresh].contains(&entry.link_group) {
            self.file = Some((File::open(stack[0].path())?, Extents::new(0, entry.size)));
        }
        Ok(piece::Kind::Entry(Box::new(entry)))
    }

    fn describe(&mut self, name: Vec<u8>, inode: &Pinned) -> io::Result<Entry> {
        Ok(Entry {
            depth: self.open.len().try_into().unwrap_or(u32::MAX),
            ..inode.entry(name, &mut self.buffer)?
        })
    }
}

impl Iterator for Pieces {
    type Item = io::Result<Piece>;

    fn next(&mut self) -> Option<Self::Item> {
        self.advance().map(|kind| kind.map(|kind| Piece { kind: Some(kind) })).transpose()
    }
}
