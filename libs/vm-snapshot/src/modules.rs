//! Keeps one copy of the installed disk of kernel modules under `root`, so that templates can share it by hard links.
//!
//! A snapshot keeps its link when Smolder is upgraded, and so keeps the modules of the kernel that it runs.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use smolder_store::AtomicFile;
use smolder_store::layout::store;

/// Makes `link` a hard link to a copy of the disk at `installed`.
pub fn link(installed: &Path, root: &Path, link: &Path) -> io::Result<()> {
    let dir = root.join(store::MODULES);
    fs::create_dir_all(&dir)?;
    let lock = File::open(&dir)?;
    lock.lock()?;

    let mut source = File::open(installed)?;
    let stamp = source.metadata()?;
    let copy = dir.join(format!("{}-{}-{}.{}", stamp.ino(), stamp.len(), stamp.mtime(), stamp.mtime_nsec()));
    if !copy.exists() {
        for outdated in fs::read_dir(&dir)? {
            fs::remove_file(outdated?.path())?;
        }
        let replacement = AtomicFile::create_at(dir.join("new"), &copy)?;
        io::copy(&mut source, &mut replacement.file())?;
        replacement.file().set_permissions(Permissions::from_mode(0o444))?;
        replacement.commit()?;
    }
    fs::hard_link(copy, link)
}
