//! Saves the contents of the files that the client has open although they have no name, such as temporary files.
//!
//! Such a file ends with the server that holds it open. A new server makes an unnamed file with the same contents.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;

use rustix::fs::{Mode, OFlags, StatVfsMountFlags, fstatvfs, open, openat};
use rustix::io::Errno;

use super::format::{Reader, Writer};
use crate::error::StateError;
use crate::nodes::{Node, Nodes, fd_path, metadata};
use crate::wire::{SetattrIn, fattr};

/// The most bytes of such files that one server saves. The handles of the files that do not fit become stale.
pub const MAX_TOTAL_BYTES: u64 = 64 << 20;

/// A file that has no name.
pub struct DeletedFile {
    attributes: SetattrIn,
    contents: Vec<u8>,
}

impl DeletedFile {
    /// Reads a node's file, if it is a regular file with no name and has at most `max_bytes`. A file on a read-only mount is left out,
    /// because it could not be made again there.
    pub fn of(node: &Node, max_bytes: u64) -> Option<Self> {
        let metadata = metadata(&node.fd).ok()?;
        if !node.kind.is_file() || metadata.stx_nlink > 0 || metadata.stx_size > max_bytes {
            return None;
        }
        if fstatvfs(&node.fd).ok()?.f_flag.contains(StatVfsMountFlags::RDONLY) {
            return None;
        }
        let mut contents = vec![0; metadata.stx_size.try_into().ok()?];
        File::from(node.open(OFlags::RDONLY).ok()?).read_exact_at(&mut contents, 0).ok()?;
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
        Some(Self { attributes, contents })
    }

    pub fn bytes(&self) -> u64 {
        self.contents.len() as u64
    }

    pub fn write(&self, writer: &mut Writer<impl Write>) -> io::Result<()> {
        writer.write(&self.attributes)?;
        writer.write_list(&self.contents)
    }

    pub fn read(reader: &mut Reader) -> Result<Self, StateError> {
        Ok(Self { attributes: reader.read()?, contents: reader.read_list()? })
    }

    /// Makes the file again, in the nearest directory above `last_path` that still exists, and returns an `O_PATH` descriptor.
    pub fn create(&self, nodes: &Nodes, last_path: &[u8]) -> Result<OwnedFd, Errno> {
        let slashes = last_path.iter().enumerate().rev().filter(|(_, byte)| **byte == b'/');
        let mut ancestors =
            slashes.map(|(index, _)| nodes.open_path(&last_path[..index], OFlags::PATH | OFlags::DIRECTORY));
        let dir = ancestors.find(|dir| !matches!(dir, Err(Errno::NOENT))).unwrap_or(Err(Errno::NOENT))?;
        let mut file =
            File::from(openat(dir, c".", OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())?);
        file.write_all(&self.contents).or(Err(Errno::IO))?;
        let (node, _) = Node::new(open(fd_path(&file), OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?)?;
        node.set_attributes(&self.attributes).map(|()| node.fd)
    }
}
