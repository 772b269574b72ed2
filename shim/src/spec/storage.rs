//! The mounts that annotations add or change: volumes, drives and staged directories.

use std::path::Path;

use rustix::mount::MountFlags;
use smolder_config::{Attachment, Storage};
use smolder_proto::{Mount, SHARES_DIR};

use crate::error::{Error, Result};
use crate::spec::Share;

/// A bind mount of a drive's share.
pub fn drive_mount(share: usize, drive: &Attachment) -> Mount {
    mount("bind", format!("{SHARES_DIR}/{share}"), drive)
}

fn mount(kind: &str, source: String, at: &Attachment) -> Mount {
    let (destination, flags) =
        (at.path.to_string_lossy().into(), if at.readonly { MountFlags::RDONLY.bits() } else { 0 });
    Mount { r#type: kind.into(), source, destination, flags, ..Mount::default() }
}

/// Before the mounts that lie beneath it, which it would else hide.
pub fn insert(mounts: &mut Vec<Mount>, new: Mount) -> Result<()> {
    if mounts.iter().any(|mount| Path::new(&mount.destination) == Path::new(&new.destination)) {
        return Err(Error::Invalid(format!("two things are to be mounted on {:?}", new.destination)));
    }
    let beneath = mounts.iter().position(|mount| Path::new(&mount.destination).starts_with(&new.destination));
    mounts.insert(beneath.unwrap_or(mounts.len()), new);
    Ok(())
}

/// The volumes have the drives from `first_drive`. Returns the share of each staged directory.
pub fn arrange(
    mounts: &mut Vec<Mount>,
    shares: &mut [Share],
    storage: &Storage,
    first_drive: u32,
) -> Result<Vec<usize>> {
    for (drive, volume) in (first_drive..).zip(&storage.volumes) {
        insert(mounts, mount("volume", drive.to_string(), volume))?;
    }
    let stage = |(tree, path): (u32, &std::path::PathBuf)| {
        let refuse = |why: &str| Error::Invalid(format!("smolder.staged: {path:?} {why}"));
        let number = shares.iter().rposition(|share| share.destination == *path && share.source.is_dir());
        let number = number.ok_or_else(|| refuse("is not where a directory of the host's is mounted"))?;
        if shares[number].readonly {
            return Err(refuse("is mounted read-only; leave that out, as staging protects the host's files"));
        }
        shares[number] =
            Share { readonly: true, recursive: false, follows_host: false, ..shares[number].clone() };
        let source = format!("{SHARES_DIR}/{number}");
        let mount = mounts.iter_mut().find(|mount| mount.source == source).expect("each share has one");
        (mount.r#type, mount.source) = ("staged".into(), tree.to_string());
        Ok(number)
    };
    (1..).zip(&storage.staged).map(stage).collect()
}
