//! Reads upper directories as a stream of pieces.
//!
//! A container wrote these directories and may still be writing to them. An entry that vanishes meanwhile is
//! skipped, and a file is cut or padded to the size that it had when its entry was read.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use smolder_proto::{Entry, Piece, Selection, piece};

use crate::extents::Extents;
use crate::pinned::{Pinned, XATTR_BUFFER_BYTES};

/// A device number and an inode number.
type InodeId = (u64, u64);

/// The pieces of the single upper that has the same effect as a stack of uppers.
///
/// Entries come depth first and sorted by name, so equal stacks give equal pieces.
pub struct Pieces {
    /// The root directory of each upper, until the root's entry has been returned.
    roots: Option<Vec<Pinned>>,
    /// The directories from the root down to the one that is being read.
    open: Vec<OpenDir>,
    /// The file whose extents come next.
    file: Option<(File, Extents)>,
    /// The link group of each inode with several names.
    link_groups: HashMap<InodeId, u64>,
    selection: Option<Selection>,
    /// The digest of each file with several names, so that the file is read only once.
    digests: HashMap<InodeId, [u8; 32]>,
    xattr_buffer: Vec<u8>,
}

/// A directory that is being read.
struct OpenDir {
    /// The directory in each upper that contributes to it, topmost first.
    stack: Vec<Pinned>,
    /// The names that are still to be read, in reverse order.
    names: Vec<Vec<u8>>,
    /// The directory's path, if the directory is not selected itself but is an ancestor of selected paths.
    ancestor_path: Option<PathBuf>,
}

impl Pieces {
    /// Begins to read `uppers`, which come topmost first. There must be at least one.
    pub fn open(uppers: &[impl AsRef<Path>]) -> io::Result<Self> {
        let roots = uppers.iter().map(|upper| Pinned::new(File::open(upper)?)).collect::<io::Result<_>>()?;
        Ok(Self {
            roots: Some(roots),
            open: Vec::new(),
            file: None,
            link_groups: HashMap::new(),
            selection: None,
            digests: HashMap::new(),
            xattr_buffer: vec![0; XATTR_BUFFER_BYTES],
        })
    }

    /// Limits the stream to the selected paths and their ancestors. A file above the selection's size limit
    /// gets a digest in place of its data, and hard links are described as separate files.
    #[must_use]
    pub fn select(self, selection: Selection) -> Self {
        Self { selection: Some(selection), ..self }
    }

    fn next_piece(&mut self) -> io::Result<Option<piece::Kind>> {
        if let Some(roots) = self.roots.take() {
            return self.visit(Vec::new(), roots).map(Some);
        }
        if let Some((file, extents)) = &mut self.file
            && let Some(extent) = extents.next(file)?
        {
            return Ok(Some(piece::Kind::Extent(extent)));
        }
        self.file = None;
        while let Some(dir) = self.open.last_mut() {
            let Some(name) = dir.names.pop() else {
                self.open.pop();
                continue;
            };
            let mut stack = Vec::new();
            for parent in &dir.stack {
                stack.extend(Pinned::open(&parent.file, &name)?);
            }
            if !stack.is_empty() {
                return self.visit(name, stack).map(Some);
            }
        }
        Ok(None)
    }

    /// Returns the entry for `name`, and prepares to read what the entry contains. `stack` has the inode of
    /// that name in each upper that has one, topmost first.
    fn visit(&mut self, name: Vec<u8>, stack: Vec<Pinned>) -> io::Result<piece::Kind> {
        let mut entry = stack[0].entry(name, &mut self.xattr_buffer)?;
        entry.depth = self.open.len().try_into().unwrap_or(u32::MAX);
        if stack[0].status.is_dir() {
            self.enter_dir(&mut entry, stack)?;
        } else {
            self.enter_file(&mut entry, &stack[0])?;
        }
        Ok(piece::Kind::Entry(Box::new(entry)))
    }

