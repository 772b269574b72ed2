//! The mounts that Smolder keeps on the host.

use std::fmt::Display;
use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use nix::errno::Errno;
use nix::mount::{MntFlags, MsFlags, mount, umount2};

use super::loop_device;

/// Returns whether a filesystem is mounted on `dir`.
pub fn is_mounted(dir: &Path) -> io::Result<bool> {
    Ok(fs::metadata(dir)?.dev() != fs::metadata(dir.join(".."))?.dev())
}

/// Detaches the filesystem on `dir`. Does nothing if `dir` is not a mount point or does not exist.
pub fn unmount(dir: &Path) -> io::Result<()> {
    match umount2(dir, MntFlags::MNT_DETACH | MntFlags::UMOUNT_NOFOLLOW) {
        Ok(()) | Err(Errno::EINVAL | Errno::ENOENT | Errno::ENOTDIR) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

/// Mounts a tmpfs that only root can enter.
pub fn mount_tmpfs(dir: &Path, bytes: u64, inodes: u64) -> io::Result<()> {
    let options = format!("size={bytes},nr_inodes={inodes},mode=700");
    Ok(mount(Some("smolder"), dir, Some("tmpfs"), MsFlags::empty(), Some(options.as_str()))?)
}

/// Mounts an EROFS file. Linux 6.12 and later mount the file itself, and older kernels need a loop device.
pub fn mount_erofs(file: &Path, dir: &Path) -> io::Result<()> {
    match mount_erofs_source(file, dir, None) {
        Err(Errno::ENOTBLK) => mount_erofs_on_loop(file, dir),
        Err(Errno::ENODEV) => Err(io::Error::other("this kernel has no EROFS; run `smolder doctor`")),
        mounted => Ok(mounted?),
    }
}

/// Mounts an EROFS file through a loop device, which frees itself when the filesystem is unmounted.
pub fn mount_erofs_on_loop(file: &Path, dir: &Path) -> io::Result<()> {
    let device = loop_device::attach(&File::open(file)?)?;
    Ok(mount_erofs_source(&device.path, dir, None)?)
}

/// Mounts an EROFS view, whose files have their data in the files `devices`.
pub fn mount_erofs_view(view: &Path, devices: &[File], dir: &Path) -> io::Result<()> {
    let by_descriptor = devices.iter().map(|device| format!("/proc/self/fd/{}", device.as_raw_fd()));
    match mount_erofs_source(view, dir, Some(&device_options(by_descriptor))) {
        Err(Errno::ENOTBLK) => {
            let view = loop_device::attach(&File::open(view)?)?;
            let devices = devices.iter().map(loop_device::attach).collect::<io::Result<Vec<_>>>()?;
            let options = device_options(devices.iter().map(|device| device.path.display()));
            Ok(mount_erofs_source(&view.path, dir, Some(&options))?)
        }
        mounted => Ok(mounted?),
    }
}

fn device_options(paths: impl Iterator<Item = impl Display>) -> String {
    paths.map(|path| format!("device={path}")).collect::<Vec<_>>().join(",")
}

fn mount_erofs_source(source: &Path, dir: &Path, options: Option<&str>) -> nix::Result<()> {
    mount(Some(source), dir, Some("erofs"), MsFlags::MS_RDONLY, options)
}
