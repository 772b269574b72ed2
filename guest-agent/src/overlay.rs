//! A container's overlays, and where their directories lie in the agent's own root.
//!
//! Overlay 0 is the container's root, whose lower layer is the image. Each further overlay is a staged
//! directory, whose lower layer is a share. All uppers of a container are on one filesystem.
//!
//! ```text
//! /CONTAINER/image              the image
//! /CONTAINER/upper              the filesystem of the uppers
//! /CONTAINER/upper/INDEX        an overlay's upper
//! /CONTAINER/upper/INDEX.work   its work directory
//! /CONTAINER/INDEX              its mount point
//! ```

use std::ffi::CString;
use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};

use anyhow::{Context, Result};
use rustix::mount::{MountFlags, mount};
use smolder_proto::SHARES_DIR;

/// The type of a staged directory's mount in a spec, and the source of its overlay in `mountinfo`.
pub const STAGED: &str = "staged";

/// Identifies one overlay of one container. The protocol calls an overlay a tree.
#[derive(Clone, Copy)]
pub struct Overlay {
    container: u32,
    index: u32,
}

/// The owner and permissions of an overlay's root directory.
pub struct RootAttributes {
    pub uid: u32,
    pub gid: u32,
    pub mode: u32,
}

/// Returns the mount point of a container's image.
pub fn image_path(container: u32) -> String {
    format!("/{container}/image")
}

/// Returns the mount point of the filesystem that holds a container's uppers.
pub fn uppers_path(container: u32) -> String {
    format!("/{container}/upper")
}

impl Overlay {
    pub fn new(container: u32, index: u32) -> Self {
        Self { container, index }
    }

    pub fn upper_path(self) -> String {
        format!("{}/{}", uppers_path(self.container), self.index)
    }

    pub fn merged_path(self) -> String {
        format!("/{}/{}", self.container, self.index)
    }

    /// Mounts the overlay of `lower` and its upper, which is created if it does not exist. `source` is the
    /// overlay's name in `mountinfo`.
    pub fn mount(self, source: &str, lower: &str, root: RootAttributes) -> Result<()> {
        let upper = self.upper_path();
        let work = format!("{upper}.work");
        // The work directory is made last, so an upper on a disk from an earlier task is complete if it has one.
        if !fs::exists(&work)? {
            fs::create_dir_all(&upper)?;
            // The root of an overlay has the attributes of the root of its upper.
            chown(&upper, Some(root.uid), Some(root.gid))?;
            fs::set_permissions(&upper, Permissions::from_mode(root.mode))?;
            fs::create_dir(&work)?;
        }
        let layers = format!("lowerdir={lower},upperdir={upper},workdir={work}");
        let options = layers + ",index=off,metacopy=off,redirect_dir=off,xino=off";
        create_and_mount(source, &self.merged_path(), "overlay", MountFlags::empty(), options)
    }

    /// Mounts the overlay as a staged directory over the share with this number.
    ///
    /// This waits for the host, so only the filesystem worker may call it.
    pub fn mount_staged(self, share: u32) -> Result<()> {
        let lower = format!("{SHARES_DIR}/{share}");
        let metadata = fs::metadata(&lower)?;
        let root =
            RootAttributes { uid: metadata.uid(), gid: metadata.gid(), mode: metadata.mode() & 0o7777 };
        self.mount(STAGED, &lower, root)
    }
}

/// Creates the directory `target`, and mounts a filesystem on it.
pub fn create_and_mount(
    source: &str,
    target: &str,
    fs_type: &str,
    flags: MountFlags,
    options: String,
) -> Result<()> {
    fs::create_dir_all(target)?;
    mount(source, target, fs_type, flags, &*CString::new(options)?)
        .with_context(|| format!("cannot mount {target}"))
}
