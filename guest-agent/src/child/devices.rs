//! Fills the container's `/dev`.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, lchown, symlink};
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, FileType, Mode, makedev, mknodat};
use smolder_proto::{Container, Device};

use super::paths::{ensure_directory, ignore};

/// The name, major and minor number of each character device that every container has.
const DEFAULT_DEVICES: [(&str, u32, u32); 6] =
    [("null", 1, 3), ("zero", 1, 5), ("full", 1, 7), ("random", 1, 8), ("urandom", 1, 9), ("tty", 5, 0)];
/// The name and target of each symbolic link that every container has.
const DEFAULT_LINKS: [(&str, &str); 6] = [
    ("fd", "/proc/self/fd"),
    ("stdin", "/proc/self/fd/0"),
    ("stdout", "/proc/self/fd/1"),
    ("stderr", "/proc/self/fd/2"),
    ("core", "/proc/kcore"),
    ("ptmx", "pts/ptmx"),
];

/// A device node to create.
pub struct DeviceNode {
    path: PathBuf,
    /// The file type and the permissions.
    mode: u32,
    device: u64,
    uid: u32,
    gid: u32,
}

impl DeviceNode {
    fn owned_by_root(path: PathBuf, mode: u32, device: u64) -> Self {
        Self { path, mode, device, uid: 0, gid: 0 }
    }
}

impl From<&Device> for DeviceNode {
    fn from(spec: &Device) -> Self {
        let device = makedev(spec.major, spec.minor);
        Self { path: spec.path.clone().into(), mode: spec.mode, device, uid: spec.uid, gid: spec.gid }
    }
}

/// Lists the nodes that a container gets. A privileged container also gets the guest's own devices, so this
/// must run before the container's root is entered.
pub fn list(container: &Container) -> io::Result<Vec<DeviceNode>> {
    let mut nodes: Vec<_> = container.devices.iter().map(DeviceNode::from).collect();
    nodes.extend(DEFAULT_DEVICES.map(|(name, major, minor)| {
        DeviceNode::owned_by_root(Path::new("/dev").join(name), libc::S_IFCHR | 0o666, makedev(major, minor))
    }));
    if container.privileged {
        add_guest_devices(&mut nodes)?;
    }
    Ok(nodes)
}

/// Adds every node in the guest's `/dev`, except `ptmx` and `console`, of which the container has its own.
fn add_guest_devices(nodes: &mut Vec<DeviceNode>) -> io::Result<()> {
    let mut directories = vec![PathBuf::from("/dev")];
    while let Some(directory) = directories.pop() {
        for entry in fs::read_dir(directory)? {
            let entry = entry?;
            let path = entry.path();
            let metadata = entry.metadata()?;
            if metadata.is_dir() {
                directories.push(path);
            } else if metadata.rdev() != 0 && !path.ends_with("ptmx") && !path.ends_with("console") {
                nodes.push(DeviceNode::owned_by_root(path, metadata.mode(), metadata.rdev()));
            }
        }
    }
    Ok(())
}

/// Creates `nodes` and the default links. A path that already exists is left as it is.
pub fn create(nodes: Vec<DeviceNode>) -> io::Result<()> {
    for DeviceNode { path, mode, device, uid, gid } in nodes {
        if let Some(parent) = path.parent() {
            ensure_directory(parent)?;
        }
        match mknodat(CWD, &path, FileType::from_raw_mode(mode), Mode::from_raw_mode(mode), device) {
            Ok(()) if (uid, gid) != (0, 0) => lchown(path, Some(uid), Some(gid))?,
            result => ignore(ErrorKind::AlreadyExists, result.map_err(Into::into))?,
        }
    }
    for (name, target) in DEFAULT_LINKS {
        ignore(ErrorKind::AlreadyExists, symlink(target, Path::new("/dev").join(name)))?;
    }
    Ok(())
}
