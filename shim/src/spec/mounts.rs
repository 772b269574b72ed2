//! Mounts, with their options split as `mount(2)` takes them. The source of a bind becomes a share.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use oci_spec::runtime::Mount as Spec;
use rustix::fs::{FileType, makedev};
use rustix::mount::{MountFlags as Flags, MountPropagationFlags as Propagation};
use smolder_proto::{Mount, SHARES_DIR};

use super::filled;
use super::pod::Volume;
use crate::error::{Context, Error, Result};
use crate::spec::Share;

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

fn without_links(source: &Path, status: &fs::Metadata) -> io::Result<PathBuf> {
    let plain = source.canonicalize()?;
    let is_same = plain.metadata().map(|found| (found.dev(), found.ino()) == (status.dev(), status.ino()))?;
    if is_same { Ok(plain) } else { Err(io::Error::other("it is in another mount namespace")) }
}

pub fn mount(
    spec: &Spec,
    shares: &mut Vec<Share>,
    volume: impl Fn(&Path) -> Result<Volume>,
) -> Result<Mount> {
    let destination = Path::new("/").join(spec.destination()).to_string_lossy().into_owned();
    let options = spec.options().as_deref().unwrap_or_default();
    let refuse = |what: &str| Err(Error::Unsupported(format!("{what} (on {destination:?})")));
    let kind = match spec.typ().as_deref().unwrap_or_default() {
        _ if filled(spec.uid_mappings()) || filled(spec.gid_mappings()) => return refuse("ID-mapped mounts"),
        kind if kind == "bind" || options.iter().any(|option| matches!(&**option, "bind" | "rbind")) => {
            "bind"
        }
        "cgroup" | "cgroup2" => "cgroup2",
        kind @ ("proc" | "sysfs" | "tmpfs" | "devpts" | "mqueue") => kind,
        kind => return refuse(&format!("mounts of type {kind:?}")),
    };
    // Unless its options say otherwise.
    let inert = Flags::NOSUID | Flags::NODEV | Flags::NOEXEC;
    let flags = if Path::new(&destination) == Path::new("/dev/shm") { inert } else { Flags::empty() };
    let (mut flags, mut data, mut propagates) = (flags, Vec::new(), 0);
    for option in options.iter().map(String::as_str) {
        // Read-only is always recursive here.
        let option = if kind == "bind" && option == "rro" { "ro" } else { option };
        if let Some(&(set, _, flag)) = FLAGS.iter().find(|(set, clear, _)| option == *set || option == *clear)
        {
            flags.set(flag, option == set);
        } else if let Some(flags) = propagation(option) {
            propagates = flags;
        } else if option == "tmpcopyup" {
            return refuse("the mount option tmpcopyup");
        } else if !matches!(option, "defaults" | "bind" | "rbind") {
            data.push(option);
        }
    }
    let (mut kind, mut data) = (kind, data.join(","));
    let mut source =
        spec.source().as_ref().map_or(kind.into(), |source| source.to_string_lossy().into_owned());
    if kind == "bind" {
        let propagation = Propagation::from_bits_retain(propagates);
        if !data.is_empty() {
            return refuse(&format!("the option {data:?} on a bind mount"));
        } else if propagation.contains(Propagation::SHARED) {
            return refuse("shared propagation, as a VM cannot mount on the host; use rslave");
        } else if propagation.contains(Propagation::DOWNSTREAM) && flags.contains(Flags::RDONLY) {
            return refuse(
                "slave propagation on a read-only bind, as the host's later mounts would be writable",
            );
        }
        let status = fs::metadata(&source).context(format_args!("bind {source:?}"))?;
        match (FileType::from_raw_mode(status.mode()), volume(source.as_ref())?) {
            (_, Volume::Scratch { source: name, options }) => {
                (kind, source, data) = ("scratch", name, options)
            }
            (FileType::Directory | FileType::RegularFile, volume) => {
                let typed = std::mem::replace(&mut source, format!("{SHARES_DIR}/{}", shares.len()));
                shares.push(Share {
                    source: without_links(typed.as_ref(), &status).context(format_args!("bind {typed:?}"))?,
                    destination: (&destination).into(),
                    readonly: flags.contains(Flags::RDONLY) && volume != Volume::EmptyDir,
                    recursive: options.iter().any(|option| option == "rbind"),
                    follows_host: propagation.contains(Propagation::DOWNSTREAM),
                });
            }
            // The usual way to hide a file.
            (FileType::CharacterDevice, _) if status.rdev() == makedev(1, 3) => source = "/dev/null".into(),
            (FileType::Socket | FileType::Fifo, _) => {
                return refuse(
                    "binding a Unix socket or a FIFO, which cannot lead out of a VM; use a TCP port",
                );
            }
            _ => return refuse("host devices, which are outside the VM"),
        }
    }
    Ok(Mount { r#type: kind.into(), source, destination, flags: flags.bits(), data, propagation: propagates })
}
