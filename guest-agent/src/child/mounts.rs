//! The container's mount namespace. The root is entered first, so the image's symbolic links
//! resolve inside it and no path needs checking.

use std::ffi::CString;
use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::Path;

use anyhow::{Context, Result};
use rustix::fs::{CWD, FileType, Mode, StatVfsMountFlags, mknodat, statvfs};
use rustix::mount::{
    MountFlags, MountPropagationFlags, MoveMountFlags, OpenTreeFlags, UnmountFlags, mount, mount_bind,
    mount_bind_recursive, mount_change, mount_remount, move_mount, open_tree, unmount,
};
use smolder_proto::{Container, Mount, Process};

use super::devices::Devices;
use crate::mounts::STAGED;
use crate::root::Tree;
use crate::{disks, scratch};

/// A copy of the mount that `wanted` binds, unless it is a new filesystem.
pub fn take(wanted: &Mount) -> Result<Option<OwnedFd>> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
    Ok(Some(match &*wanted.r#type {
        "bind" => open_tree(CWD, &wanted.source, flags)?,
        disks::VOLUME => open_tree(CWD, disks::place(wanted), flags)?,
        STAGED => open_tree(CWD, Tree { container: 0, number: wanted.source.parse()? }.merged(), flags)?,
        scratch::TYPE => open_tree(scratch::open(wanted)?, c"", flags | OpenTreeFlags::AT_EMPTY_PATH)?,
        _ => return Ok(None),
    }))
}

