//! The guest's block devices, and the ext4 filesystems on the writable ones: volumes, and an upper on disk.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{Seek, SeekFrom};
use std::os::fd::AsFd;
use std::os::unix::fs::{OpenOptionsExt, chown};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use rustix::mount::{MountFlags, mount};
use smolder_proto::{Mount, Process};

use crate::sys;

/// The type of a volume's mount in a spec.
pub const VOLUME_MOUNT_TYPE: &str = "volume";
/// How many disks have a name, from `/dev/vda` to `/dev/vdz`.
pub const MAX_DISKS: u32 = 26;

const EXT4_BLOCK_BYTES: u64 = 4096;
// The limits on dirty pages are low, because a suspend or a checkpoint must wait until all are written.
const DIRTY_BACKGROUND_BYTES: u64 = 16 << 20;
const DIRTY_BYTES: u64 = 64 << 20;

/// The mounted writable disks.
#[derive(Default)]
pub struct Disks {
    /// The root directory of each filesystem, by its disk's number among the writable disks, which begins at 1.
    roots: BTreeMap<u32, File>,
    is_frozen: bool,
}

impl Disks {
    /// Mounts the ext4 filesystem of a disk on `target`.
    ///
    /// It is mounted with `noinit_itable`: the host's file reads as zeros wherever nothing was written, so the
    /// inode tables need no clearing.
    pub fn mount(&mut self, disk: u32, target: &str) -> Result<()> {
        fs::write("/proc/sys/vm/dirty_background_bytes", DIRTY_BACKGROUND_BYTES.to_string())?;
        fs::write("/proc/sys/vm/dirty_bytes", DIRTY_BYTES.to_string())?;
        fs::create_dir_all(target)?;
        mount(
            writable_device_path(disk)?,
            target,
            "ext4",
            MountFlags::empty(),
            c"noinit_itable,errors=remount-ro",
        )?;
        self.roots.insert(disk, File::open(target)?);
        Ok(())
    }

    /// Mounts a volume at its [`volume_path`], unless it is mounted. A new volume is emptied, and given to the user of
    /// `init`.
    pub fn mount_volume(&mut self, volume: &Mount, init: &Process) -> Result<()> {
        let disk = volume.source.parse()?;
        let path = volume_path(disk);
        self.root(disk).with_context(|| format!("cannot mount the volume for {:?}", volume.destination))?;
        // A volume is new if all that it holds is the empty lost+found that mkfs made.
        let has_at_most_one_entry = fs::read_dir(&path)?.nth(1).is_none();
        if has_at_most_one_entry && fs::remove_dir(Path::new(&path).join("lost+found")).is_ok() {
            chown(path, Some(init.uid), Some(init.gid))?;
        }
        Ok(())
    }

    /// Grows the filesystem of a disk to `bytes`.
    pub fn grow(&mut self, disk: u32, bytes: u64) -> Result<()> {
        sys::resize_ext4(self.root(disk)?.as_fd(), bytes / EXT4_BLOCK_BYTES)
            .context("cannot grow the filesystem")
    }

    /// Returns the root of a disk's filesystem. A disk that is not mounted yet is a volume, and is mounted now.
    fn root(&mut self, disk: u32) -> Result<&File> {
        if !self.roots.contains_key(&disk) {
            self.mount(disk, &volume_path(disk))?;
        }
        Ok(&self.roots[&disk])
    }

    /// Writes out the dirty pages of every filesystem.
    pub fn sync(&self) -> Result<()> {
        self.roots.values().try_for_each(rustix::fs::syncfs).context("cannot write a disk out")
    }

    /// Writes out every filesystem, and blocks writes until [`Self::thaw`].
    pub fn freeze(&mut self) -> Result<()> {
        self.is_frozen = true;
        for root in self.roots.values() {
            match sys::freeze_filesystem(root.as_fd()) {
                // The filesystem is already frozen, which a privileged container may have done itself.
                Err(error) if error.raw_os_error() == Some(libc::EBUSY) => {}
                result => result.context("cannot write a disk out")?,
            }
        }
        Ok(())
    }

    /// Thaws every filesystem, if [`Self::freeze`] has been called since the last thaw.
    pub fn thaw(&mut self) {
        if std::mem::take(&mut self.is_frozen) {
            for &disk in self.roots.keys() {
                self.thaw_one(disk);
            }
        }
    }

    /// Thaws the filesystem of one disk, if the disk is mounted.
    pub fn thaw_one(&self, disk: u32) {
        if let Some(root) = self.roots.get(&disk) {
            // Thawing fails only if the filesystem is not frozen.
            let _ = sys::thaw_filesystem(root.as_fd());
        }
    }
}

/// Returns the device node of the disk with this number.
pub fn device_path(disk: u32) -> String {
    format!("/dev/vd{}", ('a'..='z').nth(disk as usize).unwrap_or('?'))
}

/// Returns where a volume is mounted in the agent's own root.
pub fn volume_path(disk: u32) -> String {
    format!("/volumes/{disk}")
}

/// Returns the device node of a writable disk. Those come after the read-only disks of the images.
fn writable_device_path(disk: u32) -> Result<String> {
    let is_writable = |path: &String| {
        fs::read(format!("{}/ro", path.replace("/dev", "/sys/block"))).is_ok_and(|flag| flag == b"0\n")
    };
    let mut writable = (1..).zip((1..MAX_DISKS).map(device_path).filter(is_writable));
    Ok(writable.find(|&(number, _)| number == disk).context("the guest has no such disk")?.1)
}

/// Returns whether no filesystem uses the disk. A filesystem outlasts its unmount for as long as any process
/// has one of its files open.
pub fn is_unused(disk: u32) -> bool {
    File::options().read(true).custom_flags(libc::O_EXCL).open(device_path(disk)).is_ok()
}

/// Waits until the kernel has noticed that the host gave a disk a new file of `bytes` bytes.
///
/// The kernel offers no event for this. But the device's interrupt came before the shim's request did, so
/// the wait is only for a kernel worker that has already been woken.
pub fn wait_for_size(disk: u32, bytes: u64) -> Result<()> {
    const INTERVAL: Duration = Duration::from_millis(1);
    const MAX_ATTEMPTS: u32 = 10_000;
    let path = device_path(disk);
    let mut device = File::open(&path)?;
    for _ in 0..MAX_ATTEMPTS {
        if device.seek(SeekFrom::End(0))? == bytes {
            return Ok(());
        }
        std::thread::sleep(INTERVAL);
    }
    bail!("{path} did not get its image")
}
