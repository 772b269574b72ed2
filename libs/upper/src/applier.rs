//! Writes an upper's pieces, either through an overlay as a process would, or straight to an empty upper.
//!
//! It follows no symbolic link, but it trusts the names in the pieces. On the host, the pieces must therefore come from a
//! journal, which drops any name that is not a single component of a path.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, FileType, Mode, OFlags, linkat, mkdirat, mknodat, openat, symlinkat};
use smolder_proto::{Entry, Piece, piece};

use crate::attributes;
use crate::dir_stack::DirStack;
use crate::link_targets::LinkTargets;
use crate::pinned::{Pinned, XATTR_BUFFER_BYTES};
use crate::remove::remove_tree;
use crate::resolver::is_whiteout;

/// Applies a stream of pieces to the tree under one directory.
pub struct Applier {
    root: PathBuf,
    /// Whether the tree is an upper that began empty. Otherwise it is an overlay.
    is_upper: bool,
    /// Whether a whiteout is created like any other entry. Otherwise it deletes its name from the overlay.
    creates_whiteouts: bool,
    /// The directories from the root down to the latest entry, once the root's entry has come.
    dirs: Option<DirStack>,
    /// The entries of `dirs`, and then that of `leaf`. An inode gets its attributes only after everything
    /// inside it is written, since writing would change them.
    open: Vec<Entry>,
    /// The inode of the latest entry, if it is not a directory and is still to get its attributes. A regular
    /// file is open for writing.
    leaf: Option<Pinned>,
    /// The size that the extents have given `leaf` so far.
    written_size: u64,
    link_targets: LinkTargets,
    is_preserved: fn(&[u8]) -> bool,
    xattr_buffer: Vec<u8>,
    restored: Vec<(u64, u64)>,
}

impl Applier {
    /// Creates an applier for the overlay that is mounted on `root`. The pieces must not refer to the image.
    pub fn new(root: &Path) -> Self {
        Self {
            root: root.into(),
            is_upper: false,
            creates_whiteouts: false,
            dirs: None,
            open: Vec::new(),
            leaf: None,
            written_size: 0,
            link_targets: LinkTargets::default(),
            is_preserved: |_| false,
            xattr_buffer: vec![0; XATTR_BUFFER_BYTES],
            restored: Vec::new(),
        }
    }

    /// Creates an applier that fills the empty upper directory `upper`, which no mounted overlay may be using.
    pub fn for_upper(upper: &Path) -> Self {
        Self { is_upper: true, ..Self::new(upper) }
    }

    /// Creates an applier for a plain directory, which may have files already.
    pub(crate) fn for_directory(dir: &Path) -> Self {
        Self { creates_whiteouts: true, ..Self::new(dir) }
    }

    /// Keeps the extended attributes whose names `is_preserved` selects, where an existing inode has them.
    #[must_use]
    pub fn preserving(self, is_preserved: fn(&[u8]) -> bool) -> Self {
        Self { is_preserved, ..self }
    }

    /// Applies the next piece of the stream.
    pub fn apply(&mut self, piece: Piece) -> io::Result<()> {
        match piece.kind.ok_or(ErrorKind::InvalidData)? {
            piece::Kind::Extent(extent) => {
                self.written_size = extent.offset + extent.bytes.len() as u64;
                self.leaf
                    .as_ref()
                    .ok_or(ErrorKind::InvalidData)?
                    .file
                    .write_all_at(&extent.bytes, extent.offset)
            }
            piece::Kind::DiskRun(_) => Err(ErrorKind::InvalidData.into()),
            piece::Kind::Xattr(xattr) => {
                self.open.last_mut().ok_or(ErrorKind::InvalidData)?.xattrs.push(xattr);
                Ok(())
            }
            piece::Kind::Entry(entry) => {
                self.close_to_depth(entry.depth as usize)?;
                let inode = self.apply_entry(&entry).map_err(|error| with_name(&entry, &error))?;
                if let Some(inode) = inode {
                    self.open_inode(inode, *entry);
                }
                Ok(())
            }
        }
    }

    /// Applies a batch of pieces, and returns the applier for the next batch. An empty batch ends the stream,
    /// so the applier is then finished and not returned.
    pub fn apply_batch(mut self, pieces: Vec<Piece>) -> io::Result<Option<Self>> {
        if pieces.is_empty() {
            self.finish()?;
            return Ok(None);
        }
        for piece in pieces {
            self.apply(piece)?;
        }
        Ok(Some(self))
    }

    /// Returns the regular files that have been created since the last call from entries of the host's journal.
    /// Each is its inode's number in the tree, and its number in the journal.
    pub fn take_restored(&mut self) -> Vec<(u64, u64)> {
        std::mem::take(&mut self.restored)
    }

    /// Ends the stream, and sets the attributes of the inodes that are still open.
    pub fn finish(mut self) -> io::Result<()> {
        self.close_to_depth(0)
    }

