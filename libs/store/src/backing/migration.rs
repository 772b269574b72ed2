//! Gives `root` a backing file, and moves the existing files into it.
//!
//! The backing file's name says how far the move has got, so a crash at any step loses nothing:
//!
//! | Name | The files that count | What the next program does |
//! |---|---|---|
//! | `root.xfs.tmp` | The originals | It removes the read-only mount that kept it out, and uses the originals. The next migration starts again |
//! | `root.xfs.copied` | The copies | It removes the originals, and renames the backing file |
//! | `root.xfs` | The copies | It mounts the backing file |

use std::collections::HashSet;
use std::ffi::{OsStr, OsString};
use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use nix::libc::{EXT4_SUPER_MAGIC, XFS_SUPER_MAGIC};
use rustix::mount::MountFlags;
use smolder_config::{Config, Size};

use super::copy::{Copier, copy_attributes};
use super::file::{allocate, growth_for, spare_bytes};
use super::headroom::HEADROOM_BYTES;
use super::users::{has_bind_mounts, is_root_in_use};
use super::{COPIED, NAME, TEMPORARY, attach, lock_mounts, mount, mount_device, xfs};
use crate::layout::{proc_fd_path, store};
use crate::loop_device::LoopDevice;
use crate::mount::unmount;
use crate::mount_table::MountTable;
use crate::{disk, ignore_not_found, integrity, kernel, sync_dirs};

/// The source of the read-only mount that keeps other programs out of `root` during a migration.
const COVER: &str = "smolder-migration";
/// This directory belongs to the host's filesystem, if `root` is at the top of one.
const LOST_AND_FOUND: &str = "lost+found";

/// A reason for which a `root` without reflinks gets no backing file.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Obstacle {
    /// The operator wants none.
    #[error("the configuration has `backing_file = false`")]
    TurnedOff,
    /// Only ext4 and XFS are known to write in place, to blocks that have been allocated beforehand.
    #[error("its filesystem is neither ext4 nor XFS")]
    OtherFilesystem,
    /// Older kernels cannot keep `fstrim` from punching holes in the backing file.
    #[error("a backing file needs Linux 5.19 or later")]
    OldKernel,
    /// The operator has chosen fs-verity, which XFS lacks.
    #[error("its filesystem has fs-verity, which a backing file would lack")]
    Verity,
    /// The operator keeps this entry in `root`. Other programs may need it while it would be moved.
    #[error("it also holds {0:?}, which is not Smolder's")]
    OtherEntry(OsString),
    /// The host lacks `mkfs.xfs`.
    #[error("mkfs.xfs, from the package xfsprogs, is not installed")]
    NoMkfs,
    /// The files cannot be moved now.
    #[error("containers or other programs are using it")]
    InUse,
    /// The migration needs this much free space.
    #[error("the move to a backing file needs {0} of free space")]
    NoRoom(Size),
}

/// Returns what would keep the existing directory `root`, which has no reflinks, from getting a backing file if nothing used it.
pub fn find_obstacle(config: &Config) -> io::Result<Option<Obstacle>> {
    find_lasting_obstacle(config)?.map_or_else(|| check_room(&config.root), |obstacle| Ok(Some(obstacle)))
}

fn find_lasting_obstacle(config: &Config) -> io::Result<Option<Obstacle>> {
    let root = &config.root;
    Ok(if !config.backing_file {
        Some(Obstacle::TurnedOff)
    } else if ![EXT4_SUPER_MAGIC, XFS_SUPER_MAGIC].contains(&rustix::fs::statfs(root)?.f_type) {
        Some(Obstacle::OtherFilesystem)
    } else if !kernel::is_at_least([5, 19]) {
        Some(Obstacle::OldKernel)
    } else if integrity::enable_verity(&tempfile::NamedTempFile::new_in(root)?.into_temp_path())? {
        Some(Obstacle::Verity)
    } else if disk::mkfs_command(xfs::MKFS).arg("-V").output().is_err() {
        Some(Obstacle::NoMkfs)
    } else {
        originals(root)?.into_iter().find(|name| !is_smolders(name)).map(Obstacle::OtherEntry)
    })
}

fn check_room(root: &Path) -> io::Result<Option<Obstacle>> {
    let bytes = first_size(root)?;
    Ok((spare_bytes(&File::open(root)?)? < bytes).then_some(Obstacle::NoRoom(Size(bytes))))
}

