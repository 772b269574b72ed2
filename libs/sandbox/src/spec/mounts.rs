//! Translates mounts, with their options split as `mount(2)` takes them. A bind mount's source becomes a share.

use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use oci_spec::runtime as oci;
use rustix::fs::{FileType, Mode, OFlags, major, minor};
use rustix::mount::{MountFlags as Flags, MountPropagationFlags as Propagation};
use smolder_fuse::sockets::{Binding, binding};
use smolder_proto::{MODULES_DIR, Mount};

use super::guest_devices;
use super::oci::is_set;
use super::pod::BindSource;
use super::share::{Share, guest_path};
use crate::error::{Context, Error, Result};

/// For each mount flag: the option that sets it, the option that clears it, and the flag.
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

/// The filesystems that need nothing but a kernel, so that the guest can mount its own.
const VIRTUAL_FILESYSTEMS: [&str; 14] = [
    "binfmt_misc",
    "bpf",
    "configfs",
    "debugfs",
    "devpts",
    "fusectl",
    "hugetlbfs",
    "mqueue",
    "proc",
    "ramfs",
    "securityfs",
    "sysfs",
    "tmpfs",
    "tracefs",
];

/// A mount's options, split into the arguments of `mount(2)`.
struct Options {
    flags: Flags,
    propagation: Propagation,
    /// The options that the filesystem itself interprets, separated by commas.
    data: String,
    /// Whether a bind mount includes the mounts beneath its source.
    is_recursive: bool,
    /// Whether a tmpfs is filled with the files that it covers.
    copies_up: bool,
}

fn parse_propagation(option: &str) -> Option<Propagation> {
    let (name, recursion) = match option.strip_prefix('r') {
        Some(name) => (name, Propagation::REC),
        None => (option, Propagation::empty()),
    };
    let kind = match name {
        "private" => Propagation::PRIVATE,
        "shared" => Propagation::SHARED,
        "slave" => Propagation::DOWNSTREAM,
        "unbindable" => Propagation::UNBINDABLE,
        _ => return None,
    };
    Some(kind | recursion)
}

/// Translates the spec's `rootfsPropagation` into mount flags, which are 0 if it is not set.
pub(super) fn root_propagation(name: Option<&str>) -> Result<u32> {
    let Some(name) = name.filter(|name| !name.is_empty()) else { return Ok(0) };
    let propagation = parse_propagation(name)
        .ok_or_else(|| Error::Invalid(format!("unknown rootfsPropagation {name:?}")))?;
    Ok(propagation.bits())
}

/// Translates one mount, and adds a share to `shares` if the mount binds a host path.
pub(super) fn mount(
    spec: &oci::Mount,
    shares: &mut Vec<Share>,
    classify_source: impl Fn(&Path) -> Result<BindSource>,
) -> Result<Mount> {
    let destination = Path::new("/").join(spec.destination()).to_string_lossy().into_owned();
    if is_set(spec.uid_mappings()) || is_set(spec.gid_mappings()) {
        return Err(unsupported(
            "ID-mapped mounts, which belong to a user namespace of the host's",
            &destination,
        ));
    }
    let kind = filesystem_type(spec, &destination)?;
    let options = parse_options(spec, kind, &destination)?;
    let mut mount = Mount {
        r#type: kind.into(),
        source: spec.source().as_ref().map_or(kind.into(), |source| source.to_string_lossy().into_owned()),
        destination,
        flags: options.flags.bits(),
        data: options.data.clone(),
        propagation: options.propagation.bits(),
        copies_up: options.copies_up,
    };
    if kind == "bind" {
        check_bind_options(&options, &mount.destination)?;
        replace_bind_source(&mut mount, &options, shares, classify_source)?;
    }
    Ok(mount)
}

fn unsupported(feature: &str, destination: &str) -> Error {
    Error::Unsupported(format!("{feature} (on {destination:?})"))
}

fn filesystem_type<'a>(spec: &'a oci::Mount, destination: &str) -> Result<&'a str> {
    if spec.options().iter().flatten().any(|option| matches!(option.as_str(), "bind" | "rbind")) {
        return Ok("bind");
    }
    match spec.typ().as_deref().unwrap_or_default() {
        "cgroup" | "cgroup2" => Ok("cgroup2"),
        kind if kind == "bind" || VIRTUAL_FILESYSTEMS.contains(&kind) => Ok(kind),
        kind => {
            let feature = format!(
                "mounts of type {kind:?}, whose files are outside the VM; mount it on the host, and bind that"
            );
            Err(unsupported(&feature, destination))
        }
    }
}

