//! The devices that a container may ask for. They have no hardware behind them, so the guest's kernel has its own.

use std::path::Path;

use oci_spec::runtime::{LinuxDevice, LinuxDeviceCgroup, LinuxDeviceType};
use rustix::fs::FileType;
use smolder_proto::{Device, Mount};

use crate::error::{Error, Result};

/// The path, major number and minor number of each such character device.
const CHARACTER_DEVICES: [(&str, u32, u32); 15] = [
    ("/dev/null", 1, 3),
    ("/dev/zero", 1, 5),
    ("/dev/full", 1, 7),
    ("/dev/random", 1, 8),
    ("/dev/urandom", 1, 9),
    ("/dev/kmsg", 1, 11),
    ("/dev/tty", 5, 0),
    ("/dev/net/tun", 10, 200),
    ("/dev/cuse", 10, 203),
    ("/dev/fuse", 10, 229),
    ("/dev/btrfs-control", 10, 234),
    ("/dev/autofs", 10, 235),
    ("/dev/mapper/control", 10, 236),
    ("/dev/loop-control", 10, 237),
    ("/dev/vhost-net", 10, 238),
];
const LOOP_MAJOR: u32 = 7;
const DEFAULT_MODE: u32 = 0o666;

/// Returns the path in the guest of the device that stands for the host's device with these numbers, if there is one.
pub(super) fn path_in_guest(kind: FileType, major: u32, minor: u32) -> Option<String> {
    match kind {
        FileType::CharacterDevice => {
            let device = CHARACTER_DEVICES.iter().find(|device| (device.1, device.2) == (major, minor));
            device.map(|&(path, ..)| path.into())
        }
        // A loop device that is in use stands for the data of a file on the host, which the guest's device would lack.
        FileType::BlockDevice if major == LOOP_MAJOR => {
            let is_in_use = Path::new(&format!("/sys/dev/block/{major}:{minor}/loop")).exists();
            (!is_in_use).then(|| format!("/dev/loop{minor}"))
        }
        _ => None,
    }
}

/// Returns the refusal of a device that the guest does not have.
pub(super) fn refusal(path: &Path) -> Error {
    Error::Unsupported(format!("host devices, which are outside the VM (on {path:?})"))
}

/// Translates the spec's device nodes. With `skips_host_devices`, a device that the guest lacks is left out, and
/// otherwise it is refused.
pub(super) fn nodes(spec: &[LinuxDevice], skips_host_devices: bool) -> Result<Vec<Device>> {
    let mut nodes = Vec::new();
    for device in spec {
        match node(device) {
            Some(node) => nodes.push(node),
            None if skips_host_devices => {}
            None => return Err(refusal(device.path())),
        }
    }
    Ok(nodes)
}

fn node(spec: &LinuxDevice) -> Option<Device> {
    let kind = match spec.typ() {
        LinuxDeviceType::C | LinuxDeviceType::U => FileType::CharacterDevice,
        LinuxDeviceType::B => FileType::BlockDevice,
        LinuxDeviceType::A | LinuxDeviceType::P => return None,
    };
    let major = spec.major().try_into().ok()?;
    let minor = spec.minor().try_into().ok()?;
    path_in_guest(kind, major, minor)?;
    Some(Device {
        path: Path::new("/").join(spec.path()).to_string_lossy().into(),
        mode: kind.as_raw_mode() | (spec.file_mode().unwrap_or(DEFAULT_MODE) & 0o777),
        major,
        minor,
        uid: spec.uid().unwrap_or(0),
        gid: spec.gid().unwrap_or(0),
    })
}

/// Returns a rule that allows the device which `mount` binds, if it binds one. A pod's `hostPath` comes with no rule.
pub(super) fn rule_for(mount: &Mount) -> Option<LinuxDeviceCgroup> {
    let path = (mount.r#type == "bind").then_some(&mount.source)?;
    let (kind, major, minor) = match CHARACTER_DEVICES.iter().find(|device| device.0 == path) {
        Some(&(_, major, minor)) => (LinuxDeviceType::C, major, minor),
        None => (LinuxDeviceType::B, LOOP_MAJOR, path.strip_prefix("/dev/loop")?.parse().ok()?),
    };
    let mut rule = LinuxDeviceCgroup::default();
    rule.set_allow(true).set_typ(Some(kind)).set_major(Some(major.into())).set_minor(Some(minor.into()));
    Some(rule)
}
