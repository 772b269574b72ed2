//! The mounts that the snapshotter itself keeps on the host.

use std::ffi::CString;
use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use linux_raw_sys::loop_device::{LO_FLAGS_AUTOCLEAR, LOOP_CONFIGURE, LOOP_CTL_GET_FREE, loop_config};
use rustix::io::Errno;
use rustix::mount::{MountFlags, UnmountFlags, mount};

use super::record::Tmpfs;

pub fn is_mounted(folder: &Path) -> io::Result<bool> {
    Ok(fs::metadata(folder)?.dev() != fs::metadata(folder.join(".."))?.dev())
}

/// Does nothing if nothing is mounted there.
pub fn unmount(folder: &Path) -> io::Result<()> {
    match rustix::mount::unmount(folder, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW) {
        Ok(()) | Err(Errno::INVAL | Errno::NOENT) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

pub fn tmpfs(folder: &Path, Tmpfs { bytes, inodes }: Tmpfs) -> io::Result<()> {
    let options = CString::new(format!("size={bytes},nr_inodes={inodes},mode=700"))?;
    Ok(mount("smolder", folder, "tmpfs", MountFlags::empty(), &*options)?)
}

/// Linux 6.12 and later can mount the file itself.
pub fn erofs(disk: &Path, folder: &Path) -> io::Result<()> {
    match mount(disk, folder, "erofs", MountFlags::RDONLY, None) {
        Err(Errno::NOTBLK) => erofs_on_loop(disk, folder),
        Err(Errno::NODEV) => Err(io::Error::other("this kernel has no EROFS; run `smolder doctor`")),
        mounted => Ok(mounted?),
    }
}

/// The loop device frees itself with the mount.
#[expect(unsafe_code, reason = "rustix has no loop ioctls")]
pub(super) fn erofs_on_loop(disk: &Path, folder: &Path) -> io::Result<()> {
    let (control, backing) = (File::open("/dev/loop-control")?, File::open(disk)?);
    // SAFETY: the structure holds only integers.
    let mut config: loop_config = unsafe { std::mem::zeroed() };
    config.fd = backing.as_raw_fd().cast_unsigned();
    config.info.lo_flags = LO_FLAGS_AUTOCLEAR as u32;
    loop {
        // SAFETY: this request takes no argument.
        let number = unsafe { libc::ioctl(control.as_raw_fd(), LOOP_CTL_GET_FREE.into()) };
        if number < 0 {
            return Err(io::Error::last_os_error());
        }
        let path = format!("/dev/loop{number}");
        let device = File::open(&path)?;
        // SAFETY: this request reads one `loop_config`.
        if unsafe { libc::ioctl(device.as_raw_fd(), LOOP_CONFIGURE.into(), &raw const config) } == 0 {
            return Ok(mount(path, folder, "erofs", MountFlags::RDONLY, None)?);
        }
        // Busy: another program took the device between the two calls.
        let error = io::Error::last_os_error();
        if error.kind() != io::ErrorKind::ResourceBusy {
            return Err(error);
        }
    }
}
