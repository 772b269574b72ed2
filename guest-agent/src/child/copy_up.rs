//! Fills a new tmpfs with the files that it covers, for the mount option `tmpcopyup`.

use std::fs;
use std::io;
use std::os::unix::fs::{MetadataExt, lchown, symlink};
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, FileType, Mode, mknodat};

/// Copies what is in the working directory into `target`, with its owners and modes.
pub fn copy_working_directory(target: &Path) -> io::Result<()> {
    let mut directories = vec![PathBuf::from(".")];
    while let Some(directory) = directories.pop() {
        for entry in fs::read_dir(directory)? {
            let source = entry?.path();
            if copy_entry(&source, &target.join(&source))?.is_dir() {
                directories.push(source);
            }
        }
    }
    Ok(())
}

/// Copies one file of any type, but not the contents of a directory.
fn copy_entry(source: &Path, target: &Path) -> io::Result<FileType> {
    let metadata = source.symlink_metadata()?;
    let kind = FileType::from_raw_mode(metadata.mode());
    match kind {
        FileType::Directory => fs::create_dir(target)?,
        FileType::RegularFile => drop(fs::copy(source, target)?),
        FileType::Symlink => symlink(fs::read_link(source)?, target)?,
        _ => mknodat(CWD, target, kind, Mode::empty(), metadata.rdev())?,
    }
    lchown(target, Some(metadata.uid()), Some(metadata.gid()))?;
    // The mode comes last, because a change of owner clears the set-user-ID bit.
    if !kind.is_symlink() {
        fs::set_permissions(target, metadata.permissions())?;
    }
    Ok(kind)
}
