//! Mounts that the guest's own kernel can make, with their options split as `mount(2)` takes them.

use std::path::Path;

use oci_spec::runtime::Mount as Spec;
use rustix::mount::{MountFlags as Flags, MountPropagationFlags as Propagation};
use smolder_proto::Mount;

use super::filled;
use crate::error::{Error, Result};

/// The option that sets each flag, and the one that clears it.
const FLAGS: [(&str, &str, Flags); 12] = [
    ("ro", "rw", Flags::RDONLY),
    ("nosuid", "suid", Flags::NOSUID),
    ("nodev", "dev", Flags::NODEV),
    ("noexec", "exec", Flags::NOEXEC),
    ("sync", "async", Flags::SYNCHRONOUS),
    ("dirsync", "nodirsync", Flags::DIRSYNC),
    ("noatime", "atime", Flags::NOATIME),
    ("nodiratime", "diratime", Flags::NODIRATIME),
    ("relatime", "norelatime", Flags::RELATIME),
    ("strictatime", "nostrictatime", Flags::STRICTATIME),
    ("lazytime", "nolazytime", Flags::LAZYTIME),
    ("nosymfollow", "symfollow", Flags::NOSYMFOLLOW),
];

fn propagation(option: &str) -> Option<u32> {
    let (name, recursive) =
        option.strip_prefix('r').map_or((option, Propagation::empty()), |n| (n, Propagation::REC));
    let kind = match name {
        "private" => Propagation::PRIVATE,
        "shared" => Propagation::SHARED,
        "slave" => Propagation::DOWNSTREAM,
        "unbindable" => Propagation::UNBINDABLE,
        _ => return None,
    };
    Some((kind | recursive).bits())
}

pub fn root_propagation(name: Option<&str>) -> Result<u32> {
    match name {
        None | Some("") => Ok(0),
        Some(name) => {
            propagation(name).ok_or_else(|| Error::Invalid(format!("unknown rootfsPropagation {name:?}")))
        }
    }
}

pub fn mount(spec: &Spec) -> Result<Mount> {
    let destination = Path::new("/").join(spec.destination()).to_string_lossy().into_owned();
    let options = spec.options().as_deref().unwrap_or_default();
    let refuse = |what: &str| Err(Error::Unsupported(format!("{what} (on {destination:?})")));
    let kind = match spec.typ().as_deref().unwrap_or_default() {
        kind if kind == "bind" || options.iter().any(|option| matches!(&**option, "bind" | "rbind")) => {
            return refuse("bind mounts");
        }
        _ if filled(spec.uid_mappings()) || filled(spec.gid_mappings()) => return refuse("ID-mapped mounts"),
        "cgroup" | "cgroup2" => "cgroup2",
        kind @ ("proc" | "sysfs" | "tmpfs" | "devpts" | "mqueue") => kind,
        kind => return refuse(&format!("mounts of type {kind:?}")),
    };
    let (mut flags, mut data, mut propagates) = (Flags::empty(), Vec::new(), 0);
    for option in options.iter().map(String::as_str) {
        if let Some(&(set, _, flag)) = FLAGS.iter().find(|(set, clear, _)| option == *set || option == *clear)
        {
            flags.set(flag, option == set);
        } else if let Some(flags) = propagation(option) {
            propagates = flags;
        } else if option == "tmpcopyup" {
            return refuse("the mount option tmpcopyup");
        } else if option != "defaults" {
            data.push(option);
        }
    }
    Ok(Mount {
        r#type: kind.into(),
        source: spec.source().as_ref().map_or(kind.into(), |source| source.to_string_lossy().into()),
        destination,
        flags: flags.bits(),
        data: data.join(","),
        propagation: propagates,
    })
}
