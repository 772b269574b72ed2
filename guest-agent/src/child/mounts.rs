//! Sets up the container's mount namespace.
//!
//! The root is entered before anything is mounted. The image's symbolic links then resolve inside the root,
//! so no destination needs checking.

use std::ffi::CString;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result};
use rustix::fs::{CWD, StatVfsMountFlags, statvfs};
use rustix::mount::{
    MountFlags, MountPropagationFlags, MoveMountFlags, OpenTreeFlags, UnmountFlags, mount, mount_bind,
    mount_bind_recursive, mount_change, mount_remount, move_mount, open_tree, unmount,
};
use smolder_proto::{Container, Mount, Process};

use super::copy_up::copy_working_directory;
use super::devices;
use super::paths::{ensure_directory, ensure_file, ignore};
use crate::overlay::{Overlay, STAGED};
use crate::{disks, scratch};

/// Makes `rootfs` the root, and sets up its mounts, devices, working directory, names and sysctls.
pub fn enter_rootfs(rootfs: &str, container: &Container, init: &Process) -> Result<()> {
    let failure = |spec: &Mount| format!("cannot mount {} on {:?}", spec.r#type, spec.destination);
    // The sources of bind mounts and the guest's devices are out of reach once the root has changed.
    let mut sources = Vec::new();
    for spec in &container.mounts {
        sources.push(clone_source(spec).with_context(|| failure(spec))?);
    }
    let device_nodes = devices::list(container)?;

    pivot_root(rootfs)?;
    for (spec, source) in container.mounts.iter().zip(sources) {
        let result = match source {
            Some(source) => bind(source, spec),
            None => mount_filesystem(spec),
        };
        result.with_context(|| failure(spec))?;
    }
    devices::create(device_nodes).context("cannot fill /dev")?;
    ensure_directory(init.cwd.as_ref()).with_context(|| format!("cannot create {:?}", init.cwd))?;
    set_kernel_parameters(container)
}

/// Hides the masked paths and protects the read-only ones. This comes last, when nothing more is written.
pub fn apply_masks(container: &Container) -> Result<()> {
    for path in &container.readonly_paths {
        ignore(ErrorKind::NotFound, bind_readonly(path))
            .with_context(|| format!("cannot make {path:?} read-only"))?;
    }
    for path in &container.masked_paths {
        ignore(ErrorKind::NotFound, mask(path)).with_context(|| format!("cannot mask {path:?}"))?;
    }
    for spec in container.mounts.iter().filter(|spec| is_readonly_tmpfs(spec)) {
        remount_readonly(&spec.destination)
            .with_context(|| format!("cannot protect {:?}", spec.destination))?;
    }
    if container.readonly_root {
        remount_readonly("/").context("cannot make the root read-only")?;
    }
    Ok(set_propagation("/".as_ref(), container.root_propagation)?)
}

/// Returns a detached clone of the mount that `spec` binds, or `None` if `spec` mounts a new filesystem.
pub fn clone_source(spec: &Mount) -> Result<Option<OwnedFd>> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
    let source = match &*spec.r#type {
        "bind" => open_tree(CWD, &spec.source, flags)?,
        disks::VOLUME_MOUNT_TYPE => open_tree(CWD, disks::volume_path(spec.source.parse()?), flags)?,
        STAGED => open_tree(CWD, Overlay::new(0, spec.source.parse()?).merged_path(), flags)?,
        scratch::MOUNT_TYPE => {
            open_tree(scratch::open_source(spec)?, c"", flags | OpenTreeFlags::AT_EMPTY_PATH)?
        }
        _ => return Ok(None),
    };
    Ok(Some(source))
}

/// Attaches a mount from [`clone_source`] at the destination of `spec`, which is created if it is missing.
pub fn bind(source: OwnedFd, spec: &Mount) -> Result<()> {
    let source = File::from(source);
    let destination = Path::new(&spec.destination);
    if source.metadata()?.is_dir() {
        ensure_directory(destination)?;
    } else {
        ensure_file(destination)?;
    }
    let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_SYMLINKS;
    move_mount(&source, c"", CWD, destination, flags)?;
    if spec.flags != 0 {
        mount_remount(destination, MountFlags::BIND | MountFlags::from_bits_retain(spec.flags), "")?;
    }
    Ok(set_propagation(destination, spec.propagation)?)
}

