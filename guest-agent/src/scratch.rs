//! The tmpfs mounts that a pod's containers share: `/dev/shm`, and each emptyDir in memory.
//!
//! The source of such a mount in a spec is `NAME` or `NAME/SUBPATH`. The tmpfs is `/scratch/NAME` in the
//! agent's own root, and lasts as long as the guest.

use std::ffi::CString;
use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::fs::{Mode, OFlags, ResolveFlags, fstat, mkdirat, openat2};
use rustix::io::Errno;
use rustix::mount::{MountFlags, mount};
use smolder_proto::Mount;

/// The type of such a mount in a spec.
pub const MOUNT_TYPE: &str = "scratch";

const SCRATCH_DIR: &str = "/scratch";

/// Returns the mount point of the tmpfs that `spec` names, and the subpath within the tmpfs.
fn split_source(spec: &Mount) -> (PathBuf, &Path) {
    let (name, subpath) = spec.source.split_once('/').unwrap_or((&spec.source, ""));
    (Path::new(SCRATCH_DIR).join(name), subpath.as_ref())
}

/// Mounts the tmpfs that `spec` names, unless an earlier mount has named it.
pub fn mount_once(spec: &Mount) -> Result<()> {
    let (mount_point, _) = split_source(spec);
    fs::create_dir_all(SCRATCH_DIR)?;
    match fs::create_dir(&mount_point) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => return Ok(()),
        result => result?,
    }
    mount("tmpfs", &mount_point, "tmpfs", MountFlags::empty(), &*CString::new(&*spec.data)?)
        .inspect_err(|_| drop(fs::remove_dir(&mount_point)))
        .with_context(|| format!("cannot mount a tmpfs for {:?}", spec.destination))
}

/// Opens the source of `spec`, and creates the directories of its subpath as kubelet would.
///
/// Paths resolve only beneath the tmpfs, so a symbolic link that a container has left cannot lead outside.
pub fn open_source(spec: &Mount) -> Result<OwnedFd> {
    let (mount_point, subpath) = split_source(spec);
    let root = OwnedFd::from(File::open(mount_point)?);
    let mode = Mode::from_raw_mode(fstat(&root)?.st_mode);
    let open_beneath = |path: &Path| {
        openat2(&root, path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), ResolveFlags::BENEATH)
    };
    let mut path = PathBuf::from(".");
    for name in subpath {
        match mkdirat(open_beneath(&path)?, name, mode) {
            Err(Errno::EXIST) => {}
            result => result?,
        }
        path.push(name);
    }
    Ok(open_beneath(&path)?)
}
