//! Parses `/proc/PID/mountinfo`, the table of a mount namespace.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use crate::overlay::STAGED;

/// One line of the table.
pub struct MountInfo {
    pub id: u64,
    /// The filesystem's device, as [`kernel_device_number`] encodes it.
    pub device: u64,
    /// The path, within the filesystem, of what is mounted.
    pub root: PathBuf,
    pub mount_point: PathBuf,
    pub fs_type: String,
    pub source: String,
}

impl MountInfo {
    fn parse(line: &[u8]) -> Option<Self> {
        let fields: Vec<_> = line.split(|&byte| byte == b' ').collect();
        let text = |index: usize| str::from_utf8(fields.get(index)?).ok();
        // A varying number of optional fields comes before the separator.
        let separator = fields.iter().position(|field| field == b"-")?;
        let (major, minor) = text(2)?.split_once(':')?;
        Some(Self {
            id: text(0)?.parse().ok()?,
            device: kernel_device_number(major.parse().ok()?, minor.parse().ok()?),
            root: unescape(fields.get(3)?)?,
            mount_point: unescape(fields.get(4)?)?,
            fs_type: text(separator + 1)?.into(),
            source: text(separator + 2).unwrap_or_default().into(),
        })
    }

    /// Returns whether the filesystem holds ordinary files that the guest stores itself, unlike a
    /// share or a pseudo-filesystem.
    pub fn is_guest_filesystem(&self) -> bool {
        matches!(&*self.fs_type, "overlay" | "tmpfs" | "ext4") || self.source == STAGED
    }
}

/// The mounts of a namespace, in the kernel's order.
pub struct MountTable {
    mounts: Vec<MountInfo>,
}

impl MountTable {
    /// Parses the contents of a `mountinfo` file, and skips any malformed line.
    pub fn parse(mountinfo: &[u8]) -> Self {
        Self { mounts: mountinfo.split(|&byte| byte == b'\n').filter_map(MountInfo::parse).collect() }
    }

    pub fn iter(&self) -> std::slice::Iter<'_, MountInfo> {
        self.mounts.iter()
    }

    /// Returns the mount that `path` is on. Of several mounts on one mount point, the last counts.
    pub fn containing(&self, path: &Path) -> Option<&MountInfo> {
        self.iter()
            .filter(|mount| path.starts_with(&mount.mount_point))
            .max_by_key(|mount| mount.mount_point.as_os_str().len())
    }
}

/// Encodes a device number as the kernel does internally, which differs from the `dev_t` of user space.
pub fn kernel_device_number(major: u32, minor: u32) -> u64 {
    u64::from(major) << 20 | u64::from(minor)
}

/// Decodes a path. The kernel writes a space, tab, newline or backslash as a backslash and three octal digits.
fn unescape(field: &[u8]) -> Option<PathBuf> {
    let mut parts = field.split(|&byte| byte == b'\\');
    let mut path = parts.next()?.to_vec();
    for part in parts {
        let (octal, rest) = part.split_at_checked(3)?;
        path.push(u8::from_str_radix(str::from_utf8(octal).ok()?, 8).ok()?);
        path.extend(rest);
    }
    Some(OsString::from_vec(path).into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_is_on_the_last_of_the_deepest_mounts() {
        let table = MountTable::parse(
            b"20 1 0:21 / / rw - overlay overlay rw\n\
              21 20 0:22 / /a\\040b rw shared:1 - tmpfs tmpfs rw\n\
              22 21 254:16 / /a\\040b rw - ext4 /dev/vdb rw\n",
        );
        let mount = table.containing(Path::new("/a b/c")).unwrap();
        assert_eq!((mount.id, mount.device), (22, 254 << 20 | 16));
        assert_eq!((&*mount.fs_type, &*mount.source), ("ext4", "/dev/vdb"));
        assert_eq!(table.containing(Path::new("/a bc")).unwrap().id, 20);
    }
}
