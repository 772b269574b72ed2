//! A container's root filesystem: an overlay of its image and an upper, which the host can read and restore.

use std::fs::File;

use anyhow::{Context, Result};
use rustix::mount::{MountFlags, UnmountFlags, mount_remount, unmount};
use smolder_proto::{Piece, ReadUpper, Root};
use smolder_upper::{Applier, Pieces};

use crate::disks::{self, Disks};
use crate::overlay::{Overlay, RootAttributes, create_and_mount, image_path, uppers_path};

/// A mounted root filesystem. Dropping it unmounts the overlay, the upper and the image.
pub struct Rootfs {
    container: u32,
    /// The number of the disk that holds the upper, or 0 if a tmpfs does.
    upper_disk: u32,
    /// The read of an upper that is in progress.
    reader: Option<Pieces>,
    /// The write to the root that is in progress.
    writer: Option<Applier>,
}

impl Rootfs {
    /// Mounts the image, which is on the disk with the container's number, under its upper. The upper is empty unless
    /// it is on a disk from an earlier task.
    pub fn mount(container: u32, spec: &Root, disks: &mut Disks) -> Result<Self> {
        if container > 0 {
            disks::wait_for_size(container, spec.disk_bytes)?;
        }
        // The value exists before the mounts do, so that its drop undoes them if a later step fails.
        let rootfs = Self { container, upper_disk: spec.upper_disk, reader: None, writer: None };
        let image = image_path(container);
        create_and_mount(&disks::device_path(container), &image, "erofs", MountFlags::RDONLY, String::new())?;
        mount_uppers(&uppers_path(container), spec, disks)?;
        let root = RootAttributes { uid: spec.uid, gid: spec.gid, mode: spec.mode };
        rootfs.overlay().mount("overlay", &image, root)?;
        Ok(rootfs)
    }

    fn overlay(&self) -> Overlay {
        Overlay::new(self.container, 0)
    }

    /// Returns the mount point of the root.
    pub fn path(&self) -> String {
        self.overlay().merged_path()
    }

    pub fn upper_path(&self) -> String {
        self.overlay().upper_path()
    }

    /// Returns the number of the disk that holds the upper, or 0 if a tmpfs does.
    pub fn upper_disk(&self) -> u32 {
        self.upper_disk
    }

    /// Returns how many bytes and inodes are in use on the upper's filesystem.
    pub fn upper_usage(&self) -> Result<(u64, u64)> {
        let stats = rustix::fs::statvfs(self.upper_path())?;
        let bytes = (stats.f_blocks - stats.f_bfree) * stats.f_frsize;
        let inodes = stats.f_files - stats.f_ffree;
        Ok((bytes, inodes))
    }

    /// Changes the limits of an upper in a tmpfs.
    pub fn resize_upper(&self, spec: &Root) -> Result<()> {
        mount_remount(uppers_path(self.container), MountFlags::empty(), tmpfs_limits(spec))
            .context("its files would not fit")
    }

    /// Returns the next batch of pieces of one of the container's uppers. An empty batch marks the end.
    pub fn read_upper(&mut self, ReadUpper { from_start, tree }: ReadUpper) -> Result<Vec<Piece>> {
        if from_start {
            self.reader = Some(Pieces::open(&[Overlay::new(self.container, tree).upper_path()])?);
        }
        let reader = self.reader.as_mut().context("the upper is not being read")?;
        Ok(smolder_upper::batch(reader)?)
    }

    /// Applies the next batch of pieces to the root. After a failure, the next call starts a new write.
    pub fn write_upper(&mut self, pieces: Vec<Piece>) -> Result<()> {
        let writer = self.writer.take().unwrap_or_else(|| Applier::new(self.path().as_ref()));
        self.writer = writer.apply_batch(pieces)?;
        // When the write is complete, the host removes its own copy of the files.
        if self.writer.is_none() && self.upper_disk > 0 {
            rustix::fs::syncfs(File::open(self.upper_path())?)?;
        }
        Ok(())
    }

    /// Frees the state of any read or write that the shim did not finish.
    pub fn scrub(&mut self) {
        self.reader = None;
        self.writer = None;
    }
}

impl Drop for Rootfs {
    fn drop(&mut self) {
        for path in [self.path(), uppers_path(self.container), image_path(self.container)] {
            let _ = unmount(path, UnmountFlags::DETACH);
        }
    }
}

/// Mounts the filesystem that holds a container's uppers: a writable disk, or a tmpfs.
fn mount_uppers(target: &str, spec: &Root, disks: &mut Disks) -> Result<()> {
    if spec.upper_disk > 0 {
        return disks.mount(spec.upper_disk, target).context("cannot mount the upper");
    }
    let swap_option = if spec.swap_bytes > 0 { "" } else { ",noswap" };
    let options = format!("{},mode=700{swap_option}", tmpfs_limits(spec));
    create_and_mount("upper", target, "tmpfs", MountFlags::empty(), options)
}

fn tmpfs_limits(spec: &Root) -> String {
    format!("size={},nr_inodes={}", spec.upper_bytes, spec.upper_inodes)
}