    /// Merges the directories in `stack` as overlayfs does, and lists the result.
    fn enter_dir(&mut self, entry: &mut Entry, mut stack: Vec<Pinned>) -> io::Result<()> {
        // An opaque directory hides all that lies beneath it, and so does anything that is not a directory.
        let mut merged = 1;
        while !entry.opaque && merged < stack.len() {
            let lower = &stack[merged];
            if lower.status.is_dir() {
                entry.opaque = lower.entry(Vec::new(), &mut self.xattr_buffer)?.opaque;
                merged += 1;
            } else {
                entry.opaque = true;
            }
        }
        stack.truncate(merged);

        let (ancestor_path, mut names) = match self.selected_children(&entry.name) {
            Some((path, names)) => (Some(path), names),
            None => (None, list_all(&stack)?),
        };
        names.sort_unstable_by(|a, b| b.cmp(a));
        names.dedup();
        self.open.push(OpenDir { stack, names, ancestor_path });
        Ok(())
    }

    /// Returns the path of the subdirectory `name`, and the names in it that lead to selected paths. Returns
    /// `None` if everything in the subdirectory is to be read.
    fn selected_children(&self, name: &[u8]) -> Option<(PathBuf, Vec<Vec<u8>>)> {
        let selection = self.selection.as_ref()?;
        let parent_path = match self.open.last() {
            Some(parent) => parent.ancestor_path.as_deref()?,
            None => Path::new(""),
        };
        let path = parent_path.join(OsStr::from_bytes(name));
        let mut names = Vec::new();
        for selected in &selection.paths {
            if let Ok(rest) = Path::new(OsStr::from_bytes(selected)).strip_prefix(&path) {
                // If no component is left, the subdirectory itself is selected.
                let child = rest.iter().next()?;
                names.push(child.as_bytes().to_vec());
            }
        }
        Some((path, names))
    }

    /// Fills in the link group or the digest of anything but a directory, and opens its data if that is to
    /// follow.
    fn enter_file(&mut self, entry: &mut Entry, inode: &Pinned) -> io::Result<()> {
        let mut is_first_name = true;
        if inode.status.nlink() > 1 && self.selection.is_none() {
            let new_group = self.link_groups.len() as u64 + 1;
            entry.link_group = *self.link_groups.entry(inode_id(inode)).or_insert(new_group);
            is_first_name = entry.link_group == new_group;
        }
        if self.selection.as_ref().is_some_and(|selection| entry.size > selection.largest_file) {
            entry.digest = self.digest(inode)?.into();
        } else if entry.size > 0 && is_first_name {
            self.file = Some((File::open(inode.path())?, Extents::new(0, entry.size)));
        }
        Ok(())
    }

    fn digest(&mut self, inode: &Pinned) -> io::Result<[u8; 32]> {
        if let Some(&digest) = self.digests.get(&inode_id(inode)) {
            return Ok(digest);
        }
        let digest = match smolder_sparse::digest(&File::open(inode.path())?, 0..inode.status.len()) {
            // The file was truncated while it was read, so it gets a digest that no real content has.
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => [0; 32],
            digest => digest?,
        };
        if inode.status.nlink() > 1 {
            self.digests.insert(inode_id(inode), digest);
        }
        Ok(digest)
    }
}

impl Iterator for Pieces {
    type Item = io::Result<Piece>;

    fn next(&mut self) -> Option<Self::Item> {
        let kind = self.next_piece().transpose()?;
        Some(kind.map(|kind| Piece { kind: Some(kind) }))
    }
}

fn inode_id(inode: &Pinned) -> InodeId {
    (inode.status.dev(), inode.status.ino())
}

/// Returns the names in all of `dirs`, unsorted and with duplicates.
fn list_all(dirs: &[Pinned]) -> io::Result<Vec<Vec<u8>>> {
    let mut names = Vec::new();
    for dir in dirs {
        names.append(&mut dir.names()?);
    }
    Ok(names)
}
