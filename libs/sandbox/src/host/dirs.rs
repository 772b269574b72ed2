//! The subdirectories of a sandbox's directory, and functions that create and remove directories.

use std::fs::{self, DirBuilder};
use std::io::ErrorKind;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use smolder_store::ignore_not_found;

use crate::error::{Context, Result};

/// The subdirectory of the sandbox's directory that holds the VMM's jail.
pub const JAIL: &str = "jail";
/// The subdirectory of the sandbox's directory that holds the jail of a VMM which waits for a rollback.
pub(super) const SUCCESSOR_JAIL: &str = "next-jail";
/// The subdirectory of the sandbox's directory to which the jail of a replaced VMM is moved for its removal.
pub(super) const OLD_JAIL: &str = "old-jail";
/// The subdirectory of the sandbox's directory in which a template or a checkpoint is written.
pub const TEMPORARY_SNAPSHOT: &str = "draft";
/// The subdirectory of the sandbox's directory that holds a directory for each pager.
pub const PAGERS: &str = "pagers";
/// The subdirectory of the sandbox's directory in which the file server makes unnamed copies of the deleted files of read-only mounts.
pub const DELETED_FILES: &str = "deleted-files";
/// The subdirectory of the sandbox's directory for an inspection VM, which is restored only to be read.
pub(super) const INSPECTION: &str = "annex";

const OWNER_ONLY: u32 = 0o700;

/// Creates `path` and its missing ancestors, accessible only to their owner.
pub fn create_private_dir(path: &Path) -> Result<()> {
    DirBuilder::new()
        .recursive(true)
        .mode(OWNER_ONLY)
        .create(path)
        .context(format_args!("create {}", path.display()))
}

/// Creates the relative `path` under `base`, accessible only to its owner. Fails if `base` does not exist.
///
/// Use this for every directory inside a containerd snapshot. containerd may remove the snapshot under a shim
/// that it has given up on, and if the shim created `base` again, nothing would ever remove it.
pub fn create_dir_under(base: &Path, path: impl AsRef<Path>) -> Result<()> {
    let mut dir = base.to_owned();
    for name in path.as_ref() {
        dir.push(name);
        match DirBuilder::new().mode(OWNER_ONLY).create(&dir) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
            created => created.context(format_args!("create {}", dir.display()))?,
        }
    }
    Ok(())
}

/// Creates a sandbox's directory, `SNAPSHOT/sandboxes/NAME`. Fails if the containerd snapshot does not exist.
pub fn create_sandbox_dir(dir: &Path) -> Result<()> {
    let snapshot = dir.ancestors().nth(2).expect("a sandbox's directory is inside a snapshot");
    create_dir_under(snapshot, dir.strip_prefix(snapshot).expect("an ancestor is a prefix"))
}

/// Removes a directory with its contents, if it exists. No symbolic link is followed, so this is safe on a jail.
pub fn remove_tree(path: &Path) -> Result<()> {
    ignore_not_found(fs::remove_dir_all(path)).context(format_args!("remove {}", path.display()))
}
