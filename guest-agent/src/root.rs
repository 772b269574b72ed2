//! A container's root filesystem: the image under a tmpfs upper, whose content can go to the host
//! and come back.

use std::ffi::CString;
use std::fs::{self, File, Permissions};
use std::io::{Seek, SeekFrom};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt, chown};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use rustix::mount::{MountFlags, UnmountFlags, mount, unmount};
use smolder_proto::Piece;
use smolder_upper::{Applier, Pieces};

/// Dropping it unmounts it.
pub struct Root {
    folder: String,
    reading: Option<Pieces>,
    writing: Option<Applier>,
}

fn drive(number: u32) -> String {
    format!("/dev/vd{}", ('a'..='z').nth(number as usize).unwrap_or('?'))
}

/// A filesystem outlasts its mount for as long as any process has one of its files.
pub fn drive_is_free(number: u32) -> bool {
    File::options().read(true).custom_flags(libc::O_EXCL).open(drive(number)).is_ok()
}

/// The interrupt came before the request did, so this waits only for a worker that has been woken.
fn await_size(drive: &str, bytes: u64) -> Result<()> {
    let mut device = File::open(drive)?;
    for _ in 0..10_000 {
        if device.seek(SeekFrom::End(0))? == bytes {
            return Ok(());
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    bail!("{drive} did not get its image")
}

impl Root {
    pub fn mount(number: u32, spec: &smolder_proto::Root) -> Result<Self> {
        if number > 0 {
            await_size(&drive(number), spec.drive_bytes)?;
        }
        let root = Self { folder: format!("/{number}"), reading: None, writing: None };
        let (folder, upper) = (&root.folder, root.upper());
        let mount_new = |source: &str, name: &str, kind: &str, flags, options: String| -> Result<()> {
            let target = format!("{folder}/{name}");
            fs::create_dir_all(&target)?;
            mount(source, target, kind, flags, &*CString::new(options)?)
                .with_context(|| format!("cannot mount the {name}"))
        };
        mount_new(&drive(number), "image", "erofs", MountFlags::RDONLY, String::new())?;
        let limits = format!("size={},nr_inodes={},noswap,mode=700", spec.upper_bytes, spec.upper_inodes);
        mount_new("upper", "upper", "tmpfs", MountFlags::empty(), limits)?;
        fs::create_dir(format!("{folder}/upper/work"))?;
        // An overlay's root has the attributes of its upper's.
        fs::create_dir(&upper)?;
        chown(&upper, Some(spec.uid), Some(spec.gid))?;
        fs::set_permissions(&upper, Permissions::from_mode(spec.mode))?;
        let layers = format!(
            "lowerdir={folder}/image,upperdir={upper},workdir={folder}/upper/work,index=off,metacopy=off,redirect_dir=off"
        );
        mount_new("overlay", "rootfs", "overlay", MountFlags::empty(), layers)?;
        Ok(root)
    }

    pub fn path(&self) -> String {
        format!("{}/rootfs", self.folder)
    }

    pub fn upper(&self) -> String {
        format!("{}/upper/fs", self.folder)
    }

    /// The bytes and inodes that the upper has in use.
    pub fn usage(&self) -> Result<(u64, u64)> {
        let upper = rustix::fs::statvfs(self.upper())?;
        Ok(((upper.f_blocks - upper.f_bfree) * upper.f_frsize, upper.f_files - upper.f_ffree))
    }

    pub fn read(&mut self, from_start: bool) -> Result<Vec<Piece>> {
        if from_start {
            self.reading = Some(Pieces::of(&[self.upper()])?);
        }
        Ok(smolder_upper::batch(self.reading.as_mut().context("the upper is not being read")?)?)
    }

    /// Frees what a read or a write that was broken off has left.
    pub fn scrub(&mut self) {
        (self.reading, self.writing) = (None, None);
    }

    /// After a failure, the next call begins anew.
    pub fn write(&mut self, pieces: Vec<Piece>) -> Result<()> {
        let mut applier = self.writing.take().unwrap_or_else(|| Applier::new(self.path().as_ref()));
        if pieces.is_empty() {
            return Ok(applier.finish()?);
        }
        pieces.into_iter().try_for_each(|piece| applier.take(piece))?;
        self.writing = Some(applier);
        Ok(())
    }
}

impl Drop for Root {
    fn drop(&mut self) {
        for name in ["rootfs", "upper", "image"] {
            let _ = unmount(format!("{}/{name}", self.folder), UnmountFlags::DETACH);
        }
    }
}
