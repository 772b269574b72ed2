//! Makes an upper's changes in a tree, as if a process had made them.
//!
//! This code runs only in a guest, on pieces from the host, so it trusts the pieces.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, chown};
use std::path::{Path, PathBuf};

use rustix::fs::{
    AtFlags, CWD, FileType, Mode, Timespec, Timestamps, XattrFlags, linkat, mkdirat, mknodat, removexattr,
    setxattr, symlinkat, utimensat,
};
use smolder_proto::{Entry, Piece, piece};

use crate::pinned::{OVERLAY_XATTR_PREFIX, Pinned, XATTR_BUFFER_BYTES};

/// Applies a stream of pieces to the tree under one directory.
pub struct Applier {
    root: PathBuf,
    /// The inodes from the root down to the latest entry, each with its entry. An inode gets its attributes
    /// only after everything inside it is written, since writing would change them.
    open: Vec<(Pinned, Entry)>,
    /// The regular file to which extents are written.
    file: Option<File>,
    /// For each group of hard links, the path of its first file, as the names from the root down.
    link_groups: HashMap<u64, Vec<Vec<u8>>>,
    xattr_buffer: Vec<u8>,
}

impl Applier {
    /// Creates an applier for the tree under `root`.
    pub fn new(root: &Path) -> Self {
        Self {
            root: root.into(),
            open: Vec::new(),
            file: None,
            link_groups: HashMap::new(),
            xattr_buffer: vec![0; XATTR_BUFFER_BYTES],
        }
    }

