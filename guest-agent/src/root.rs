//! The container's root filesystem: the image under a tmpfs upper, whose content can go to the host
//! and come back.

use std::ffi::CString;
use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown};

use anyhow::{Context, Result};
use rustix::mount::{MountFlags, mount};
use smolder_proto::Piece;
use smolder_upper::{Applier, Pieces};

pub const ROOTFS: &str = "/rootfs";
const UPPER: &str = "/upper/fs";

/// Reads and writes of the upper that are under way.
#[derive(Default)]
pub struct Transfers {
    reading: Option<Pieces>,
    writing: Option<Applier>,
}

pub fn mount_all(root: &smolder_proto::Root) -> Result<()> {
    let mount_new = |source: &str, target: &str, kind: &str, flags, options: String| -> Result<()> {
        fs::create_dir(target)?;
        mount(source, target, kind, flags, &*CString::new(options)?)
            .with_context(|| format!("cannot mount {target}"))
    };
    mount_new("/dev/vda", "/image", "erofs", MountFlags::RDONLY, String::new())?;
    let limits = format!("size={},nr_inodes={},noswap,mode=700", root.upper_bytes, root.upper_inodes);
    mount_new("upper", "/upper", "tmpfs", MountFlags::empty(), limits)?;
    fs::create_dir("/upper/work")?;
    // An overlay's root has the attributes of its upper's.
    fs::create_dir(UPPER)?;
    chown(UPPER, Some(root.uid), Some(root.gid))?;
    fs::set_permissions(UPPER, Permissions::from_mode(root.mode))?;
    let layers = format!(
        "lowerdir=/image,upperdir={UPPER},workdir=/upper/work,index=off,metacopy=off,redirect_dir=off"
    );
    mount_new("overlay", ROOTFS, "overlay", MountFlags::empty(), layers)
}

/// The bytes and inodes that the upper has in use.
pub fn usage() -> Result<(u64, u64)> {
    let upper = rustix::fs::statvfs(UPPER)?;
    Ok(((upper.f_blocks - upper.f_bfree) * upper.f_frsize, upper.f_files - upper.f_ffree))
}

impl Transfers {
    pub fn read(&mut self, from_start: bool) -> Result<Vec<Piece>> {
        if from_start {
            self.reading = Some(Pieces::of(&[UPPER])?);
        }
        Ok(smolder_upper::batch(self.reading.as_mut().context("the upper is not being read")?)?)
    }

    /// After a failure, the next call begins anew.
    pub fn write(&mut self, pieces: Vec<Piece>) -> Result<()> {
        let mut applier = self.writing.take().unwrap_or_else(|| Applier::new(ROOTFS.as_ref()));
        if pieces.is_empty() {
            return Ok(applier.finish()?);
        }
        pieces.into_iter().try_for_each(|piece| applier.take(piece))?;
        self.writing = Some(applier);
        Ok(())
    }
}
