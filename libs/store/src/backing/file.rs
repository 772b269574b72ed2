//! Moves disk space between the host's filesystem and the one in the backing file.
//!
//! The host has allocated every block that XFS could write to. A full disk therefore fails a write at once, and never
//! loses a write that has succeeded. XFS cannot shrink, so it gives space back through the *balloon file*, which takes
//! free blocks and never writes to them. Only those blocks are holes in the backing file.
//!
//! After a crash, some of the balloon file's blocks may take the host's space until [`BackingFile::repair`] runs. A crash never
//! leaves a hole under a block that XFS can use.

use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{FallocateFlags, fallocate, fstatvfs};
use rustix::mount::UnmountFlags;
use smolder_config::{Config, MIB};
use smolder_sparse::{merge_ranges, next_physical_extents};

use super::claims::{self, Claim};
use super::{NAME, bound_path, lock_mounts, xfs};
use crate::layout::proc_fd_path;
use crate::loop_device::LoopDevice;
use crate::mount::unmount;
use crate::reserve::is_disk_full;

pub(super) const BALLOON: &str = "balloon";
/// The filesystem grows by a multiple of this, as long as the host has that much space.
pub(super) const STEP_BYTES: u64 = 256 * MIB;
/// The backing file leaves this much of the host's filesystem to other programs, such as containerd.
const HOST_MARGIN_BYTES: u64 = 256 * MIB;

/// The backing file of a mounted `root`. Every method blocks.
pub struct BackingFile {
    file: File,
    device: LoopDevice,
    root: File,
    balloon_path: PathBuf,
    claims_dir: PathBuf,
}

/// Returns the free space of the filesystem that holds `file`.
fn free_bytes(file: &File) -> io::Result<u64> {
    let filesystem = fstatvfs(file)?;
    Ok(filesystem.f_bavail * filesystem.f_frsize)
}

/// Returns how much a backing file may take of the filesystem that holds `file`.
pub(super) fn spare_bytes(file: &File) -> io::Result<u64> {
    Ok(free_bytes(file)?.saturating_sub(HOST_MARGIN_BYTES) / MIB * MIB)
}

/// Returns the size of a growth that adds `free_bytes` of free space. XFS keeps a part of all new space for itself.
pub(super) fn growth_for(free_bytes: u64) -> u64 {
    free_bytes.saturating_add(free_bytes / 32).div_ceil(STEP_BYTES).saturating_mul(STEP_BYTES)
}

pub(super) fn allocate(file: &File, range: Range<u64>) -> io::Result<()> {
    if range.is_empty() {
        return Ok(());
    }
    Ok(fallocate(file, FallocateFlags::empty(), range.start, range.end - range.start)?)
}

impl BackingFile {
    /// Opens the backing file of `root`. Returns `None` if `root` is not mounted from one.
    pub fn open(root: &Path, state: &Path) -> io::Result<Option<Self>> {
        let file = match File::options().read(true).write(true).open(bound_path(state)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            file => file?,
        };
        let balloon_path = root.join(BALLOON);
        let root = File::open(root)?;
        // The bind mount remains if someone unmounts `root`, or mounts something else there.
        let device = LoopDevice::open_if_attached(root.metadata()?.dev(), &file)?;
        Ok(device.map(|device| Self {
            file,
            device,
            root,
            balloon_path,
            claims_dir: claims::claims_dir(state),
        }))
    }

    /// Returns the device number of the host's filesystem.
    pub fn host_device(&self) -> io::Result<u64> {
        Ok(self.file.metadata()?.dev())
    }

    /// Returns the free space of the filesystem in the file.
    pub fn free_bytes(&self) -> io::Result<u64> {
        free_bytes(&self.root)
    }

    /// Returns how much more the file may take of the host's filesystem.
    pub fn spare_bytes(&self) -> io::Result<u64> {
        spare_bytes(&self.file)
    }

    /// Grows the filesystem until it has `bytes` of free space, or until the host has no more to spare.
    pub fn grow_to_free(&self, bytes: u64) -> io::Result<()> {
        let balloon = self.lock_balloon()?;
        let growth = growth_for(bytes.saturating_sub(self.free_bytes()?)).min(self.spare_bytes()?);
        let deflation = growth.min(balloon.metadata()?.len());
        match self.deflate(&balloon, deflation).and_then(|()| self.extend(growth - deflation)) {
            // Another program has taken the space first.
            Err(error) if is_disk_full(&error) => Ok(()),
            grown => grown,
        }
    }

    /// Returns the space that all programs have claimed.
    pub fn claimed_bytes(&self) -> u64 {
        claims::total_bytes(&self.claims_dir)
    }

