//! Loop devices, through which the host mounts a drive's ext4, and kernels before Linux 6.12 an EROFS file.
#![expect(unsafe_code, reason = "an ioctl has no safe form")]

use std::fs::{File, OpenOptions};
use std::io;
use std::os::fd::AsRawFd;
use std::path::PathBuf;

use linux_raw_sys::loop_device::{LO_FLAGS_AUTOCLEAR, LOOP_CONFIGURE, LOOP_CTL_GET_FREE, loop_config};
use nix::errno::Errno;

/// A loop device, which stays attached to its file while it is open or mounted.
pub struct LoopDevice {
    pub path: PathBuf,
    _open: File,
}

nix::ioctl_none_bad!(get_free, LOOP_CTL_GET_FREE);
nix::ioctl_write_ptr_bad!(configure, LOOP_CONFIGURE, loop_config);

/// Attaches a free loop device to `backing`, read-only.
pub fn attach(backing: &File) -> io::Result<LoopDevice> {
    attach_with(backing, File::options().read(true))
}

/// Attaches a free loop device to `backing`, which must be open for writing too.
pub fn attach_writable(backing: &File) -> io::Result<LoopDevice> {
    attach_with(backing, File::options().read(true).write(true))
}

fn attach_with(backing: &File, options: &OpenOptions) -> io::Result<LoopDevice> {
    let control = File::open("/dev/loop-control")?;
    // SAFETY: `loop_config` holds only integers, for which zero is valid.
    let mut config: loop_config = unsafe { std::mem::zeroed() };
    config.fd = backing.as_raw_fd().cast_unsigned();
    config.info.lo_flags = LO_FLAGS_AUTOCLEAR as u32;
    loop {
        // SAFETY: `LOOP_CTL_GET_FREE` takes no argument.
        let number = unsafe { get_free(control.as_raw_fd()) }?;
        let path = PathBuf::from(format!("/dev/loop{number}"));
        let device = options.open(&path)?;
        // SAFETY: `LOOP_CONFIGURE` reads one `loop_config`.
        match unsafe { configure(device.as_raw_fd(), &raw const config) } {
            Ok(_) => return Ok(LoopDevice { path, _open: device }),
            // Another program took the device between the two calls.
            Err(Errno::EBUSY) => {}
            Err(error) => return Err(error.into()),
        }
    }
}
