//! Creates mount points and other paths in the container's root.

use std::fs::DirBuilder;
use std::io::{self, ErrorKind};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use rustix::fs::{CWD, FileType, Mode, mknodat};

/// Creates an empty file at `path`, unless something is there.
pub fn ensure_file(path: &Path) -> io::Result<()> {
    ensure(path, |path| Ok(mknodat(CWD, path, FileType::RegularFile, Mode::from(0o644), 0)?))
}

/// Creates a directory at `path`, unless something is there.
pub fn ensure_directory(path: &Path) -> io::Result<()> {
    ensure(path, |path| ignore(ErrorKind::AlreadyExists, DirBuilder::new().mode(0o755).create(path)))
}

/// Creates a missing `path` with `create`, and the directories above it. If the path is a dangling symbolic
/// link, as `/var/run` and `/etc/resolv.conf` often are, the link's target is created.
fn ensure(path: &Path, create: fn(&Path) -> io::Result<()>) -> io::Result<()> {
    match path.metadata() {
        Err(error) if error.kind() == ErrorKind::NotFound => {}
        result => return result.map(drop),
    }
    let parent = path.parent().unwrap_or("/".as_ref());
    ensure_directory(parent)?;
    match path.read_link() {
        Ok(target) => ensure(&parent.join(target), create),
        Err(_) => create(path),
    }
}

/// Treats an error of the kind `harmless` as success.
pub fn ignore(harmless: ErrorKind, result: io::Result<()>) -> io::Result<()> {
    match result {
        Err(error) if error.kind() == harmless => Ok(()),
        result => result,
    }
}