    /// Claims `bytes`, and grows the filesystem until it has room for all claims and for `margin_bytes` more.
    pub fn claim(&self, bytes: u64, margin_bytes: u64) -> io::Result<Claim> {
        let claim = Claim::new(&self.claims_dir, bytes)?;
        self.grow_to_free(self.claimed_bytes().saturating_add(margin_bytes))?;
        Ok(claim)
    }

    /// Returns free space to the host until only `bytes` are free.
    pub fn shrink_to_free(&self, bytes: u64) -> io::Result<()> {
        let balloon = self.lock_balloon()?;
        let start = balloon.metadata()?.len();
        let inflation = self.free_bytes()?.saturating_sub(bytes) / MIB * MIB;
        if let Err(error) = allocate(&balloon, start..start + inflation) {
            balloon.set_len(start)?;
            return if is_disk_full(&error) { Ok(()) } else { Err(error) };
        }
        self.punch_holes(&balloon, start)
    }

    /// Makes the file's holes match the balloon file again. They can differ after a crash, or if the file has been copied.
    pub fn repair(&self) -> io::Result<()> {
        let balloon = self.lock_balloon()?;
        // An interrupted allocation leaves blocks past the file's end.
        balloon.set_len(balloon.metadata()?.len())?;
        self.punch_holes(&balloon, 0)?;
        let length = self.file.metadata()?.len();
        let mut start = 0;
        for hole in device_ranges(&balloon, 0)? {
            allocate(&self.file, start..hole.start)?;
            start = hole.end;
        }
        allocate(&self.file, start..length)?;
        self.file.sync_all()
    }

    /// Returns whether the filesystem holds nothing but the balloon file.
    pub fn is_empty(&self) -> io::Result<bool> {
        let mut entries = fs::read_dir(proc_fd_path(&self.root, "."))?;
        Ok(entries.all(|entry| entry.is_ok_and(|entry| entry.file_name() == BALLOON)))
    }

    /// Unmounts the backing file and deletes it, with everything that is in it.
    pub fn remove(self, config: &Config) -> io::Result<()> {
        drop(self);
        let _lock = lock_mounts(config)?;
        rustix::mount::unmount(&config.root, UnmountFlags::empty())?;
        unmount(&bound_path(&config.state))?;
        fs::remove_file(bound_path(&config.state))?;
        fs::remove_file(config.root.join(NAME))
    }

    /// Opens the balloon file, and waits until no other program is resizing the filesystem.
    fn lock_balloon(&self) -> io::Result<File> {
        let balloon =
            File::options().write(true).create(true).truncate(false).mode(0o600).open(&self.balloon_path)?;
        balloon.lock()?;
        Ok(balloon)
    }

    /// Punches the blocks that the balloon file has after `start` out of the backing file.
    fn punch_holes(&self, balloon: &File, start: u64) -> io::Result<()> {
        // Without this sync, a crash could undo the allocation, and XFS would then use blocks that are holes.
        balloon.sync_all()?;
        let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        for range in device_ranges(balloon, start)? {
            fallocate(&self.file, flags, range.start, range.end - range.start)?;
        }
        Ok(())
    }

    fn deflate(&self, balloon: &File, bytes: u64) -> io::Result<()> {
        if bytes == 0 {
            return Ok(());
        }
        let length = balloon.metadata()?.len() - bytes;
        device_ranges(balloon, length)?.into_iter().try_for_each(|range| allocate(&self.file, range))?;
        self.file.sync_all()?;
        balloon.set_len(length)
    }

    fn extend(&self, bytes: u64) -> io::Result<()> {
        if bytes == 0 {
            return Ok(());
        }
        let length = self.file.metadata()?.len();
        allocate(&self.file, length..length + bytes).inspect_err(|_| drop(self.file.set_len(length)))?;
        self.file.sync_all()?;
        self.device.reread_size()?;
        xfs::grow(&self.root, length + bytes)
    }
}

/// Returns where the blocks that `file` has after `start` lie on its device, in the device's order.
pub(super) fn device_ranges(file: &File, start: u64) -> io::Result<Vec<Range<u64>>> {
    let mut ranges = Vec::new();
    let mut position = start;
    loop {
        let extents = next_physical_extents(file, position)?;
        let Some(last) = extents.last() else { return Ok(merge_ranges(ranges)) };
        position = last.offset + last.bytes();
        // Extents with data are skipped. They exist only if someone has written to the balloon file.
        for extent in extents.iter().filter(|extent| extent.is_unwritten()) {
            ranges.push(extent.range.start + start.saturating_sub(extent.offset)..extent.range.end);
        }
    }
}
