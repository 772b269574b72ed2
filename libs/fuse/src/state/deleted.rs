//! Saves the files that the client has open although they have no name, such as temporary files.
//!
//! Such a file ends with the server that holds it open. A new server makes an unnamed file with the same contents on the same mount. If
//! that mount is read-only, the new server makes the file in its [`CopyDir`] instead.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;

use rustix::fs::{AtFlags, Mode, OFlags, open, openat, unlinkat};
use rustix::io::Errno;

use super::contents::Contents;
use super::format::{Reader, Writer};
use crate::error::StateError;
use crate::nodes::{Node, Nodes, fd_path, metadata, unless_shortage};
use crate::server::Server;
use crate::wire::{SetattrIn, fattr};

/// An empty directory for the copies of deleted files whose own mounts are read-only.
pub struct CopyDir {
    /// The root of a writable mount of the directory.
    pub writable: OwnedFd,
    /// The root of a read-only mount of the directory. The client reaches the copies only through this mount.
    pub readonly: OwnedFd,
}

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
    /// Opens a node's file, if it is a regular file with no name.
    pub fn of(node: &Node) -> io::Result<Option<Self>> {
        let is_deleted = |metadata: &rustix::fs::Statx| node.kind.is_file() && metadata.stx_nlink == 0;
        let Some(metadata) = metadata(&node.fd).ok().filter(is_deleted) else { return Ok(None) };
        let Some(file) = unless_shortage(node.open(OFlags::RDONLY))? else { return Ok(None) };
        let contents = Contents::of(file.into(), metadata.stx_size)?;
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
        server: &Server,
        last_path: &[u8],
        when_full: WhenFull,
    ) -> io::Result<Result<OwnedFd, Errno>> {
        match self.create_if_room(server, last_path) {
            Err(error)
                if when_full == WhenFull::DropFile
                    && matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded) =>
            {
                Ok(Err(Errno::NOSPC))
            }
            created => created,
        }
    }

    fn create_if_room(&self, server: &Server, last_path: &[u8]) -> io::Result<Result<OwnedFd, Errno>> {
        let (file, readonly_fd) = match (create_unnamed(&server.nodes, last_path), &server.copy_dir) {
            (Ok(file), _) => (file, None),
            (Err(Errno::ROFS), Some(dir)) => dir.create_unnamed().map(|(file, fd)| (file, Some(fd)))?,
            (Err(error @ (Errno::NOSPC | Errno::DQUOT)), _) => return Err(error.into()),
            (Err(error), _) => return Ok(Err(error)),
        };
        self.contents.copy_to(&file)?;
        let node = open(fd_path(&file), OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).and_then(Node::new);
        Ok(node.and_then(|(node, _)| {
            node.set_attributes(&self.attributes).map(|()| readonly_fd.unwrap_or(node.fd))
        }))
    }
}

impl CopyDir {
    /// Creates a file with no name. Returns the file open for writing, and an `O_PATH` descriptor on the read-only mount.
    fn create_unnamed(&self) -> io::Result<(File, OwnedFd)> {
        // A file can be opened through another mount only by its name, so it has one for a moment.
        const NAME: &str = "copy";
        let flags = OFlags::CREATE | OFlags::TRUNC | OFlags::WRONLY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let file = openat(&self.writable, NAME, flags, Mode::empty())?;
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let readonly_fd = openat(&self.readonly, NAME, flags, Mode::empty());
        unlinkat(&self.writable, NAME, AtFlags::empty())?;
        Ok((file.into(), readonly_fd?))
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
