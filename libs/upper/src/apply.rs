//! Makes an upper's changes in a tree, as if a process had made them. This runs only in a guest,
//! on pieces from the host.

use std::collections::HashMap;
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

use crate::pinned::Pinned;

pub struct Applier {
    root: PathBuf,
    /// From the root to the latest entry. Each gets its attributes when all in it is written.
    open: Vec<(Pinned, Entry)>,
    file: Option<File>,
    /// The names that lead to the first of each.
    link_groups: HashMap<u64, Vec<Vec<u8>>>,
    buffer: Vec<u8>,
}

fn existing(parent: &Pinned, name: &[u8]) -> io::Result<Pinned> {
    Pinned::open(&parent.file, name)?.ok_or(ErrorKind::NotFound.into())
}

impl Applier {
    pub fn new(root: &Path) -> Self {
        let (link_groups, buffer) = (HashMap::new(), vec![0; 1 << 16]);
        Self { root: root.into(), open: Vec::new(), file: None, link_groups, buffer }
    }

    pub fn take(&mut self, piece: Piece) -> io::Result<()> {
        match piece.kind.ok_or(ErrorKind::InvalidData)? {
            piece::Kind::Extent(extent) => {
                self.file.as_ref().ok_or(ErrorKind::InvalidData)?.write_all_at(&extent.bytes, extent.offset)
            }
            piece::Kind::Entry(entry) => {
                self.close_to(entry.depth as usize)?;
                let named = |error: io::Error| {
                    io::Error::new(error.kind(), format!("\"{}\": {error}", entry.name.escape_ascii()))
                };
                let made = self.make(&entry).map_err(named)?;
                self.open.extend(made.map(|inode| (inode, *entry)));
                Ok(())
            }
        }
    }

    /// An empty batch ends the pieces, and the applier.
    pub fn take_batch(mut self, pieces: Vec<Piece>) -> io::Result<Option<Self>> {
        if pieces.is_empty() {
            return self.finish().map(|()| None);
        }
        pieces.into_iter().try_for_each(|piece| self.take(piece)).map(|()| Some(self))
    }

    pub fn finish(mut self) -> io::Result<()> {
        self.close_to(0)
    }

    /// Returns the inode if it is to get the entry's attributes.
    fn make(&mut self, entry: &Entry) -> io::Result<Option<Pinned>> {
        let Some((parent, _)) = self.open.last() else {
            return Pinned::new(File::open(&self.root)?).map(Some);
        };
        let (kind, name) = (FileType::from_raw_mode(entry.mode), &entry.name[..]);
        let path = parent.path().join(std::ffi::OsStr::from_bytes(name));
        match Pinned::open(&parent.file, name)? {
            Some(old) if old.status.is_dir() && kind.is_dir() && !entry.opaque => return Ok(Some(old)),
            _ if entry.is_kept => return Err(io::Error::other("it is no longer a directory")),
            // Written in place, so that a process that has it open sees the change.
            Some(old)
                if old.status.is_file()
                    && kind.is_file()
                    && entry.link_group == 0
                    && old.status.nlink() == 1 =>
            {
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
        if kind == FileType::CharacterDevice && entry.device == 0 {
            return Ok(None);
        }
        if let Some(names) = self.link_groups.get(&entry.link_group) {
            let root = Pinned::new(self.open[0].0.file.try_clone()?)?;
            let first = names.iter().try_fold(root, |parent, name| existing(&parent, name))?;
            linkat(CWD, first.path(), &parent.file, name, AtFlags::SYMLINK_FOLLOW)?;
            return Ok(None);
        }
        if entry.link_group != 0 {
            let above = self.open[1..].iter().map(|(_, directory)| directory.name.clone());
            self.link_groups.insert(entry.link_group, above.chain([name.into()]).collect());
        }
        match kind {
            FileType::Directory => mkdirat(&parent.file, name, Mode::RWXU)?,
            FileType::Symlink => symlinkat(&entry.target[..], &parent.file, name)?,
            FileType::RegularFile => self.file.insert(File::create_new(&path)?).set_len(entry.size)?,
            _ => mknodat(&parent.file, name, kind, Mode::empty(), entry.device)?,
        }
        existing(parent, name).map(Some)
    }

    fn close_to(&mut self, depth: usize) -> io::Result<()> {
        self.file = None;
        while self.open.len() > depth
            && let Some((inode, entry)) = self.open.pop()
        {
            if entry.is_kept {
                continue;
            }
            let path = inode.path();
            // A change of owner clears set-ID bits and capabilities, so it comes first.
            chown(&path, Some(entry.uid), Some(entry.gid))?;
            for old in inode.xattrs(&mut self.buffer)? {
                removexattr(&path, &old.name[..])?;
            }
            if !inode.status.is_symlink() {
                fs::set_permissions(&path, Permissions::from_mode(entry.mode & 0o7777))?;
            }
            for xattr in &entry.xattrs {
                // The overlay escapes these again as it stores them.
                let name = xattr.name.strip_prefix(b"trusted.overlay.overlay.");
                let name = name.map_or(xattr.name.clone(), |rest| [b"trusted.overlay.", rest].concat());
                setxattr(&path, name, &xattr.value, XattrFlags::empty())?;
            }
            let time = Timespec { tv_sec: entry.mtime_seconds, tv_nsec: entry.mtime_nanos.into() };
            utimensat(
                CWD,
                &path,
                &Timestamps { last_access: time, last_modification: time },
                AtFlags::empty(),
            )?;
        }
        Ok(())
    }
}
