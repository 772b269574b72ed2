//! A container's root filesystem: an overlay of its image and an upper, which the host can read and restore.

use std::fs::File;

use anyhow::{Context, Result};
use rustix::mount::{MountFlags, UnmountFlags, mount_remount, unmount};
use smolder_proto::{Piece, ReadUpper, Root, WriteUpper};
use smolder_tracker::Restored;
use smolder_upper::{Applier, Pieces};

use crate::disks::{self, Disks};
use crate::overlay::{Overlay, RootAttributes, create_and_mount, image_path, uppers_path};
use crate::pod_uppers::PodUpper;

/// A mounted root filesystem. Dropping it unmounts the overlay, the upper and the image.
pub struct Rootfs {
    container: u32,
    /// The number of the disk that holds the upper, or 0 if a tmpfs does.
    upper_disk: u32,
    /// The part of that disk that holds a pod container's upper.
    pod_upper: Option<PodUpper>,
    /// The mount option that keeps a tmpfs out of swap, or nothing. Some kernels refuse a remount without it.
    swap_option: &'static str,
    /// The size limit that the user has chosen for a tmpfs.
    upper_bytes: u64,
    /// The size limit that the tmpfs has, which is lower while the host is short of space.
    effective_bytes: u64,
    /// The read of an upper that is in progress.
    reader: Option<Pieces>,
    /// The write to the root that is in progress.
    writer: Option<Applier>,
    restored: Restored,
}

