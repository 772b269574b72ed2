//! A container's trees: its root, which is the image under an upper, and each staged directory, which is a
//! share under one. The uppers have one filesystem between them, and their content can go to the host and come back.

use std::ffi::CString;
use std::fs::{self, File, Permissions};
use std::io::{Seek, SeekFrom};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, chown};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use rustix::mount::{MountFlags, UnmountFlags, mount, mount_remount, unmount};
use smolder_proto::{Piece, ReadUpper, SHARES_DIR};
use smolder_upper::{Applier, Pieces};

use crate::disks::{Disks, device as drive};
use crate::mounts::STAGED;

/// Dropping it unmounts it.
pub struct Root {
    tree: Tree,
    pub upper_disk: u32,
    reading: Option<Pieces>,
    writing: Option<Applier>,
}

#[derive(Clone, Copy)]
pub struct Tree {
    pub container: u32,
    pub number: u32,
}

fn mount_new(source: &str, target: &str, kind: &str, flags: MountFlags, options: String) -> Result<()> {
    fs::create_dir_all(target)?;
    mount(source, target, kind, flags, &*CString::new(options)?)
        .with_context(|| format!("cannot mount {target}"))
}

impl Tree {
    fn place(self, name: &str) -> String {
        format!("/{}/{name}", self.container)
    }

    pub fn upper(self) -> String {
        self.place(&format!("upper/{}", self.number))
    }

    pub fn merged(self) -> String {
        self.place(&self.number.to_string())
    }

    /// An overlay's root has the attributes of its upper's.
    fn overlay(self, source: &str, lower: &str, [uid, gid, mode]: [u32; 3]) -> Result<()> {
        let (upper, work) = (self.upper(), self.upper() + ".work");
        fs::create_dir(&work).and_then(|()| fs::create_dir(&upper))?;
        chown(&upper, Some(uid), Some(gid))?;
        fs::set_permissions(&upper, Permissions::from_mode(mode))?;
        let layers = format!("lowerdir={lower},upperdir={upper},workdir={work}");
        let options = layers + ",index=off,metacopy=off,redirect_dir=off,xino=off";
        mount_new(source, &self.merged(), "overlay", MountFlags::empty(), options)
    }

    /// This waits for the host, so it is the clerk's to do.
    pub fn stage(self, share: u32) -> Result<()> {
        let lower = format!("{SHARES_DIR}/{share}");
        let status = fs::metadata(&lower)?;
        self.overlay(STAGED, &lower, [status.uid(), status.gid(), status.mode() & 0o7777])
    }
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

fn limits(spec: &smolder_proto::Root) -> String {
    format!("size={},nr_inodes={}", spec.upper_bytes, spec.upper_inodes)
}

impl Root {
    pub fn mount(container: u32, spec: &smolder_proto::Root, disks: &mut Disks) -> Result<Self> {
        if container > 0 {
            await_size(&drive(container), spec.disk_bytes)?;
        }
        let tree = Tree { container, number: 0 };
        let root = Self { tree, upper_disk: spec.upper_disk, reading: None, writing: None };
        mount_new(&drive(container), &tree.place("image"), "erofs", MountFlags::RDONLY, String::new())?;
        if spec.upper_disk > 0 {
            // It does not outlast its guest, so the host has nothing to flush.
            disks
                .mount(spec.upper_disk, &tree.place("upper"), c"noinit_itable,nobarrier")
                .context("cannot mount the upper")?;
        } else {
            let options =
                format!("{},mode=700{}", limits(spec), if spec.swap_bytes > 0 { "" } else { ",noswap" });
            mount_new("upper", &tree.place("upper"), "tmpfs", MountFlags::empty(), options)?;
        }
        tree.overlay("overlay", &tree.place("image"), [spec.uid, spec.gid, spec.mode]).map(|()| root)
    }

    pub fn resize(&self, spec: &smolder_proto::Root) -> Result<()> {
        mount_remount(self.tree.place("upper"), MountFlags::empty(), limits(spec))
            .context("its files would not fit")
    }

    pub fn path(&self) -> String {
        self.tree.merged()
    }

    pub fn upper(&self) -> String {
        self.tree.upper()
    }

    /// The bytes and inodes that the upper has in use.
    pub fn usage(&self) -> Result<(u64, u64)> {
        let upper = rustix::fs::statvfs(self.upper())?;
        Ok(((upper.f_blocks - upper.f_bfree) * upper.f_frsize, upper.f_files - upper.f_ffree))
    }

    pub fn read(&mut self, ReadUpper { from_start, tree }: ReadUpper) -> Result<Vec<Piece>> {
        if from_start {
            self.reading = Some(Pieces::of(&[Tree { number: tree, ..self.tree }.upper()])?);
        }
        Ok(smolder_upper::batch(self.reading.as_mut().context("the upper is not being read")?)?)
    }

    /// Frees what a read or a write that was broken off has left.
    pub fn scrub(&mut self) {
        (self.reading, self.writing) = (None, None);
    }

    /// After a failure, the next call begins anew.
    pub fn write(&mut self, pieces: Vec<Piece>) -> Result<()> {
        let applier = self.writing.take().unwrap_or_else(|| Applier::new(self.path().as_ref()));
        self.writing = applier.take_batch(pieces)?;
        Ok(())
    }
}

impl Drop for Root {
    fn drop(&mut self) {
        for place in [self.path(), self.tree.place("upper"), self.tree.place("image")] {
            let _ = unmount(place, UnmountFlags::DETACH);
        }
    }
}
