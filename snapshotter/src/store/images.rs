//! The images: one EROFS disk for each chain of layers.
//!
//! The disk `images/NAME/disk.erofs` is merged from the chain's blobs when a snapshot first needs it, and is
//! mounted on `images/NAME/fs` while any snapshot does. An image can always be made again from its blobs.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::time::Instant;

use smolder_erofs::Limits;
use smolder_store::Seal;
use smolder_store::layout::store::{IMAGE_BLOBS, IMAGE_DISK};
use smolder_store::mount as host_mount;

use super::blobs::Blobs;
use super::error::{Context, Error, Result};
use super::keyed_mutex::KeyedMutex;
use super::layout::{self, Layout};

/// The directory in an image's directory on which the disk is mounted.
pub const MOUNT_POINT: &str = "fs";

/// The directory of images.
pub struct Images {
    layout: Layout,
    limits: Limits,
    /// Serializes the building, mounting and removal of each image, by the image's name.
    locks: KeyedMutex<String>,
}

/// How much of an image is still needed.
#[derive(Clone, Copy, PartialEq)]
pub enum Retain {
    /// The disk and its mount both stay.
    Mount,
    /// The disk stays, unmounted.
    Disk,
    /// The image is removed.
    Nothing,
}

impl Images {
    pub fn new(layout: Layout, limits: Limits) -> Self {
        Self { layout, limits, locks: KeyedMutex::default() }
    }

    /// Mounts the image `name` unless it is mounted. If the image has no disk yet, the disk is first built
    /// from the blobs whose paths `chain` returns, lowest first.
    pub fn mount(
        &self,
        name: &str,
        blobs: &Blobs,
        chain: impl FnOnce() -> Result<Vec<PathBuf>>,
    ) -> Result<()> {
        let _lock = self.locks.lock(name.into());
        let dir = self.layout.image_dir(name);
        let disk = dir.join(IMAGE_DISK);
        let mount_point = dir.join(MOUNT_POINT);
        fs::create_dir_all(&mount_point).context("create", &mount_point)?;
        if !disk.exists() {
            self.build(name, blobs, &chain()?)?;
        }
        if !host_mount::is_mounted(&mount_point).context("inspect", &mount_point)? {
            host_mount::mount_erofs(&disk, &mount_point).context("mount", &disk)?;
        }
        Ok(())
    }

    /// Writes the list of an image's blobs, and then the image's disk.
    fn build(&self, name: &str, blobs: &Blobs, chain: &[PathBuf]) -> Result<()> {
        let started = Instant::now();
        let dir = self.layout.image_dir(name);
        let file_names = chain.iter().filter_map(|blob| blob.file_name()?.to_str());
        let list: String = file_names.flat_map(|file_name| [file_name, "\n"]).collect();
        self.layout.write_file(&dir.join(IMAGE_BLOBS), &format!("blobs-{name}"), list.as_bytes())?;

        let disk = dir.join(IMAGE_DISK);
        let file = self.layout.create_temporary()?;
        let files = blobs.open(chain)?;
        let areas = smolder_erofs::confined::disk_from_blobs(&files, file.as_file(), self.limits)
            .map_err(Error::Layer)?;
        // Every jailed Firecracker reads the disk through a hard link, each under its own UID.
        file.as_file().set_permissions(Permissions::from_mode(0o444)).context("protect", &disk)?;
        // A pod's shim of release 0.1.0 verifies each new disk, and can read only a seal that has no parts.
        let areas = if blobs.are_verified() { &[] } else { &areas[..] };
        let seal = Seal::of_disk(file.as_file(), &files, areas).context("read", file.path())?;
        layout::publish(file, seal, &disk)?;
        tracing::info!(image = name, layers = chain.len(), duration = ?started.elapsed(), "built a disk");
        Ok(())
    }

    /// Unmounts or removes the image `name`, as far as `retain` allows. `retain` is asked under the image's
    /// lock.
    pub fn release(&self, name: &str, retain: impl FnOnce() -> Retain) -> Result<()> {
        let _lock = self.locks.lock(name.into());
        let dir = self.layout.image_dir(name);
        if !dir.exists() {
            return Ok(());
        }
        let retain = retain();
        if retain == Retain::Mount {
            return Ok(());
        }
        let mount_point = dir.join(MOUNT_POINT);
        host_mount::unmount(&mount_point).context("unmount", &mount_point)?;
        if retain == Retain::Disk && dir.join(IMAGE_DISK).exists() {
            return Ok(());
        }
        layout::delete(&dir)
    }
}