    /// Applies the next piece of the stream.
    pub fn apply(&mut self, piece: Piece) -> io::Result<()> {
        match piece.kind.ok_or(ErrorKind::InvalidData)? {
            piece::Kind::Extent(extent) => {
                let file = self.file.as_ref().ok_or(ErrorKind::InvalidData)?;
                file.write_all_at(&extent.bytes, extent.offset)
            }
            piece::Kind::Entry(entry) => {
                self.close_to_depth(entry.depth as usize)?;
                let with_name = |error: io::Error| {
                    io::Error::new(error.kind(), format!("\"{}\": {error}", entry.name.escape_ascii()))
                };
                if let Some(inode) = self.apply_entry(&entry).map_err(with_name)? {
                    self.open.push((inode, *entry));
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

    /// Ends the stream, and sets the attributes of the inodes that are still open.
    pub fn finish(mut self) -> io::Result<()> {
        self.close_to_depth(0)
    }

    /// Creates, replaces or deletes one name. Returns the inode if it is to get the entry's attributes, which
    /// is not the case for a whiteout or for a further name of a file.
    fn apply_entry(&mut self, entry: &Entry) -> io::Result<Option<Pinned>> {
        let Some((parent, _)) = self.open.last() else {
            return Pinned::new(File::open(&self.root)?).map(Some);
        };
        let file_type = FileType::from_raw_mode(entry.mode);
        let path = parent.path().join(OsStr::from_bytes(&entry.name));
        match Pinned::open(&parent.file, &entry.name)? {
            Some(old) if old.status.is_dir() && file_type.is_dir() && !entry.opaque => return Ok(Some(old)),
            _ if entry.is_kept => return Err(io::Error::other("it is no longer a directory")),
            // A file is overwritten in place where possible, so that a process that has it open sees the
            // change.
            Some(old) if can_overwrite(&old, entry) => {
                if let Ok(file) = File::create(old.path()) {
                    file.set_len(entry.size)?;
                    self.file = Some(file);
                    return Ok(Some(old));
                }
                fs::remove_file(&path)?;
            }
            Some(old) if old.status.is_dir() => fs::remove_dir_all(&path)?,
            Some(_) => fs::remove_file(&path)?,
            None => {}
        }

        let is_whiteout = file_type == FileType::CharacterDevice && entry.device == 0;
        if is_whiteout {
            return Ok(None);
        }
        if let Some(names) = self.link_groups.get(&entry.link_group) {
            let target = self.open_from_root(names)?;
            linkat(CWD, target.path(), &parent.file, &entry.name[..], AtFlags::SYMLINK_FOLLOW)?;
            return Ok(None);
        }
        if entry.link_group != 0 {
            let ancestors = self.open[1..].iter().map(|(_, directory)| directory.name.clone());
            self.link_groups.insert(entry.link_group, ancestors.chain([entry.name.clone()]).collect());
        }
        self.file = create(parent, &path, entry)?;
        open_existing(parent, &entry.name).map(Some)
    }

    /// Opens the inode to which `names` lead from the root.
    fn open_from_root(&self, names: &[Vec<u8>]) -> io::Result<Pinned> {
        let (root, _) = &self.open[0];
        let mut inode = Pinned::new(root.file.try_clone()?)?;
        for name in names {
            inode = open_existing(&inode, name)?;
        }
        Ok(inode)
    }

    /// Sets the attributes of the open inodes at `depth` and deeper, and closes those inodes.
    fn close_to_depth(&mut self, depth: usize) -> io::Result<()> {
        self.file = None;
        while self.open.len() > depth
            && let Some((inode, entry)) = self.open.pop()
        {
            if !entry.is_kept {
                set_attributes(&inode, &entry, &mut self.xattr_buffer)?;
            }
        }
        Ok(())
    }
}

/// Returns whether `old` and `entry` are both regular files with only one name.
fn can_overwrite(old: &Pinned, entry: &Entry) -> bool {
    let is_file = FileType::from_raw_mode(entry.mode).is_file();
    old.status.is_file() && old.status.nlink() == 1 && is_file && entry.link_group == 0
}

/// Creates the inode of `entry` in `parent`, where its path is `path`. A regular file is returned open for
/// writing.
fn create(parent: &Pinned, path: &Path, entry: &Entry) -> io::Result<Option<File>> {
    let name = &entry.name[..];
    match FileType::from_raw_mode(entry.mode) {
        FileType::RegularFile => {
            let file = File::create_new(path)?;
            file.set_len(entry.size)?;
            return Ok(Some(file));
        }
        FileType::Directory => mkdirat(&parent.file, name, Mode::RWXU)?,
        FileType::Symlink => symlinkat(&entry.target[..], &parent.file, name)?,
        special => mknodat(&parent.file, name, special, Mode::empty(), entry.device)?,
    }
    Ok(None)
}

fn open_existing(parent: &Pinned, name: &[u8]) -> io::Result<Pinned> {
    Pinned::open(&parent.file, name)?.ok_or(ErrorKind::NotFound.into())
}

/// Gives `inode` the owner, mode, extended attributes and modification time of `entry`.
fn set_attributes(inode: &Pinned, entry: &Entry, xattr_buffer: &mut [u8]) -> io::Result<()> {
    let path = inode.path();
    // A change of owner clears set-ID bits and capabilities, so the owner is set first.
    chown(&path, Some(entry.uid), Some(entry.gid))?;
    for old in inode.xattrs(xattr_buffer)? {
        removexattr(&path, &old.name[..])?;
    }
    if !inode.status.is_symlink() {
        fs::set_permissions(&path, Permissions::from_mode(entry.mode & 0o7777))?;
    }
    for xattr in &entry.xattrs {
        setxattr(&path, unescape_xattr_name(&xattr.name), &xattr.value, XattrFlags::empty())?;
    }
    let mtime = Timespec { tv_sec: entry.mtime_seconds, tv_nsec: entry.mtime_nanos.into() };
    let times = Timestamps { last_access: mtime, last_modification: mtime };
    Ok(utimensat(CWD, &path, &times, AtFlags::empty())?)
}

/// Returns the name under which a process sees an extended attribute that an upper stores as `name`.
///
/// An upper stores the attributes of a nested overlay with a second `overlay.` in their names. The overlay
/// that the applier writes through adds that escape again.
fn unescape_xattr_name(name: &[u8]) -> Vec<u8> {
    match name.strip_prefix(b"trusted.overlay.overlay.") {
        Some(rest) => [OVERLAY_XATTR_PREFIX, rest].concat(),
        None => name.to_vec(),
    }
}
