//! The tmpfs volumes that a pod's containers share: `/dev/shm`, and each emptyDir in memory.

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

pub const TYPE: &str = "scratch";

fn locate(wanted: &Mount) -> (PathBuf, &Path) {
    let (name, path) = wanted.source.split_once('/').unwrap_or((&wanted.source, ""));
    (Path::new("/scratch").join(name), path.as_ref())
}

pub fn provide(wanted: &Mount) -> Result<()> {
    let (volume, _) = locate(wanted);
    fs::create_dir_all("/scratch")?;
    match fs::create_dir(&volume) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => return Ok(()),
        made => made?,
    }
    mount("tmpfs", &volume, "tmpfs", MountFlags::empty(), &*CString::new(&*wanted.data)?)
        .inspect_err(|_| drop(fs::remove_dir(&volume)))
        .with_context(|| format!("cannot mount a tmpfs for {:?}", wanted.destination))
}

/// Makes the folders of a subPath, as kubelet would. No link that a container has left leads out.
pub fn open(wanted: &Mount) -> Result<OwnedFd> {
    let (volume, path) = locate(wanted);
    let volume = OwnedFd::from(File::open(volume)?);
    let mode = Mode::from_raw_mode(fstat(&volume)?.st_mode);
    let reach = |path: &Path| {
        openat2(&volume, path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), ResolveFlags::BENEATH)
    };
    let mut reached = PathBuf::from(".");
    for name in path {
        match mkdirat(reach(&reached)?, name, mode) {
            Err(Errno::EXIST) => {}
            made => made?,
        }
        reached.push(name);
    }
    Ok(reach(&reached)?)
}