/// Moves `root` into a backing file, unless it has reflinks already. `begin` is called before the copying, which can take long.
///
/// If this returns an obstacle or fails, no file is lost, and [`mount`] makes `root` usable.
pub fn migrate(config: &Config, begin: impl FnOnce()) -> io::Result<Option<Obstacle>> {
    let root = &config.root;
    DirBuilder::new().recursive(true).mode(0o700).create(root)?;
    mount(config)?;
    let _lock = lock_mounts(config)?;
    if smolder_sparse::shares_blocks(root)? {
        return Ok(None);
    }
    ignore_not_found(fs::remove_file(root.join(TEMPORARY)))?;
    if let Some(obstacle) = find_lasting_obstacle(config)? {
        return Ok(Some(obstacle));
    }
    if is_root_in_use(config)? || has_bind_mounts(root)? {
        return Ok(Some(Obstacle::InUse));
    }
    if let Some(obstacle) = check_room(root)? {
        return Ok(Some(obstacle));
    }

    let covered = Covered::new(root)?;
    // A program may have come in just before the cover.
    if is_root_in_use(config)? {
        return Ok(Some(Obstacle::InUse));
    }
    begin();
    let originals = covered.path();
    let device =
        copy_into_new_file(&originals).inspect_err(|_| drop(fs::remove_file(originals.join(TEMPORARY))))?;
    fs::rename(originals.join(TEMPORARY), originals.join(COPIED))?;
    remove_originals(&originals)?;
    drop(covered);
    mount_device(config, &device).map(|()| None)
}

/// Finishes a migration in `dir` whose copying is complete.
pub(super) fn remove_originals(dir: &Path) -> io::Result<()> {
    sync_dirs(dir, 1)?;
    for path in originals(dir)?.iter().map(|name| dir.join(name)) {
        // An original that cannot be removed only wastes space, and must not keep the copies from being mounted.
        let _ = fs::remove_file(&path).or_else(|_| fs::remove_dir_all(&path));
    }
    fs::rename(dir.join(COPIED), dir.join(NAME))?;
    sync_dirs(dir, 1)
}

/// Makes the temporary backing file in `dir`, with a durable copy of the other entries of `dir`.
fn copy_into_new_file(dir: &Path) -> io::Result<LoopDevice> {
    let bytes = first_size(dir)?;
    let file = disk::create(&dir.join(TEMPORARY), 0)?;
    allocate(&file, 0..bytes)?;
    let device = attach(&file)?;
    xfs::format(&device.path)?;
    let mounted = xfs::mount_detached(&device.path)?;
    let target = PathBuf::from(proc_fd_path(&mounted, "."));
    // This is opened before the copying, because `syncfs` reports only the errors that occur after the open.
    let to_sync = File::open(&target)?;
    let mut copier = Copier::default();
    for name in originals(dir)? {
        copier.copy(&dir.join(&name), &target.join(&name))?;
    }
    copy_attributes(dir, &target, &dir.metadata()?)?;
    rustix::fs::syncfs(to_sync)?;
    file.sync_all()?;
    Ok(device)
}

/// Returns the names of the entries of `dir` that belong in the backing file.
fn originals(dir: &Path) -> io::Result<Vec<OsString>> {
    let mut names: Vec<_> =
        fs::read_dir(dir)?.map(|entry| Ok(entry?.file_name())).collect::<io::Result<_>>()?;
    names.retain(|name| ![TEMPORARY, COPIED, LOST_AND_FOUND].iter().any(|own| name == own));
    Ok(names)
}

fn is_smolders(name: &OsStr) -> bool {
    store::ENTRIES.iter().any(|entry| name == *entry) || name.as_encoded_bytes().starts_with(b".tmp")
}

/// Returns the size of a backing file that holds the files of `dir` and the usual free space.
fn first_size(dir: &Path) -> io::Result<u64> {
    /// This allows for a file's inode and its directory entry.
    const BYTES_PER_NAME: u64 = 1024;
    let device = dir.metadata()?.dev();
    let mut counted = HashSet::new();
    let mut bytes = HEADROOM_BYTES;
    for name in originals(dir)? {
        for entry in walkdir::WalkDir::new(dir.join(name)).follow_root_links(false).same_file_system(true) {
            let metadata = entry?.metadata()?;
            let is_counted =
                metadata.dev() == device && (metadata.nlink() == 1 || counted.insert(metadata.ino()));
            bytes += BYTES_PER_NAME + if is_counted { metadata.blocks() * 512 } else { 0 };
        }
    }
    Ok(growth_for(bytes))
}

/// Removes the cover that a killed migration has left on `root`.
pub(super) fn uncover_after_crash(root: &Path) -> io::Result<()> {
    let root = root.canonicalize()?;
    let is_covered = MountTable::read()?.find(&root).is_some_and(|mounted| mounted.source == COVER);
    if is_covered { unmount(&root) } else { Ok(()) }
}

/// A directory that other programs find empty and read-only, until this is dropped.
struct Covered {
    mount_point: PathBuf,
    dir: File,
}

impl Covered {
    fn new(path: &Path) -> io::Result<Self> {
        let mount_point = path.canonicalize()?;
        let dir = File::open(&mount_point)?;
        rustix::mount::mount(COVER, &mount_point, "tmpfs", MountFlags::RDONLY, c"mode=700")?;
        Ok(Self { mount_point, dir })
    }

    /// Returns a path that leads beneath the cover.
    fn path(&self) -> PathBuf {
        proc_fd_path(&self.dir, ".").into()
    }
}

impl Drop for Covered {
    fn drop(&mut self) {
        let _ = unmount(&self.mount_point);
    }
}