/// Makes `rootfs` the root, and detaches the old root.
fn pivot_root(rootfs: &str) -> Result<()> {
    std::env::set_current_dir(rootfs)?;
    // This stacks the old root on the new one, so the old root needs no directory of its own.
    rustix::process::pivot_root(".", ".").context("cannot enter the root")?;
    unmount(".", UnmountFlags::DETACH)?;
    Ok(std::env::set_current_dir("/")?)
}

fn mount_filesystem(spec: &Mount) -> Result<()> {
    let destination = Path::new(&spec.destination);
    let mut flags = MountFlags::from_bits_retain(spec.flags);
    if is_readonly_tmpfs(spec) {
        flags.remove(MountFlags::RDONLY);
    }
    // A tmpfs takes the mode of the directory that it covers, unless a later option overrides the mode.
    let data = match destination.metadata() {
        Ok(covered) if spec.r#type == "tmpfs" => format!("mode={:o},{}", covered.mode() & 0o7777, spec.data),
        _ => spec.data.clone(),
    };
    ensure_directory(destination)?;
    // A directory can still be read through the working directory when a mount covers it.
    if spec.copies_up {
        std::env::set_current_dir(destination)?;
    }
    mount(&spec.source, destination, &spec.r#type, flags, &*CString::new(data)?)?;
    if spec.copies_up {
        copy_working_directory(destination).context("cannot copy the files that it covers")?;
        std::env::set_current_dir("/")?;
    }
    Ok(set_propagation(destination, spec.propagation)?)
}

/// Returns whether `spec` is a read-only tmpfs. Such a tmpfs stays writable until [`apply_masks`], so that
/// device nodes and the mount points of later mounts can be created in it.
fn is_readonly_tmpfs(spec: &Mount) -> bool {
    spec.r#type == "tmpfs" && MountFlags::from_bits_retain(spec.flags).contains(MountFlags::RDONLY)
}

/// Sets the hostname, the domain name and the sysctls.
fn set_kernel_parameters(container: &Container) -> Result<()> {
    if !container.hostname.is_empty() {
        rustix::system::sethostname(container.hostname.as_bytes()).context("cannot set the hostname")?;
    }
    if !container.domainname.is_empty() {
        rustix::system::setdomainname(container.domainname.as_bytes())
            .context("cannot set the domain name")?;
    }
    for sysctl in &container.sysctls {
        fs::write(Path::new("/proc/sys").join(&sysctl.name), &sysctl.value)
            .with_context(|| format!("cannot set sysctl {:?}", sysctl.name))?;
    }
    Ok(())
}

/// Covers a directory with an empty tmpfs, and any other file with `/dev/null`.
fn mask(path: &str) -> io::Result<()> {
    if fs::metadata(path)?.is_dir() {
        Ok(mount("tmpfs", path, "tmpfs", MountFlags::RDONLY, None)?)
    } else {
        Ok(mount_bind("/dev/null", path)?)
    }
}

/// Makes a path read-only by binding it onto itself.
fn bind_readonly(path: &str) -> io::Result<()> {
    mount_bind_recursive(path, path)?;
    remount_readonly(path)
}

/// Makes a mount read-only, and keeps its `nosuid`, `nodev` and `noexec` flags.
fn remount_readonly(path: &str) -> io::Result<()> {
    let kept = statvfs(path)?.f_flag
        & (StatVfsMountFlags::NOSUID | StatVfsMountFlags::NODEV | StatVfsMountFlags::NOEXEC);
    // These three `statvfs` flags have the same values as the mount flags.
    let kept = MountFlags::from_bits_retain(kept.bits().try_into().unwrap_or_default());
    Ok(mount_remount(path, MountFlags::BIND | MountFlags::RDONLY | kept, "")?)
}

fn set_propagation(path: &Path, flags: u32) -> rustix::io::Result<()> {
    if flags == 0 { Ok(()) } else { mount_change(path, MountPropagationFlags::from_bits_retain(flags)) }
}