fn parse_options(spec: &oci::Mount, kind: &str, destination: &str) -> Result<Options> {
    let mut flags = Flags::empty();
    // `/dev/shm` has these flags unless its options clear them.
    if Path::new(destination) == Path::new("/dev/shm") {
        flags = Flags::NOSUID | Flags::NODEV | Flags::NOEXEC;
    }
    let mut propagation = Propagation::empty();
    let mut data = Vec::new();
    let mut is_recursive = false;
    let mut copies_up = false;
    for option in spec.options().iter().flatten().map(String::as_str) {
        if let Some(&(set, _, flag)) = FLAGS.iter().find(|&&(set, clear, _)| option == set || option == clear)
        {
            flags.set(flag, option == set);
        } else if let Some(parsed) = parse_propagation(option) {
            propagation = parsed;
        } else {
            match option {
                // A read-only share is always recursively read-only.
                "rro" if kind == "bind" => flags.insert(Flags::RDONLY),
                "rbind" => is_recursive = true,
                "defaults" | "bind" => {}
                "tmpcopyup" if kind == "tmpfs" => copies_up = true,
                _ => data.push(option),
            }
        }
    }
    Ok(Options { flags, propagation, data: data.join(","), is_recursive, copies_up })
}

fn check_bind_options(options: &Options, destination: &str) -> Result<()> {
    let feature = if !options.data.is_empty() {
        &format!("the option {:?} on a bind mount", options.data)
    } else if options.propagation.contains(Propagation::SHARED) {
        "shared propagation, as a VM cannot mount on the host; use rslave"
    } else if options.propagation.contains(Propagation::DOWNSTREAM) && options.flags.contains(Flags::RDONLY) {
        "slave propagation on a read-only bind, as the host's later mounts would be writable"
    } else {
        return Ok(());
    };
    Err(unsupported(feature, destination))
}

/// Replaces the host path in a bind mount with its counterpart in the guest: a share, a tmpfs or a device.
fn replace_bind_source(
    mount: &mut Mount,
    options: &Options,
    shares: &mut Vec<Share>,
    classify_source: impl Fn(&Path) -> Result<BindSource>,
) -> Result<()> {
    let host_path = std::mem::take(&mut mount.source);
    let metadata = fs::metadata(&host_path).context(format_args!("bind {host_path:?}"))?;
    match (FileType::from_raw_mode(metadata.mode()), classify_source(host_path.as_ref())?) {
        (_, BindSource::Tmpfs { source, options }) => {
            mount.r#type = "scratch".into();
            mount.source = source;
            mount.data = options;
        }
        (FileType::Socket, _) if takes_datagrams(&host_path) => {
            return Err(unsupported(
                "binding a datagram socket; only stream sockets lead out of the VM",
                &mount.destination,
            ));
        }
        (FileType::Directory | FileType::RegularFile | FileType::Socket, class) => {
            mount.source = guest_path(shares.len());
            shares.push(Share {
                source: resolve_links(host_path.as_ref(), &metadata)
                    .context(format_args!("bind {host_path:?}"))?,
                destination: (&mount.destination).into(),
                readonly: options.flags.contains(Flags::RDONLY) && class != BindSource::EmptyDir,
                recursive: options.is_recursive,
                follows_host: options.propagation.contains(Propagation::DOWNSTREAM),
            });
        }
        (FileType::Fifo, _) => {
            let feature = "binding a FIFO, which cannot lead out of a VM; use a Unix socket";
            return Err(unsupported(feature, &mount.destination));
        }
        (kind, _) => {
            mount.source = guest_devices::path_in_guest(kind, major(metadata.rdev()), minor(metadata.rdev()))
                .ok_or_else(|| guest_devices::refusal(mount.destination.as_ref()))?;
        }
    }
    // A container binds this directory in order to run `modprobe`, and only the guest's modules fit the guest's kernel.
    if [&host_path, &mount.destination].iter().all(|path| is_modules_dir(path.as_ref())) {
        mount.source = MODULES_DIR.into();
    }
    Ok(())
}

fn is_modules_dir(path: &Path) -> bool {
    ["/lib/modules", "/usr/lib/modules"].iter().any(|dir| path == Path::new(dir))
}

fn takes_datagrams(socket: &str) -> bool {
    // The socket's own path may be too long for a socket address.
    let file = rustix::fs::open(socket, OFlags::PATH | OFlags::CLOEXEC, Mode::empty());
    file.and_then(|file| binding(&format!("/proc/self/fd/{}", file.as_raw_fd()))) == Ok(Binding::Datagram)
}

/// Returns `path` without symbolic links, and checks that the result still names the file that has `metadata`.
///
/// The two differ for a path through `/proc/PID/root` of a process in another mount namespace.
fn resolve_links(path: &Path, metadata: &fs::Metadata) -> io::Result<PathBuf> {
    let resolved = path.canonicalize()?;
    let found = resolved.metadata()?;
    if (found.dev(), found.ino()) != (metadata.dev(), metadata.ino()) {
        return Err(io::Error::other(format!(
            "it resolves to {resolved:?}, which is a different file; a path in another mount namespace cannot be bound"
        )));
    }
    Ok(resolved)
}
