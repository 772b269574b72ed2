//! The writable drives: volumes, and an upper on disk.

use std::collections::BTreeMap;
use std::ffi::CStr;
use std::fs::{self, File};
use std::os::fd::AsFd;
use std::os::unix::fs::chown;
use std::path::Path;

use anyhow::{Context, Result};
use rustix::mount::{MountFlags, mount};
use smolder_proto::{Mount, Process};

use crate::sys;

pub const VOLUME: &str = "volume";
const BLOCK: u64 = 4096;

#[derive(Default)]
pub struct Disks {
    /// By their drives' numbers.
    roots: BTreeMap<u32, File>,
    is_frozen: bool,
}

pub fn device(drive: u32) -> String {
    format!("/dev/vd{}", ('a'..='z').nth(drive as usize).unwrap_or('?'))
}

pub fn place(volume: &Mount) -> String {
    format!("/volumes/{}", volume.source)
}

impl Disks {
    /// The host's file is zeros where nothing was written, so its inode tables need no clearing.
    pub fn mount(&mut self, drive: u32, target: &str, options: &CStr) -> Result<()> {
        // All that is dirty must be written while a sleep or a checkpoint waits.
        fs::write("/proc/sys/vm/dirty_background_bytes", (16 << 20).to_string())?;
        fs::write("/proc/sys/vm/dirty_bytes", (64 << 20).to_string())?;
        fs::create_dir_all(target)?;
        mount(device(drive), target, "ext4", MountFlags::empty(), options)?;
        self.roots.insert(drive, File::open(target)?);
        Ok(())
    }

    /// A new volume is empty, and belongs to the first user to have it.
    pub fn provide(&mut self, volume: &Mount, user: &Process) -> Result<()> {
        let place = place(volume);
        self.mount(volume.source.parse()?, &place, c"noinit_itable,errors=remount-ro")
            .with_context(|| format!("cannot mount the volume for {:?}", volume.destination))?;
        if fs::read_dir(&place)?.nth(1).is_none()
            && fs::remove_dir(Path::new(&place).join("lost+found")).is_ok()
        {
            chown(place, Some(user.uid), Some(user.gid))?;
        }
        Ok(())
    }

    pub fn grow(&self, drive: u32, bytes: u64) -> Result<()> {
        let root = self.roots.get(&drive).context("no such disk is mounted")?;
        sys::resize_ext4(root.as_fd(), bytes / BLOCK).context("cannot grow the filesystem")
    }

    pub fn sync(&self) -> Result<()> {
        self.roots.values().try_for_each(rustix::fs::syncfs).context("cannot write a disk out")
    }

    /// A privileged container may have frozen one itself.
    pub fn freeze(&mut self) -> Result<()> {
        self.is_frozen = true;
        self.roots.values().try_for_each(|root| match sys::set_frozen(root.as_fd(), true) {
            Err(error) if error.raw_os_error() == Some(libc::EBUSY) => Ok(()),
            frozen => frozen.context("cannot write a disk out"),
        })
    }

    pub fn thaw(&mut self) {
        if std::mem::take(&mut self.is_frozen) {
            self.roots.keys().for_each(|&drive| self.thaw_one(drive));
        }
    }

    /// It fails only for one that is not frozen.
    pub fn thaw_one(&self, drive: u32) {
        let _ = self.roots.get(&drive).map(|root| sys::set_frozen(root.as_fd(), false));
    }
}