impl Rootfs {
    /// Mounts the image, which is on the disk with the container's number, under its upper. The upper is empty unless
    /// it is on a disk from an earlier task.
    pub fn mount(container: u32, spec: &Root, disks: &mut Disks) -> Result<Self> {
        if container > 0 {
            disks::wait_for_size(container, spec.disk_bytes)?;
        }
        // The value exists before the mounts do, so that its drop undoes them if a later step fails.
        let rootfs = Self {
            container,
            upper_disk: spec.upper_disk,
            pod_upper: (container > 0 && spec.upper_disk > 0)
                .then(|| PodUpper::open(spec.upper_name))
                .transpose()?,
            swap_option: swap_option(spec),
            upper_bytes: spec.upper_bytes,
            effective_bytes: spec.upper_bytes,
            reader: None,
            writer: None,
            restored: Restored::default(),
        };
        let image = image_path(container);
        create_and_mount(&disks::device_path(container), &image, "erofs", MountFlags::RDONLY, String::new())?;
        match &rootfs.pod_upper {
            Some(upper) => {
                create_and_mount(upper.path(), &uppers_path(container), "", MountFlags::BIND, String::new())?
            }
            None => mount_uppers(&uppers_path(container), spec, disks)?,
        }
        let root = RootAttributes { uid: spec.uid, gid: spec.gid, mode: spec.mode };
        rootfs.overlay().create_upper(root)?;
        rootfs.overlay().mount_over_image()?;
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

    /// Returns a pod container's upper on disk. Dropping the root does not remove it.
    pub fn pod_upper(&self) -> Option<&PodUpper> {
        self.pod_upper.as_ref()
    }

    pub fn pod_upper_mut(&mut self) -> Option<&mut PodUpper> {
        self.pod_upper.as_mut()
    }

    /// Returns how many bytes and inodes are in use on the upper's filesystem.
    pub fn upper_usage(&self) -> Result<(u64, u64)> {
        let stats = rustix::fs::statvfs(self.upper_path())?;
        let bytes = (stats.f_blocks - stats.f_bfree) * stats.f_frsize;
        let inodes = stats.f_files - stats.f_ffree;
        Ok((bytes, inodes))
    }

    /// Changes the limits of an upper in a tmpfs.
    pub fn resize_upper(&mut self, spec: &Root) -> Result<()> {
        let path = uppers_path(self.container);
        if spec.fits_inodes {
            return smolder_upper::fit_inode_limit(path.as_ref(), spec.upper_inodes, self.swap_option)
                .context("cannot change the upper's limit on inodes");
        }
        mount_remount(path, MountFlags::empty(), tmpfs_limits(spec) + self.swap_option)
            .context("its files would not fit")?;
        self.upper_bytes = spec.upper_bytes;
        self.effective_bytes = spec.upper_bytes;
        Ok(())
    }

    /// Lets an upper in a tmpfs grow by at most `room_bytes`, or up to its own limit if that is 0.
    pub fn limit_growth(&mut self, room_bytes: u64) -> Result<()> {
        /// The kernel refuses a limit below the usage, which a running container may raise at any time.
        const ATTEMPTS: u32 = 4;
        const LEEWAY_BYTES: u64 = 1 << 20;
        if self.upper_disk > 0 {
            return Ok(());
        }
        for attempt in 0..ATTEMPTS {
            let room_bytes =
                if room_bytes == 0 { u64::MAX } else { room_bytes.max(LEEWAY_BYTES * u64::from(attempt)) };
            let bytes = self
                .upper_bytes
                .min(self.upper_usage()?.0.saturating_add(room_bytes) / 4096 * 4096)
                .max(4096);
            let options = format!("size={bytes}{}", self.swap_option);
            if bytes == self.effective_bytes
                || mount_remount(uppers_path(self.container), MountFlags::empty(), options).is_ok()
            {
                self.effective_bytes = bytes;
                break;
            }
        }
        Ok(())
    }

    /// Returns the next batch of pieces of one of the container's uppers. An empty batch marks the end.
    pub fn read_upper(&mut self, ReadUpper { from_start, tree, in_place }: ReadUpper) -> Result<Vec<Piece>> {
        if from_start {
            let pieces = Pieces::open(&[Overlay::new(self.container, tree).upper_path()])?;
            self.reader = Some(if in_place { pieces.in_place() } else { pieces });
        }
        let reader = self.reader.as_mut().context("the upper is not being read")?;
        Ok(smolder_upper::batch(reader)?)
    }

    /// Applies the next batch of pieces to the root. After a failure, the next call starts a new write.
    pub fn write_upper(&mut self, WriteUpper { pieces, is_restore }: WriteUpper) -> Result<()> {
        let writer = match self.writer.take() {
            Some(writer) => writer,
            None if is_restore => {
                // The kernel allows no change beneath a mounted overlay.
                unmount(self.path(), UnmountFlags::empty()).context("cannot unmount the root")?;
                Applier::for_upper(self.upper_path().as_ref())
            }
            None => Applier::new(self.path().as_ref()),
        };
        if is_restore {
            pieces.iter().for_each(|piece| self.restored.note_piece(piece));
        }
        self.writer = writer.apply_batch(pieces)?;
        self.restored.note_files(self.writer.as_mut().map(Applier::take_restored).unwrap_or_default());
        if self.writer.is_none() && is_restore {
            self.overlay().mount_over_image()?;
        }
        // When the write is complete, the host removes its own copy of the files.
        if self.writer.is_none() && self.upper_disk > 0 {
            rustix::fs::syncfs(File::open(self.upper_path())?)?;
        }
        Ok(())
    }

    /// Returns what is known of the files that were restored from the host's journal.
    pub fn take_restored(&mut self) -> Restored {
        std::mem::take(&mut self.restored)
    }

    /// Frees the state of any read or write that the shim did not finish.
    pub fn scrub(&mut self) {
        self.reader = None;
        self.writer = None;
        self.restored = Restored::default();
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
    // With `inode64`, no inode number is ever used twice. The host's journal relies on that.
    let options = format!("{},mode=700,inode64{}", tmpfs_limits(spec), swap_option(spec));
    create_and_mount("upper", target, "tmpfs", MountFlags::empty(), options)
}

fn swap_option(spec: &Root) -> &'static str {
    if spec.swap_bytes > 0 || spec.upper_memory_bytes > 0 { "" } else { ",noswap" }
}

fn tmpfs_limits(spec: &Root) -> String {
    format!("size={},nr_inodes={}", spec.upper_bytes, spec.upper_inodes)
}
