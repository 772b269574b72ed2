//! Looks up a mount point in a process's mount table.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

/// The filesystem that is mounted on a path.
pub struct Mounted {
    /// The filesystem's type.
    pub fs_type: String,
    /// The device, or any other name that the mount was given.
    pub source: String,
    /// The filesystem's own options.
    pub options: Vec<String>,
}

/// Where a file is, whatever mounts lead to it.
pub struct Origin {
    /// The filesystem's device, as `MAJOR:MINOR`.
    device: String,
    /// The path from the top of that filesystem.
    path: PathBuf,
}

/// The mount table at one moment.
pub struct MountTable(String);

impl MountTable {
    /// Reads this process's table.
    pub fn read() -> io::Result<Self> {
        Self::read_of("/proc/self".as_ref())
    }

    /// Reads the table of the process that has this directory in `/proc`.
    pub fn read_of(process: &Path) -> io::Result<Self> {
        Ok(Self(String::from_utf8_lossy(&fs::read(process.join("mountinfo"))?).into_owned()))
    }

    /// Returns the origin of `path`, which must have no symbolic links in it.
    pub fn origin_of(&self, path: &Path) -> Option<Origin> {
        let above = self.mounts().filter(|(_, mount_point)| path.starts_with(mount_point));
        let (top, mount_point) = above.max_by_key(|(_, mount_point)| mount_point.components().count())?;
        Some(Origin { path: top.path.join(path.strip_prefix(mount_point).ok()?), ..top })
    }

    /// Returns whether a file or a directory inside the directory at `origin` is mounted anywhere.
    pub fn has_mount_of_part(&self, origin: &Origin) -> bool {
        self.mounts().any(|(top, _)| {
            top.device == origin.device
                && top.path.parent().is_some_and(|parent| parent.starts_with(&origin.path))
        })
    }

    /// Returns what each mount shows, and its mount point.
    fn mounts(&self) -> impl Iterator<Item = (Origin, PathBuf)> {
        self.0.lines().filter_map(|line| {
            let mut fields = line.split(' ').skip(2);
            let top = Origin { device: fields.next()?.into(), path: unescape(fields.next()?).into() };
            Some((top, unescape(fields.next()?).into()))
        })
    }

    /// Returns whether anything is mounted inside `dir`, which must have no symbolic links in it.
    pub fn has_mount_beneath(&self, dir: &Path) -> bool {
        self.mounts()
            .any(|(_, mount_point)| mount_point.parent().is_some_and(|parent| parent.starts_with(dir)))
    }

    /// Returns the topmost mount on `mount_point`, which must have no symbolic links in it.
    pub fn find(&self, mount_point: &Path) -> Option<Mounted> {
        self.0.lines().rev().find_map(|line| {
            let (mount, filesystem) = line.split_once(" - ")?;
            let mut fields = filesystem.split(' ');
            (Path::new(&unescape(mount.split(' ').nth(4)?)) == mount_point).then_some(())?;
            Some(Mounted {
                fs_type: fields.next()?.into(),
                source: unescape(fields.next()?),
                options: fields.next()?.split(',').map(unescape).collect(),
            })
        })
    }
}

/// Returns the type of the topmost filesystem on `mount_point`, without sending that filesystem any request.
pub fn top_mount_type(mount_point: &Path) -> io::Result<Option<String>> {
    Ok(MountTable::read()?.find(mount_point).map(|mounted| mounted.fs_type))
}

/// Undoes the octal escapes with which the kernel writes separators. The backslash must come last.
fn unescape(field: &str) -> String {
    [' ', '\t', '\n', ',', '=', '#', '\\'].into_iter().fold(field.into(), |text: String, character| {
        text.replace(&format!("\\{:03o}", u32::from(character)), &character.to_string())
    })
}
