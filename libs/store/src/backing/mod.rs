//! The backing file, which gives `root` reflinks on a filesystem that has none.
//!
//! The file `ROOT/root.xfs` holds an XFS filesystem, which is mounted over `root` itself through a loop device. That
//! mount hides the file, so the file is also bind-mounted at `STATE/root.xfs`.
//!
//! | Module | Job |
//! |---|---|
//! | `migration` | Makes the backing file, and moves the files of `root` into it |
//! | `file` | Grows the filesystem, and gives its free space back to the host |
//! | `headroom`, `claims` | Decide how much free space the filesystem needs |

mod claims;
mod copy;
mod file;
mod headroom;
mod migration;
mod users;
mod xfs;

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use rustix::fs::{StatVfsMountFlags, statvfs};
use rustix::mount::{MountFlags, mount_bind};
use smolder_config::Config;

pub use self::claims::{Claim, claims_dir};
pub use self::file::BackingFile;
pub use self::headroom::keep_headroom;
pub use self::migration::{Obstacle, find_obstacle, migrate};
use crate::error::StoreError;
use crate::loop_device::{self, LoopDevice};
use crate::mount::unmount;
use crate::mount_table::MountTable;
use crate::{ignore_not_found, lock_dir};

/// The backing file's name, both under `root` and under `state`.
const NAME: &str = "root.xfs";
/// The backing file's name after the copy is durable and before the originals are removed.
const COPIED: &str = "root.xfs.copied";
/// The backing file's name while files are being copied into it.
const TEMPORARY: &str = "root.xfs.tmp";

/// Mounts the backing file over `root`, if `root` has one that is not mounted. A program must call this before it
/// writes under `root`, or the mount would later hide what the program wrote. This waits for a migration that is under way.
pub fn mount(config: &Config) -> io::Result<()> {
    // A migration covers `root` with a read-only mount. It removes the cover only after it has given the file its name.
    let is_read_only =
        statvfs(&config.root).is_ok_and(|root| root.f_flag.contains(StatVfsMountFlags::RDONLY));
    if !is_read_only && !is_waiting_for_mount(&config.root) {
        return Ok(());
    }
    let _lock = lock_mounts(config)?;
    migration::uncover_after_crash(&config.root)?;
    if !is_waiting_for_mount(&config.root) {
        return Ok(());
    }
    if MountTable::read()?.has_mount_beneath(&config.root.canonicalize()?) {
        return Err(StoreError::MountBeneathBackingFile.into());
    }
    if config.root.join(COPIED).exists() {
        migration::remove_originals(&config.root)?;
    }
    let file = File::options().read(true).write(true).open(config.root.join(NAME))?;
    mount_device(config, &attach(&file)?)
}

/// Returns whether `root` is mounted from a backing file that cannot grow, because its bind mount under `state` is gone.
pub fn is_unreachable(config: &Config) -> bool {
    let is_on_loop_device = config.root.metadata().is_ok_and(|root| loop_device::is_loop_device(root.dev()));
    is_on_loop_device
        && config.root.join(file::BALLOON).exists()
        && BackingFile::open(&config.root, &config.state).is_ok_and(|file| file.is_none())
}

/// Returns whether `root` has a backing file that is not mounted.
pub fn is_waiting_for_mount(root: &Path) -> bool {
    // `COPIED` is renamed to `NAME`, so checking in the other order could miss both.
    [COPIED, NAME].iter().any(|name| root.join(name).exists())
}

/// Waits until no other program is making, mounting or removing the backing file.
fn lock_mounts(config: &Config) -> io::Result<File> {
    DirBuilder::new().recursive(true).mode(0o700).create(&config.state)?;
    lock_dir(&config.state)
}

fn bound_path(state: &Path) -> PathBuf {
    state.join(NAME)
}

fn attach(file: &File) -> io::Result<LoopDevice> {
    // The loop device keeps this lock. The lock reveals a mount that this process cannot see, and a second mount would
    // corrupt the filesystem.
    file.try_lock().or(Err(StoreError::BackingFileMountedElsewhere))?;
    loop_device::attach_direct(file)
}

fn mount_device(config: &Config, device: &LoopDevice) -> io::Result<()> {
    let bound = bound_path(&config.state);
    unmount(&bound)?;
    ignore_not_found(fs::remove_file(&bound))?;
    File::create_new(&bound)?;
    mount_bind(config.root.join(NAME), &bound)?;
    Ok(rustix::mount::mount(&device.path, &config.root, "xfs", MountFlags::empty(), None)?)
}

#[cfg(test)]
mod tests;
