//! The mounts that annotations add or change: volumes, drives and staged directories.

use std::path::{Path, PathBuf};

use oci_spec::runtime::{self as oci, Spec};
use rustix::mount::MountFlags;
use smolder_config::Attachment;
use smolder_proto::Mount;

use super::pod;
use super::share::{Share, guest_path};
use crate::error::{Error, Result};

/// Returns the bind mount that attaches a drive, whose directory is the share with the index `share`.
pub fn drive_mount(share: usize, drive: &Attachment) -> Mount {
    attachment_mount("bind", guest_path(share), drive)
}

fn attachment_mount(kind: &str, source: String, attachment: &Attachment) -> Mount {
    let destination = attachment.path.to_string_lossy().into();
    let flags = if attachment.readonly { MountFlags::RDONLY.bits() } else { 0 };
    Mount { r#type: kind.into(), source, destination, flags, ..Mount::default() }
}

/// Inserts `new` before the first mount beneath its destination, because mounting it later would hide that mount.
/// Fails if another mount has the same destination.
pub fn insert(mounts: &mut Vec<Mount>, new: Mount) -> Result<()> {
    let destination = Path::new(&new.destination);
    if mounts.iter().any(|mount| Path::new(&mount.destination) == destination) {
        return Err(Error::Invalid(format!("two things are to be mounted on {:?}", new.destination)));
    }
    let first_beneath =
        mounts.iter().position(|mount| Path::new(&mount.destination).starts_with(destination));
    mounts.insert(first_beneath.unwrap_or(mounts.len()), new);
    Ok(())
}

/// Returns whether `mount` is an anonymous volume of nerdctl's, with one of Smolder's volumes to take its place. nerdctl
/// adds such a mount for each `VOLUME` of the image, and a user has no flag to prevent that.
pub(super) fn is_replaced_by_volume(mount: &oci::Mount, volumes: &[Attachment]) -> bool {
    let data = mount.source().as_deref().filter(|source| source.ends_with("_data"));
    let name = data.and_then(|data| data.parent()?.file_name()?.to_str());
    let is_anonymous =
        name.is_some_and(|name| name.len() == 64 && name.bytes().all(|byte| byte.is_ascii_hexdigit()));
    is_anonymous && volumes.iter().any(|volume| volume.path == *mount.destination())
}

/// Adds a mount for each volume. The volumes are on consecutive writable disks, numbered from `first_disk`.
pub(super) fn add_volumes(mounts: &mut Vec<Mount>, volumes: &[Attachment], first_disk: u32) -> Result<()> {
    for (disk, volume) in (first_disk..).zip(volumes) {
        insert(mounts, attachment_mount("volume", disk.to_string(), volume))?;
    }
    Ok(())
}

/// Returns whether a container of a pod mounts the pod's staged directories, which are on `paths`. A container may
/// also mount them read-only, or not at all.
pub(super) fn prepare_pod_shares(shares: &mut [Share], paths: &[PathBuf], spec: &Spec) -> Result<bool> {
    let mut is_staging = false;
    for share in shares.iter_mut().filter(|share| paths.contains(&share.destination)) {
        // `stage_dirs` refuses a read-only share. The container's mount keeps its own read-only flag.
        share.readonly = false;
        is_staging = true;
    }
    // A mistyped path would otherwise let the container write straight to the volume that was meant.
    let can_write = |share: &&Share| {
        !share.readonly && share.source.is_dir() && !pod::is_deleted_with_pod(&share.source, spec)
    };
    match (paths.first(), shares.iter().find(can_write)) {
        (Some(path), Some(share)) if !is_staging => Err(Error::Invalid(format!(
            "smolder.staged: this container has no volume on {path:?}, but can write to the one on {:?}; stage that \
             volume, or mount it read-only",
            share.destination
        ))),
        _ => Ok(is_staging),
    }
}

/// Turns the bind mount on each of `paths` into a staged directory: an overlay in the guest over a read-only share.
pub(super) fn stage_dirs(mounts: &mut [Mount], shares: &mut [Share], paths: &[PathBuf]) -> Result<()> {
    // Overlay 0 is the container's root.
    for (overlay, path) in (1_u32..).zip(paths) {
        let invalid = |reason: &str| Error::Invalid(format!("smolder.staged: {path:?} {reason}"));
        let index = shares
            .iter()
            .rposition(|share| share.destination == *path && share.source.is_dir())
            .ok_or_else(|| invalid("is not where a directory of the host's is mounted"))?;
        let share = &mut shares[index];
        if share.readonly {
            return Err(invalid(
                "is mounted read-only; leave that out, as staging protects the host's files",
            ));
        }
        share.readonly = true;
        share.recursive = false;
        share.follows_host = false;

        let source = guest_path(index);
        let mount = mounts.iter_mut().find(|mount| mount.source == source).expect("each share has a mount");
        mount.r#type = "staged".into();
        mount.source = overlay.to_string();
    }
    Ok(())
}
