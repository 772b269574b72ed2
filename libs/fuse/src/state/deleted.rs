//! Saves the files that the client has open although they have no name, such as temporary files.
//!
//! Such a file ends with the server that holds it open. A new server makes an unnamed file with the same contents on the same mount. If
//! that mount is read-only, the new server keeps the file in its memory instead.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;

use rustix::fs::{
    MemfdFlags, Mode, OFlags, SealFlags, StatVfsMountFlags, fcntl_add_seals, fcntl_get_seals, fstatvfs,
    memfd_create, open, openat,
};
use rustix::io::Errno;

use super::contents::Contents;
use super::format::{Reader, Writer};
use crate::error::StateError;
use crate::nodes::{Node, Nodes, fd_path, metadata, unless_shortage};
use crate::wire::{SetattrIn, fattr};

/// The limit on the total size of the deleted files from read-only mounts in one state. Such files are restored into memory.
pub const MAX_READONLY_BYTES: u64 = 64 << 20;

/// What a restore does if a mount has no room for a deleted file.
#[derive(Clone, Copy, PartialEq)]
pub enum WhenFull {
    /// The restore fails.
    Fail,
    /// The file's handles become stale.
    DropFile,
}

/// A file that has no name.
pub struct DeletedFile {
    attributes: SetattrIn,
    contents: Contents,
}

impl DeletedFile {
    /// Opens a node's file, if it is a regular file with no name. A file on a read-only mount is skipped unless it fits in
    /// `spare_readonly_bytes`, from which its size is then subtracted.
    pub fn of(node: &Node, spare_readonly_bytes: &mut u64) -> io::Result<Option<Self>> {
        let is_deleted = |metadata: &rustix::fs::Statx| node.kind.is_file() && metadata.stx_nlink == 0;
        let Some(metadata) = metadata(&node.fd).ok().filter(is_deleted) else { return Ok(None) };
        let Some(file) = unless_shortage(node.open(OFlags::RDONLY))? else { return Ok(None) };
        let is_readonly = fstatvfs(&file)?.f_flag.contains(StatVfsMountFlags::RDONLY)
            || fcntl_get_seals(&file).is_ok_and(|seals| seals.contains(SealFlags::WRITE));
        let contents = Contents::of(file.into(), metadata.stx_size)?;
        if is_readonly {
            let Some(rest) = spare_readonly_bytes.checked_sub(contents.bytes()) else { return Ok(None) };
            *spare_readonly_bytes = rest;
        }
        let times = [metadata.stx_atime, metadata.stx_mtime, metadata.stx_ctime];
        let attributes = SetattrIn {
            valid: fattr::UID | fattr::GID | fattr::MODE | fattr::ATIME | fattr::MTIME,
            uid: metadata.stx_uid,
            gid: metadata.stx_gid,
            mode: metadata.stx_mode.into(),
            seconds: times.map(|time| time.tv_sec),
            nanos: times.map(|time| time.tv_nsec),
            ..SetattrIn::default()
        };
        Ok(Some(Self { attributes, contents }))
    }

    pub fn write(&self, writer: &mut Writer) -> io::Result<()> {
        writer.write(&self.attributes)?;
        self.contents.write(writer)
    }

    pub fn read(reader: &mut Reader) -> Result<Self, StateError> {
        Ok(Self { attributes: reader.read()?, contents: Contents::read(reader)? })
    }

    /// Makes the file again, and returns an `O_PATH` descriptor. The outer error means that the data cannot be copied, which must fail
    /// the restore. The inner error means that the file cannot be created there, so its handles become stale.
    pub fn create(
        &self,
        nodes: &Nodes,
        last_path: &[u8],
        when_full: WhenFull,
    ) -> io::Result<Result<OwnedFd, Errno>> {
        match self.create_if_room(nodes, last_path) {
            Err(error)
                if when_full == WhenFull::DropFile
                    && matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded) =>
            {
                Ok(Err(Errno::NOSPC))
            }
            created => created,
        }
    }

    fn create_if_room(&self, nodes: &Nodes, last_path: &[u8]) -> io::Result<Result<OwnedFd, Errno>> {
        let file = match create_unnamed(nodes, last_path) {
            Ok(file) => self.contents.copy_to(&file).map(|()| file)?,
            Err(Errno::ROFS) if self.contents.bytes() <= MAX_READONLY_BYTES => self.create_in_memory()?,
            Err(error @ (Errno::NOSPC | Errno::DQUOT)) => return Err(error.into()),
            Err(error) => return Ok(Err(error)),
        };
        let node = open(fd_path(&file), OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).and_then(Node::new);
        Ok(node.and_then(|(node, _)| node.set_attributes(&self.attributes).map(|()| node.fd)))
    }

    fn create_in_memory(&self) -> io::Result<File> {
        let file = memfd_create(c"deleted", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?.into();
        self.contents.copy_to(&file)?;
        fcntl_add_seals(&file, SealFlags::WRITE | SealFlags::GROW | SealFlags::SHRINK)?;
        Ok(file)
    }
}

/// Creates a file with no name in the nearest directory above `path` that still exists.
fn create_unnamed(nodes: &Nodes, path: &[u8]) -> Result<File, Errno> {
    let slashes = path.iter().enumerate().rev().filter(|(_, byte)| **byte == b'/');
    let mut ancestors =
        slashes.map(|(index, _)| nodes.open_path(&path[..index], OFlags::PATH | OFlags::DIRECTORY));
    let dir = ancestors.find(|dir| !matches!(dir, Err(Errno::NOENT))).unwrap_or(Err(Errno::NOENT))?;
    Ok(openat(dir, c".", OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())?.into())
}
