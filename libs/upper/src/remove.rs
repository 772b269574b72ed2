//! Removes directory trees of any depth, and follows no symbolic link in them.
//!
//! The standard library's `remove_dir_all` takes a stack frame and a descriptor for each level.

use std::fs::{self, File};
use std::io;
use std::path::Path;

use rustix::fs::{AtFlags, Mode, OFlags, open, unlinkat};
use rustix::io::Errno;

use crate::dir_stack::DirStack;
use crate::pinned::Pinned;

/// Removes whatever is at `path`, with everything under it.
pub fn remove_tree(path: &Path) -> io::Result<()> {
    if !fs::symlink_metadata(path)?.is_dir() {
        return fs::remove_file(path);
    }
    remove_contents(path)?;
    fs::remove_dir(path)
}

/// Removes everything in the directory `path`. What another process removes meanwhile is no error.
pub fn remove_contents(path: &Path) -> io::Result<()> {
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let root = Pinned::new(File::from(open(path, flags, Mode::empty())?))?;
    // For each directory from the root down, the names that are still to be removed.
    let mut remaining = vec![root.names()?];
    let mut dirs = DirStack::new(root);
    while let Some(names) = remaining.last_mut() {
        let (Some(name), Some(parent)) = (names.pop(), dirs.current()) else {
            remaining.pop();
            if let (Some(name), Some(parent)) = (dirs.leave()?, dirs.current()) {
                unlink(parent, &name, AtFlags::REMOVEDIR)?;
            }
            continue;
        };
        match unlink(parent, &name, AtFlags::empty()) {
            Err(Errno::ISDIR) => {
                if let Some(dir) = Pinned::open(&parent.file, &name)?.filter(|dir| dir.status.is_dir()) {
                    remaining.push(dir.names()?);
                    dirs.enter(name, dir);
                }
            }
            unlinked => unlinked?,
        }
    }
    Ok(())
}

fn unlink(parent: &Pinned, name: &[u8], flags: AtFlags) -> rustix::io::Result<()> {
    match unlinkat(&parent.file, name, flags) {
        Err(Errno::NOENT) => Ok(()),
        unlinked => unlinked,
    }
}
