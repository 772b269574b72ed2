//! Reads upper directories. A container wrote them and may still be writing: what vanishes
//! meanwhile is passed over, and a file is cut or padded to the size that it first had.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::readlinkat;
use smolder_proto::{Entry, Piece, piece};

use crate::Extents;
use crate::pinned::Pinned;

/// The one upper that has the effect of a stack of them. Equal stacks give equal pieces.
pub struct Pieces {
    /// Until it has been told.
    root: Option<Vec<Pinned>>,
    open: Vec<Level>,
    file: Option<(File, Extents)>,
    link_groups: HashMap<(u64, u64), u64>,
    buffer: Vec<u8>,
}

/// A directory: its namesakes in each upper from the top, and the names still to tell, last first.
struct Level {
    stack: Vec<Pinned>,
    names: Vec<Vec<u8>>,
}

impl Pieces {
    /// `uppers` come topmost first, and there is at least one.
    pub fn of(uppers: &[impl AsRef<Path>]) -> io::Result<Self> {
        let root = uppers.iter().map(|upper| Pinned::new(File::open(upper)?)).collect::<io::Result<_>>()?;
        let (link_groups, buffer) = (HashMap::new(), vec![0; 1 << 16]);
        Ok(Self { root: Some(root), open: Vec::new(), file: None, link_groups, buffer })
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
            let mut names = stack.iter().map(Pinned::names).collect::<io::Result<Vec<_>>>()?.concat();
            names.sort_unstable_by(|a, b| b.cmp(a));
            names.dedup();
            self.open.push(Level { stack, names });
            return Ok(piece::Kind::Entry(Box::new(entry)));
        }
        let fresh = self.link_groups.len() as u64 + 1;
        if status.nlink() > 1 {
            entry.link_group = *self.link_groups.entry((status.dev(), status.ino())).or_insert(fresh);
        }
        if status.is_symlink() {
            entry.target = readlinkat(&stack[0].file, "", [])?.into_bytes();
        } else if status.is_file() {
            entry.size = status.len();
            if entry.size > 0 && [0, fresh].contains(&entry.link_group) {
                self.file = Some((File::open(stack[0].path())?, Extents::new(0, entry.size)));
            }
        }
        Ok(piece::Kind::Entry(Box::new(entry)))
    }

    /// Leaves out the overlay's own attributes.
    fn describe(&mut self, name: Vec<u8>, inode: &Pinned) -> io::Result<Entry> {
        let status = &inode.status;
        let mut entry = Entry {
            depth: self.open.len().try_into().unwrap_or(u32::MAX),
            name,
            mode: status.mode(),
            uid: status.uid(),
            gid: status.gid(),
            mtime_seconds: status.mtime(),
            mtime_nanos: status.mtime_nsec().try_into().unwrap_or(0),
            device: status.rdev(),
            ..Entry::default()
        };
        for xattr in inode.xattrs(&mut self.buffer)? {
            match xattr.name.strip_prefix(b"trusted.overlay.") {
                Some(b"opaque") => entry.opaque = xattr.value == b"y",
                Some(b"redirect" | b"metacopy") => {
                    let name = entry.name.escape_ascii();
                    return Err(io::Error::other(format!(
                        "\"{name}\" was written by an overlay with redirect_dir or metacopy on"
                    )));
                }
                // A second `overlay.` escapes an attribute of an overlay inside the container.
                Some(rest) if !rest.starts_with(b"overlay.") => {}
                _ => entry.xattrs.push(xattr),
            }
        }
        Ok(entry)
    }
}

impl Iterator for Pieces {
    type Item = io::Result<Piece>;

    fn next(&mut self) -> Option<Self::Item> {
        self.advance().map(|kind| kind.map(|kind| Piece { kind: Some(kind) })).transpose()
    }
}
