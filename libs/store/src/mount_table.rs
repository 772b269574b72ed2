//! Looks up a mount point in this process's mount table.

use std::fs;
use std::io;
use std::path::Path;

/// The filesystem that is mounted on a path.
pub struct Mounted {
    /// The filesystem's type.
    pub fs_type: String,
    /// The device, or any other name that the mount was given.
    pub source: String,
    /// The filesystem's own options.
    pub options: Vec<String>,
}

/// The mount table at one moment.
pub struct MountTable(String);

impl MountTable {
    /// Reads the table.
    pub fn read() -> io::Result<Self> {
        Ok(Self(String::from_utf8_lossy(&fs::read("/proc/self/mountinfo")?).into_owned()))
    }

    /// Returns whether anything is mounted inside `dir`, which must have no symbolic links in it.
    pub fn has_mount_beneath(&self, dir: &Path) -> bool {
        let mut mount_points = self.0.lines().filter_map(|line| line.split(' ').nth(4)).map(unescape);
        mount_points.any(|path| Path::new(&path).parent().is_some_and(|parent| parent.starts_with(dir)))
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
