//! The spill file: the guest's swap device, which takes the cold pages of its upper.
//!
//! Like any writable disk, the file is valid only with the guest's memory of the same instant. Unlike a filesystem it
//! cannot be frozen, so a guest may write to it whenever it runs. A snapshot that is taken while the file is empty does
//! not depend on the file. Every method blocks.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{FallocateFlags, fallocate};
use smolder_config::VmSize;
use smolder_store::{disk, ignore_not_found};
use smolder_vm_snapshot::files::SPILL;
use smolder_vm_snapshot::{MIN_SPILL_BYTES, SnapshotDir};

use super::devices::MAX_POD_SLOTS;

/// A pod's spill file has room for the uppers of all its containers, up to this length.
const MAX_POD_SPILL_BYTES: u64 = 256 << 30;

/// Returns the length of the spill file for a guest of this size, or `None` if its upper does not spill.
pub fn spill_bytes(vm_size: &VmSize, is_pod: bool) -> Option<u64> {
    let bytes = vm_size.spill_capacity()?.0.max(MIN_SPILL_BYTES);
    let pod_bytes = (bytes * u64::from(MAX_POD_SLOTS)).min(MAX_POD_SPILL_BYTES);
    Some(if is_pod { pod_bytes.max(bytes) } else { bytes })
}

/// The spill file of one snapshot. It need not exist.
#[derive(Clone)]
pub struct SpillFile(PathBuf);

impl SpillFile {
    pub fn of(snapshot: &SnapshotDir) -> Self {
        Self(snapshot.path(SPILL))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    /// Returns the disk space that the file takes.
    pub fn allocated_bytes(&self) -> u64 {
        self.0.metadata().map_or(0, |metadata| metadata.blocks() * 512)
    }

    /// Returns whether the guest has written to the file.
    pub fn is_used(&self) -> bool {
        self.allocated_bytes() > 0
    }

    /// Creates the file if it is missing, and grows it to `bytes` if it is shorter.
    pub fn extend(&self, bytes: u64) -> io::Result<()> {
        match self.0.metadata() {
            Ok(metadata) if metadata.len() >= bytes => Ok(()),
            Ok(_) => self.open()?.set_len(bytes),
            Err(_) => disk::create(&self.0, bytes).map(drop),
        }
    }

    /// Makes `target` a copy of this file, or removes it if this file is not used. The copy is not durable yet.
    pub fn copy_to(&self, target: &Self) -> io::Result<()> {
        target.remove()?;
        if self.is_used() {
            disk::copy(&self.0, &target.0).inspect_err(|_| drop(target.remove()))?;
        }
        Ok(())
    }

    pub fn sync(&self) -> io::Result<()> {
        ignore_not_found(File::open(&self.0).and_then(|file| file.sync_all()))
    }

    pub fn remove(&self) -> io::Result<()> {
        ignore_not_found(fs::remove_file(&self.0))
    }

    /// Returns the place where a checkpoint's copy waits to replace this file.
    pub fn replacement(&self) -> Self {
        Self(self.0.with_extension("next"))
    }

    /// Puts the [replacement](Self::replacement) in this file's place. If there is none, this file is emptied.
    pub fn install_replacement(&self) -> io::Result<()> {
        match fs::rename(self.replacement().0, &self.0) {
            Err(error) if error.kind() == io::ErrorKind::NotFound && self.is_used() => self.remove(),
            renamed => ignore_not_found(renamed),
        }
    }

    /// Drops the data in the first `bytes` of the file.
    pub fn erase_start(&self, bytes: u64) -> io::Result<()> {
        Ok(fallocate(self.open()?, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, 0, bytes)?)
    }

    pub fn truncate(&self, bytes: u64) -> io::Result<()> {
        self.open()?.set_len(bytes)
    }

    fn open(&self) -> io::Result<File> {
        File::options().write(true).open(&self.0)
    }
}
