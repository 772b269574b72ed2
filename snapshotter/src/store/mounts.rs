//! The mount that shows a snapshot, and the directories that this mount is made of.
//!
//! The mount is a plain overlay or bind mount, so any client of containerd can make it.

use std::collections::HashSet;
use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown, symlink};
use std::path::{Path, PathBuf};

use smolder_store::layout::{snapshot, store};
use smolder_store::mount as host_mount;

use super::error::{Context, Result};
use super::layout::Layout;
use super::record::{Record, State};
use super::{images, saved_upper};

/// The mount that a client makes to see a snapshot.
#[derive(Debug, PartialEq, Eq)]
pub enum Mount {
    Bind {
        source: PathBuf,
        writable: bool,
    },
    Overlay {
        lower: PathBuf,
        /// The mount of a guest's saved upper, which lies between `lower` and `upper`.
        saved: Option<PathBuf>,
        upper: PathBuf,
        work: PathBuf,
        /// Whether to use overlayfs's `xino`, which gives all files the overlay's device and distinct inode numbers.
        /// containerd and Docker need those numbers to tell which files of an archive are hard links.
        xino: bool,
    },
}

/// The disk space and the inodes that a snapshot uses.
pub struct Usage {
    pub bytes: u64,
    pub inodes: u64,
}

impl Usage {
    /// Measures the tree under `dir`. Files that a container removes meanwhile are skipped.
    pub fn of_dir(dir: &Path) -> Self {
        let mut inodes = HashSet::new();
        let mut bytes = 0;
        for entry in walkdir::WalkDir::new(dir).into_iter().flatten() {
            if let Ok(metadata) = entry.metadata()
                && inodes.insert(metadata.ino())
            {
                bytes += metadata.blocks() * 512;
            }
        }
        Self { bytes, inodes: inodes.len() as u64 }
    }
}

/// Creates what is missing of the directories of a snapshot that is not committed, and returns its mount.
/// The image beneath the snapshot must be mounted already.
pub fn prepare(layout: &Layout, record: &Record) -> Result<Mount> {
    let dir = layout.snapshot_dir(record.id);
    let lower = prepare_lower(record, &dir)?;
    if let (State::View, Some(lower)) = (&record.state, &lower) {
        return Ok(Mount::Bind { source: lower.clone(), writable: false });
    }
    prepare_writable(layout, record, lower.as_deref())?;
    let upper = layout.upper_dir(record.id);
    let Some(lower) = lower else {
        return Ok(Mount::Bind { source: upper, writable: record.state != State::View });
    };
    let saved = saved_upper::mount(&dir)?;
    // With `xino`, overlayfs looks up each file that it lists, and leaves out a file whose lookup fails. A `commit` or
    // an `export` would then succeed without that file. Without `xino`, the file is listed, so the command fails when it
    // reaches the file.
    let xino = saved.is_none() || !saved_upper::has_failing_lookup(&dir)?;
    Ok(Mount::Overlay { lower, saved, upper, work: layout.work_dir(record.id), xino })
}

/// Creates the overlay's lower directory in the snapshot's directory `dir`. A snapshot without a parent has
/// none.
fn prepare_lower(record: &Record, dir: &Path) -> Result<Option<PathBuf>> {
    if let Some(image) = record.mounted_image() {
        link_image(image, dir)?;
        return Ok(Some(dir.join(snapshot::LOWER)));
    }
    if record.parent.is_none() {
        return Ok(None);
    }
    // A snapshot for an unpack has no image beneath it. containerd's own differ extracts into the upper, and
    // looks in the lower only for a directory that the layer omits. A file in place of the lower makes that
    // case fail with this name in the message. An empty directory would silently give wrong attributes.
    let placeholder = dir.join("this-layer-needs-the-smolder-differ");
    File::create(&placeholder).context("create", &placeholder)?;
    Ok(Some(placeholder))
}

/// Creates links in a snapshot's directory to the disk and the mount of `image`.
fn link_image(image: &str, dir: &Path) -> Result<()> {
    // The links are relative, so that the store can be moved.
    let image_dir = Path::new("../..").join(store::IMAGES).join(image);
    for (target, link) in [(store::IMAGE_DISK, snapshot::DISK), (images::MOUNT_POINT, snapshot::LOWER)] {
        match symlink(image_dir.join(target), dir.join(link)) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
            linked => linked.context("link the image into", dir)?,
        }
    }
    Ok(())
}

/// Creates the overlay's upper and work directories, in a tmpfs if the record asks for one.
fn prepare_writable(layout: &Layout, record: &Record, lower: Option<&Path>) -> Result<()> {
    let writable = layout.writable_dir(record.id);
    fs::create_dir_all(&writable).context("create", &writable)?;
    if let State::Active(Some(tmpfs)) = record.state
        && !host_mount::is_mounted(&writable).context("inspect", &writable)?
    {
        host_mount::mount_tmpfs(&writable, tmpfs.bytes, tmpfs.inodes)
            .context("mount a tmpfs on", &writable)?;
    }
    // The work directory is created last, so its existence shows that the upper is complete.
    let work = layout.work_dir(record.id);
    if !work.exists() {
        let upper = layout.upper_dir(record.id);
        create_upper(&upper, lower).context("create", &upper)?;
        fs::create_dir(&work).context("create", &work)?;
    }
    Ok(())
}

/// Creates an upper directory with the owner of `lower`, since the overlay's root takes the upper's
/// attributes.
fn create_upper(upper: &Path, lower: Option<&Path>) -> io::Result<()> {
    fs::create_dir_all(upper)?;
    fs::set_permissions(upper, Permissions::from_mode(0o755))?;
    if let Some(lower) = lower {
        let root = fs::metadata(lower)?;
        chown(upper, Some(root.uid()), Some(root.gid()))?;
    }
    Ok(())
}
