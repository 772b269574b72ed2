//! The container's `/dev`.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, FileType, Mode, makedev, mknodat};

use super::rootfs::{make_folder, unless};

const USUAL: [(&str, u32, u32); 6] =
    [("null", 1, 3), ("zero", 1, 5), ("full", 1, 7), ("random", 1, 8), ("urandom", 1, 9), ("tty", 5, 0)];
const LINKS: [(&str, &str); 6] = [
    ("fd", "/proc/self/fd"),
    ("stdin", "/proc/self/fd/0"),
    ("stdout", "/proc/self/fd/1"),
    ("stderr", "/proc/self/fd/2"),
    ("core", "/proc/kcore"),
    ("ptmx", "pts/ptmx"),
];

/// Paths, modes with their types, and device numbers.
pub struct Devices(Vec<(PathBuf, u32, u64)>);

impl Devices {
    /// Looks at the guest's own `/dev`, so this comes before the container's root is entered.
    pub fn choose(privileged: bool) -> io::Result<Self> {
        let usual = |(name, major, minor)| (Path::new("/dev").join(name), 0o020_666, makedev(major, minor));
        let mut devices = Vec::from(USUAL.map(usual));
        let mut folders = Vec::from_iter(privileged.then(|| PathBuf::from("/dev")));
        while let Some(folder) = folders.pop() {
            for entry in fs::read_dir(folder)? {
                let (path, status) = entry.and_then(|entry| Ok((entry.path(), entry.metadata()?)))?;
                if status.is_dir() {
                    folders.push(path);
                } else if status.rdev() != 0 && !path.ends_with("ptmx") && !path.ends_with("console") {
                    devices.push((path, status.mode(), status.rdev()));
                }
            }
        }
        Ok(Self(devices))
    }

    pub fn make(self) -> io::Result<()> {
        for (path, mode, device) in self.0 {
            path.parent().map_or(Ok(()), make_folder)?;
            let made = mknodat(CWD, path, FileType::from_raw_mode(mode), Mode::from_raw_mode(mode), device);
            unless(ErrorKind::AlreadyExists, made.map_err(Into::into))?;
        }
        let link = |(name, target)| symlink(target, Path::new("/dev").join(name));
        LINKS.into_iter().try_for_each(|names| unless(ErrorKind::AlreadyExists, link(names)))
    }
}