    /// Creates, replaces or deletes one name. Returns the inode if it is to get the entry's attributes, which
    /// is not the case for a deleted name or for a further name of a file.
    fn apply_entry(&mut self, entry: &Entry) -> io::Result<Option<Pinned>> {
        let Some(dirs) = &self.dirs else {
            return Pinned::new(File::open(&self.root)?).map(Some);
        };
        let parent = current_dir(dirs)?;
        if !self.is_upper {
            let reused = reuse_or_remove(parent, entry)?;
            if reused.is_some() || (is_whiteout(entry) && !self.creates_whiteouts) {
                return Ok(reused);
            }
        }
        if let Some(target) = self.link_targets.open(dirs.root(), entry.link_group)? {
            linkat(CWD, target.path(), &parent.file, &entry.name[..], AtFlags::SYMLINK_FOLLOW)?;
            return Ok(None);
        }
        if entry.link_group != 0 {
            let name_at = |depth| &self.open.get(depth).unwrap_or(entry).name[..];
            self.link_targets.insert(entry.link_group, self.open.len(), name_at);
        }
        let created = create(parent, entry)?;
        // An overlay shows a file that it has created, and has not copied up, with the upper's own inode number.
        if entry.inode != 0 && entry.size > 0 && !entry.is_metacopy {
            self.restored.push((created.status.ino(), entry.inode));
        }
        Ok(Some(created))
    }

    /// Keeps `inode` open until the stream has left it.
    fn open_inode(&mut self, inode: Pinned, entry: Entry) {
        match &mut self.dirs {
            None => self.dirs = Some(DirStack::new(inode)),
            Some(dirs) if inode.status.is_dir() => dirs.enter(entry.name.clone(), inode),
            Some(_) => self.leaf = Some(inode),
        }
        self.open.push(entry);
    }

    /// Sets the attributes of the open inodes at `depth` and deeper, and closes those inodes.
    fn close_to_depth(&mut self, depth: usize) -> io::Result<()> {
        self.link_targets.move_to_depth(depth);
        while self.open.len() > depth
            && let Some(entry) = self.open.pop()
        {
            self.close_inode(&entry).map_err(|error| with_name(&entry, &error))?;
        }
        Ok(())
    }

    /// Gives the deepest open inode the attributes of `entry`, and closes that inode.
    fn close_inode(&mut self, entry: &Entry) -> io::Result<()> {
        let mut set_attributes = |inode: &Pinned| {
            if self.is_upper {
                attributes::set_in_upper(inode, entry)
            } else {
                attributes::replace_in_overlay(inode, entry, self.is_preserved, &mut self.xattr_buffer)
            }
        };
        if let Some(leaf) = self.leaf.take() {
            if std::mem::take(&mut self.written_size) < entry.size {
                leaf.file.set_len(entry.size)?;
            }
            return set_attributes(&leaf);
        }
        let dirs = self.dirs.as_mut().ok_or(ErrorKind::InvalidData)?;
        if !entry.is_kept {
            set_attributes(current_dir(dirs)?)?;
        }
        if dirs.leave()?.is_none() {
            self.dirs = None;
        }
        Ok(())
    }
}

fn with_name(entry: &Entry, error: &io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("\"{}\": {error}", entry.name.escape_ascii()))
}

fn current_dir(dirs: &DirStack) -> io::Result<&Pinned> {
    dirs.current().ok_or_else(|| io::Error::other("its directory was moved or removed meanwhile"))
}

/// Returns whether `old` and `entry` are both regular files with only one name.
fn can_overwrite(old: &Pinned, entry: &Entry) -> bool {
    let is_file = FileType::from_raw_mode(entry.mode).is_file();
    old.status.is_file() && old.status.nlink() == 1 && is_file && entry.link_group == 0
}

/// Returns the inode that has the name of `entry` in an overlay, if that inode can stay. Otherwise it is removed.
fn reuse_or_remove(parent: &Pinned, entry: &Entry) -> io::Result<Option<Pinned>> {
    if entry.is_metacopy || !entry.redirect.is_empty() {
        return Err(io::Error::other("it was written by an overlay with redirect_dir or metacopy on"));
    }
    let is_dir = FileType::from_raw_mode(entry.mode).is_dir();
    let path = parent.path().join(OsStr::from_bytes(&entry.name));
    match Pinned::open(&parent.file, &entry.name)? {
        Some(old) if old.status.is_dir() && is_dir && !entry.opaque => return Ok(Some(old)),
        _ if entry.is_kept => return Err(io::Error::other("it is no longer a directory")),
        // A file is overwritten in place where possible, so that a process that has it open sees the change.
        Some(old) if can_overwrite(&old, entry) => match File::create(old.path()) {
            Ok(file) => return Pinned::new(file).map(Some),
            Err(_) => fs::remove_file(&path)?,
        },
        Some(_) => remove_tree(&path)?,
        None => {}
    }
    Ok(None)
}

/// Creates the inode of `entry` in `parent`. A regular file is returned open for writing.
fn create(parent: &Pinned, entry: &Entry) -> io::Result<Pinned> {
    let name = &entry.name[..];
    match FileType::from_raw_mode(entry.mode) {
        FileType::RegularFile => {
            let flags = OFlags::CREATE | OFlags::EXCL | OFlags::WRONLY | OFlags::CLOEXEC;
            return Pinned::new(
                openat(&parent.file, name, flags, Mode::from_raw_mode(entry.mode & 0o777))?.into(),
            );
        }
        FileType::Directory => mkdirat(&parent.file, name, Mode::RWXU)?,
        FileType::Symlink => symlinkat(&entry.target[..], &parent.file, name)?,
        special => mknodat(&parent.file, name, special, Mode::empty(), entry.device)?,
    }
    Ok(Pinned::open(&parent.file, name)?.ok_or(ErrorKind::NotFound)?)
}