pub fn enter(root: &str, container: &Container, process: &Process) -> Result<()> {
    let failed = |wanted: &Mount| format!("cannot mount {} on {:?}", wanted.r#type, wanted.destination);
    let sources = container.mounts.iter().map(|wanted| take(wanted).with_context(|| failed(wanted)));
    let sources = sources.collect::<Result<Vec<_>>>()?;
    let devices = Devices::choose(container.privileged)?;

    std::env::set_current_dir(root)?;
    rustix::process::pivot_root(".", ".").context("cannot enter the root")?;
    unmount(".", UnmountFlags::DETACH)?;
    std::env::set_current_dir("/")?;
    for (wanted, source) in container.mounts.iter().zip(sources) {
        source
            .map_or_else(|| mount_new(wanted), |source| bind(source, wanted))
            .with_context(|| failed(wanted))?;
    }
    devices.make().context("cannot fill /dev")?;
    make_folder(process.cwd.as_ref()).with_context(|| format!("cannot create {:?}", process.cwd))?;

    if !container.hostname.is_empty() {
        rustix::system::sethostname(container.hostname.as_bytes()).context("cannot set the hostname")?;
    }
    if !container.domainname.is_empty() {
        rustix::system::setdomainname(container.domainname.as_bytes())
            .context("cannot set the domain name")?;
    }
    container.sysctls.iter().try_for_each(|sysctl| {
        fs::write(Path::new("/proc/sys").join(&sysctl.name), &sysctl.value)
            .with_context(|| format!("cannot set sysctl {:?}", sysctl.name))
    })
}

/// Takes away what the spec hides or protects, once nothing more has to be written.
pub fn seal(container: &Container) -> Result<()> {
    for path in &container.readonly_paths {
        let protect =
            mount_bind_recursive(path, path).map_err(io::Error::from).and_then(|()| remount_readonly(path));
        unless(ErrorKind::NotFound, protect).with_context(|| format!("cannot make {path:?} read-only"))?;
    }
    for path in &container.masked_paths {
        let mask = fs::metadata(path).and_then(|masked| match masked.is_dir() {
            true => Ok(mount("tmpfs", path, "tmpfs", MountFlags::RDONLY, None)?),
            false => Ok(mount_bind("/dev/null", path)?),
        });
        unless(ErrorKind::NotFound, mask).with_context(|| format!("cannot mask {path:?}"))?;
    }
    for wanted in container.mounts.iter().filter(|wanted| is_filled_later(wanted)) {
        remount_readonly(&wanted.destination)
            .with_context(|| format!("cannot protect {:?}", wanted.destination))?;
    }
    if container.readonly_root {
        remount_readonly("/").context("cannot make the root read-only")?;
    }
    Ok(propagate("/".as_ref(), container.root_propagation)?)
}

/// A read-only tmpfs first gets its device nodes and the mount points of later mounts.
fn is_filled_later(wanted: &Mount) -> bool {
    wanted.r#type == "tmpfs" && MountFlags::from_bits_retain(wanted.flags).contains(MountFlags::RDONLY)
}

pub fn bind(source: OwnedFd, wanted: &Mount) -> Result<()> {
    let (source, destination) = (File::from(source), Path::new(&wanted.destination));
    if source.metadata()?.is_dir() { make_folder(destination) } else { make_file(destination) }?;
    let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_SYMLINKS;
    move_mount(&source, c"", CWD, destination, flags)?;
    if wanted.flags != 0 {
        mount_remount(destination, MountFlags::BIND | MountFlags::from_bits_retain(wanted.flags), "")?;
    }
    Ok(propagate(destination, wanted.propagation)?)
}

fn mount_new(wanted: &Mount) -> Result<()> {
    let destination = Path::new(&wanted.destination);
    let mut flags = MountFlags::from_bits_retain(wanted.flags);
    if is_filled_later(wanted) {
        flags.remove(MountFlags::RDONLY);
    }
    // A tmpfs keeps the mode of the folder that it covers, unless its own options say otherwise.
    let data = match destination.metadata() {
        Ok(covered) if wanted.r#type == "tmpfs" => {
            format!("mode={:o},{}", covered.mode() & 0o7777, wanted.data)
        }
        _ => wanted.data.clone(),
    };
    make_folder(destination)?;
    mount(&wanted.source, destination, &wanted.r#type, flags, &*CString::new(data)?)?;
    Ok(propagate(destination, wanted.propagation)?)
}

fn propagate(path: &Path, flags: u32) -> rustix::io::Result<()> {
    if flags == 0 { Ok(()) } else { mount_change(path, MountPropagationFlags::from_bits_retain(flags)) }
}

fn remount_readonly(path: &str) -> io::Result<()> {
    // These have the same values as mount flags.
    let kept = statvfs(path)?.f_flag
        & (StatVfsMountFlags::NOSUID | StatVfsMountFlags::NODEV | StatVfsMountFlags::NOEXEC);
    let kept = MountFlags::from_bits_retain(kept.bits().try_into().unwrap_or_default());
    Ok(mount_remount(path, MountFlags::BIND | MountFlags::RDONLY | kept, "")?)
}

fn make_file(path: &Path) -> io::Result<()> {
    make(path, |path| Ok(mknodat(CWD, path, FileType::RegularFile, Mode::from(0o644), 0)?))
}

pub fn make_folder(path: &Path) -> io::Result<()> {
    make(path, |path| unless(ErrorKind::AlreadyExists, DirBuilder::new().mode(0o755).create(path)))
}

/// Creates `path` and the folders above it, or what it points to if it is a dangling link, as
/// `/var/run` and `/etc/resolv.conf` often are.
fn make(path: &Path, create: fn(&Path) -> io::Result<()>) -> io::Result<()> {
    match path.metadata() {
        Err(error) if error.kind() == ErrorKind::NotFound => {}
        found => return found.map(drop),
    }
    let parent = path.parent().unwrap_or("/".as_ref());
    make_folder(parent)?;
    match path.read_link() {
        Ok(target) => make(&parent.join(target), create),
        Err(_) => create(path),
    }
}

pub fn unless(harmless: ErrorKind, result: io::Result<()>) -> io::Result<()> {
    result.or_else(|error| if error.kind() == harmless { Ok(()) } else { Err(error) })
}
