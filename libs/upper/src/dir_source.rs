//! Reads an upper that is a directory.
//!
//! A container wrote this directory and may still be writing to it. An entry that vanishes meanwhile is
//! skipped, and a file is cut or padded to the size that it had when it was found.

use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use smolder_proto::{DiskRun, Entry, Extent};

use crate::dir_stack::DirStack;
use crate::disk_runs::DiskRuns;
use crate::extents::Extents;
use crate::pinned::{Pinned, XATTR_BUFFER_BYTES};
use crate::source::{Found, Source};

/// The [`Source`] for an overlay's upper directory.
pub struct DirSource {
    dirs: DirStack,
    /// The node that was found last, unless that is the root.
    found: Option<Pinned>,
    /// The found file's data, once it is being read.
    data: Option<(File, Extents)>,
    /// The places of the found file's data, once they are being read.
    disk_runs: Option<DiskRuns>,
    xattr_buffer: Vec<u8>,
}

impl DirSource {
    /// Opens the upper directory `path`.
    pub fn open(path: &Path) -> io::Result<Self> {
        let dirs = DirStack::new(Pinned::new(File::open(path)?)?);
        Ok(Self { dirs, found: None, data: None, disk_runs: None, xattr_buffer: vec![0; XATTR_BUFFER_BYTES] })
    }
}

impl Source for DirSource {
    fn find_root(&mut self) -> io::Result<Found> {
        Ok(Found { entry: self.dirs.root().status_entry(), link_id: None })
    }

    fn find(&mut self, name: &[u8]) -> io::Result<Option<Found>> {
        self.data = None;
        self.disk_runs = None;
        self.found = match self.dirs.current() {
            Some(dir) => Pinned::open(&dir.file, name)?,
            None => None,
        };
        Ok(self.found.as_ref().map(Pinned::found))
    }

    fn describe(&mut self, entry: &mut Entry) -> io::Result<()> {
        self.found.as_ref().unwrap_or(self.dirs.root()).describe(entry, &mut self.xattr_buffer)
    }

    fn next_extent(&mut self) -> io::Result<Option<Extent>> {
        let (file, extents) = match (&mut self.data, &self.found) {
            (Some(data), _) => data,
            (data, Some(inode)) => {
                data.insert((File::open(inode.path())?, Extents::new(0, inode.status.len())))
            }
            (None, None) => return Ok(None),
        };
        extents.next(file)
    }

    fn next_disk_run(&mut self) -> io::Result<Option<DiskRun>> {
        match (&mut self.disk_runs, &self.found) {
            (Some(runs), _) => runs.next(),
            (runs, Some(inode)) => runs.insert(DiskRuns::new(File::open(inode.path())?)).next(),
            (None, None) => Ok(None),
        }
    }

    /// The upper half is the inode's number, and the lower half its change time.
    fn version(&self) -> Option<u128> {
        let status = &self.found.as_ref()?.status;
        let nanos = status.ctime().wrapping_mul(1_000_000_000).wrapping_add(status.ctime_nsec());
        Some(u128::from(status.ino()) << 64 | u128::from(nanos.cast_unsigned()))
    }

    fn enter(&mut self, name: &[u8]) {
        if let Some(dir) = self.found.take() {
            self.dirs.enter(name.into(), dir);
        }
    }

    fn names(&mut self) -> io::Result<Vec<Vec<u8>>> {
        self.dirs.current().map_or(Ok(Vec::new()), Pinned::names)
    }

    fn leave(&mut self) -> io::Result<()> {
        self.dirs.leave().map(drop)
    }
}
