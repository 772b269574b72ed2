//! Loop devices, through which the host mounts a drive's ext4 and the backing file. Kernels before Linux 6.12 also need
//! one for an EROFS file.
#![expect(unsafe_code, reason = "an ioctl has no safe form")]

use std::fs::{self, File, OpenOptions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use linux_raw_sys::loop_device::{
    LO_FLAGS_AUTOCLEAR, LO_FLAGS_DIRECT_IO, LOOP_CONFIGURE, LOOP_CTL_GET_FREE, LOOP_GET_STATUS64,
    LOOP_SET_CAPACITY, loop_config, loop_info64,
};
use nix::errno::Errno;
use rustix::fs::{major, minor};

const LOOP_MAJOR: u32 = 7;
/// Direct I/O needs blocks that are at least as large as those of the host's disk.
const DIRECT_BLOCK_BYTES: u32 = 4096;

/// A loop device, which stays attached to its file while it is open or mounted.
pub struct LoopDevice {
    pub path: PathBuf,
    open: File,
}

nix::ioctl_none_bad!(get_free, LOOP_CTL_GET_FREE);
nix::ioctl_write_ptr_bad!(configure, LOOP_CONFIGURE, loop_config);
nix::ioctl_read_bad!(get_status, LOOP_GET_STATUS64, loop_info64);
nix::ioctl_none_bad!(set_capacity, LOOP_SET_CAPACITY);

impl LoopDevice {
    /// Opens the device with this number, if it is a loop device that is attached to `backing`.
    pub fn open_if_attached(number: u64, backing: &File) -> io::Result<Option<Self>> {
        if !is_loop_device(number) {
            return Ok(None);
        }
        let in_sysfs = fs::read_link(format!("/sys/dev/block/{LOOP_MAJOR}:{}", minor(number)))?;
        let path = Path::new("/dev").join(in_sysfs.file_name().unwrap_or_default());
        let open = File::open(&path)?;
        // SAFETY: `loop_info64` holds only integers, for which zero is valid.
        let mut status: loop_info64 = unsafe { std::mem::zeroed() };
        // SAFETY: `LOOP_GET_STATUS64` writes one `loop_info64`.
        unsafe { get_status(open.as_raw_fd(), &raw mut status) }?;
        let backing = backing.metadata()?;
        let is_attached = (status.lo_device, status.lo_inode) == (backing.dev(), backing.ino());
        Ok(is_attached.then_some(Self { path, open }))
    }

    /// Gives the device the length that its file has now.
    pub fn reread_size(&self) -> io::Result<()> {
        // SAFETY: `LOOP_SET_CAPACITY` takes no argument.
        unsafe { set_capacity(self.open.as_raw_fd()) }?;
        Ok(())
    }

    /// Keeps `fstrim` from punching holes in the device's file. Kernels before Linux 5.19 ignore this.
    fn refuse_discards(&self) -> io::Result<()> {
        let name = self.path.file_name().unwrap_or_default();
        fs::write(Path::new("/sys/block").join(name).join("queue/discard_max_bytes"), "0")
    }
}

/// Returns whether the device with this number is a loop device.
pub fn is_loop_device(number: u64) -> bool {
    major(number) == LOOP_MAJOR
}

/// Attaches a free loop device to `backing`, read-only.
pub fn attach(backing: &File) -> io::Result<LoopDevice> {
    attach_with(backing, File::options().read(true), |_| {})
}

/// Attaches a free loop device to `backing`, which must be open for writing too.
pub fn attach_writable(backing: &File) -> io::Result<LoopDevice> {
    attach_with(backing, File::options().read(true).write(true), |_| {})
}

/// Does what [`attach_writable`] does, but with direct I/O, so that the data is not cached twice, and without discards.
pub fn attach_direct(backing: &File) -> io::Result<LoopDevice> {
    let device = attach_with(backing, File::options().read(true).write(true), |config| {
        config.block_size = DIRECT_BLOCK_BYTES;
        config.info.lo_flags |= LO_FLAGS_DIRECT_IO as u32;
    })?;
    device.refuse_discards().map(|()| device)
}

fn attach_with(
    backing: &File,
    options: &OpenOptions,
    adjust: impl FnOnce(&mut loop_config),
) -> io::Result<LoopDevice> {
    let control = File::open("/dev/loop-control")?;
    // SAFETY: `loop_config` holds only integers, for which zero is valid.
    let mut config: loop_config = unsafe { std::mem::zeroed() };
    config.fd = backing.as_raw_fd().cast_unsigned();
    config.info.lo_flags = LO_FLAGS_AUTOCLEAR as u32;
    adjust(&mut config);
    loop {
        // SAFETY: `LOOP_CTL_GET_FREE` takes no argument.
        let number = unsafe { get_free(control.as_raw_fd()) }?;
        let path = PathBuf::from(format!("/dev/loop{number}"));
        let device = options.open(&path)?;
        // SAFETY: `LOOP_CONFIGURE` reads one `loop_config`.
        match unsafe { configure(device.as_raw_fd(), &raw const config) } {
            Ok(_) => return Ok(LoopDevice { path, open: device }),
            // Another program took the device between the two calls.
            Err(Errno::EBUSY) => {}
            Err(error) => return Err(error.into()),
        }
    }
}
