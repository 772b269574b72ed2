//! Finds out which files the client's processes watch.

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};

/// Returns the numbers of the inodes that any process watches with `inotify`, on the filesystem whose device has this
/// minor number and the major number 0.
pub fn watched_inodes(minor: u32) -> HashSet<u64> {
    let is_inotify =
        |fd: &PathBuf| fs::read_link(fd).is_ok_and(|target| target == Path::new("anon_inode:inotify"));
    let mut inodes = HashSet::new();
    for process in children("/proc".as_ref()) {
        for fd in children(&process.join("fd")).filter(is_inotify) {
            let info = process.join("fdinfo").join(fd.file_name().unwrap_or_default());
            let watches = fs::read_to_string(info).unwrap_or_default();
            let on_device = watches.lines().filter(|line| field(line, "sdev:") == Some(minor.into()));
            inodes.extend(on_device.filter_map(|line| field(line, "ino:")));
        }
    }
    inodes
}

/// Lists a directory of `/proc`. A process that has ended has no entries.
fn children(dir: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// Returns the hexadecimal number that follows `key` in a line of `fdinfo`.
fn field(line: &str, key: &str) -> Option<u64> {
    u64::from_str_radix(line.split(' ').find_map(|word| word.strip_prefix(key))?, 16).ok()
}
