//! A container's overlays, and where their directories lie in the agent's own root.
//!
//! Overlay 0 is the container's root, whose lower layer is the image. Each further overlay is a
//! [staged directory](crate::staged), whose lower layer is a share. All uppers of a container are on one filesystem.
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
use std::os::unix::fs::{PermissionsExt, chown};

use anyhow::{Context, Result};
use rustix::mount::{MountFlags, mount};

/// The type of a staged directory's mount in a spec, and the source of its filesystem in `mountinfo`.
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

/// Lets a redirect hold any path that a system call can name. With the kernel's default of 256 bytes, a file that lies
/// deeper in the image could be neither moved nor linked.
pub fn allow_long_redirects() -> Result<()> {
    Ok(fs::write("/sys/module/overlay/parameters/redirect_max", "4095")?)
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
        // A pod's containers share its staged directories, so those are all container 0's.
        Self { container: if index == 0 { container } else { 0 }, index }
    }

    pub fn upper_path(self) -> String {
        format!("{}/{}", uppers_path(self.container), self.index)
    }

    pub fn merged_path(self) -> String {
        format!("/{}/{}", self.container, self.index)
    }

    pub fn work_path(self) -> String {
        format!("{}.work", self.upper_path())
    }

    /// Creates the upper and the work directory, unless an earlier task has left them on a disk.
    pub fn create_upper(self, root: RootAttributes) -> Result<()> {
        let upper = self.upper_path();
        // The work directory is made last, so an upper is complete if it has one.
        if !fs::exists(self.work_path())? {
            fs::create_dir_all(&upper)?;
            // The root of an overlay has the attributes of the root of its upper.
            chown(&upper, Some(root.uid), Some(root.gid))?;
            fs::set_permissions(&upper, Permissions::from_mode(root.mode))?;
            fs::create_dir(self.work_path())?;
        }
        Ok(())
    }

    /// Mounts the kernel's overlayfs, with the container's image as the lower layer.
    ///
    /// Without `xino`, files would report the device of their layer, and directories that of the overlay. `du -x` and
    /// `find -xdev` would then skip every file.
    pub fn mount_over_image(self) -> Result<()> {
        let (lower, upper, work) = (image_path(self.container), self.upper_path(), self.work_path());
        let options = format!(
            "lowerdir={lower},upperdir={upper},workdir={work},index=off,xino=on,metacopy=on,redirect_dir=on"
        );
        create_and_mount("overlay", &self.merged_path(), "overlay", MountFlags::empty(), options)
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
