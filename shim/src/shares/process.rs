//! The file server's process. Before it reads a byte from the guest it has a root that holds the
//! shares and nothing else, and only the capabilities and system calls that working on files takes.
//! So the kernel, and not the server's own checks, keeps it inside them and keeps them read-only.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Read;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, Mode, OFlags};
use rustix::mount::{
    self, MountAttrFlags, MountFlags, MountPropagationFlags, MoveMountFlags, OpenTreeFlags, UnmountFlags,
};
use rustix::process::{self, Resource, Rlimit};
use rustix::thread::{self, CapabilitiesSecureBits, CapabilitySet, CapabilitySets};
use serde_json::json;
use smolder_fuse::Session;
use smolder_fuse::orders::{self, ControlSocket};

use super::Share;
use crate::error::{Context, Error, Result};
use crate::host::{new_mount_namespace, set_mount_attributes};
use crate::spec;

/// The shim's argument for being this. Stdout is the socket to the guest, and stdin the one for orders.
/// The first order has the saved state, if any, and the length of the shares, which follow as JSON.
pub const VERB: &str = "serve-files";

const CAPABILITIES: CapabilitySet = CapabilitySet::CHOWN
    .union(CapabilitySet::DAC_OVERRIDE)
    .union(CapabilitySet::FOWNER)
    .union(CapabilitySet::FSETID)
    .union(CapabilitySet::SETFCAP)
    .union(CapabilitySet::SETGID)
    .union(CapabilitySet::SETUID);

const CALLS: &str = "read write poll ppoll close open openat openat2 statx fstatfs readlinkat fchmodat fchownat ftruncate \
    utimensat mkdirat mknodat symlinkat linkat unlinkat renameat2 pread64 pwritev2 lseek getdents64 fsync \
    fdatasync fallocate flock getxattr setxattr listxattr removexattr umask setresuid setresgid \
    recvmsg brk mmap mremap munmap madvise getrandom clock_gettime sigaltstack restart_syscall exit_group";

/// Others would let it choose a process for the kernel to signal.
const FCNTL_COMMANDS: [i32; 6] = [
    libc::F_GETFD,
    libc::F_GETFL,
    libc::F_SETFL,
    libc::F_DUPFD_CLOEXEC,
    libc::F_OFD_GETLK,
    libc::F_OFD_SETLK,
];

pub fn run() -> Result<()> {
    let control = File::from(std::io::stdin().as_fd().try_clone_to_owned().context("take the orders")?);
    let ((shares, numbered), saved) = first_order(&control).context("read the list of shares")?;
    let socket = File::from(std::io::stdout().as_fd().try_clone_to_owned().context("take the socket")?);
    // It holds a descriptor for each inode that the guest remembers.
    let most =
        fs::read_to_string("/proc/sys/fs/nr_open").ok().and_then(|most| most.trim().parse::<u64>().ok());
    let most = most.map(|most| most.min(1 << 20));
    process::setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most })
        .context("raise the file limit")?;

    new_mount_namespace().context("make a mount namespace")?;
    let take = |(name, share): (PathBuf, &Share)| {
        Ok((name, take(share).context(format_args!("share {:?}", share.source))?))
    };
    // Two destinations may have one share.
    let numbered = BTreeMap::from_iter(
        numbered.iter().map(|(number, share)| (PathBuf::from(number.to_string()), share)),
    );
    let trees = places(&shares).into_iter().chain(numbered).map(take).collect::<Result<Vec<_>>>()?;
    let root = enter(trees).context("enter the shares")?;
    drop_privileges()?;

    // The guest knows a share by its number and destination. Its source may be elsewhere next time.
    let destinations: Vec<_> = shares.iter().map(|share| &share.destination).collect();
    let label = serde_json::to_string(&destinations).map_err(Error::invalid)?;
    let session = match saved {
        Some(saved) => Session::restore(root, label, saved).context("restore the open files")?,
        None => Session::new(root, label).context("open the shares")?,
    };
    eprintln!();
    session.serve(&socket, &socket, Some(ControlSocket::new(control))).context("serve the guest")
}

/// The sandbox's own, and those that have their numbers with them.
type Listing = (Vec<Share>, Vec<(usize, Share)>);

fn first_order(control: &File) -> std::io::Result<(Listing, Option<File>)> {
    let (_, length, saved) = orders::receive(control)?.ok_or(std::io::ErrorKind::UnexpectedEof)?;
    let mut shares = Vec::new();
    control.take(length).read_to_end(&mut shares)?;
    Ok((serde_json::from_slice(&shares)?, saved))
}

/// Each share is named by its number. One that makes part of an earlier one read-only, as with
/// `-v /p:/p -v /p/.git:/p/.git:ro`, also covers that part there.
fn places(shares: &[Share]) -> Vec<(PathBuf, &Share)> {
    let mut places: Vec<_> =
        shares.iter().enumerate().map(|(n, share)| (PathBuf::from(n.to_string()), share)).collect();
    for (number, inner) in shares.iter().enumerate().filter(|(_, share)| share.readonly) {
        let cover = |(above, outer): (usize, &Share)| {
            let part = inner.destination.strip_prefix(&outer.destination).ok()?;
            let is_same = outer.source.join(part) == inner.source;
            is_same.then(|| (PathBuf::from(above.to_string()).join(part).components().collect(), inner))
        };
        places.extend(shares[..number].iter().enumerate().filter_map(cover));
    }
    places
}

pub(super) fn take(share: &Share) -> std::io::Result<File> {
    let mut flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
    flags.set(OpenTreeFlags::AT_RECURSIVE, share.recursive);
    let tree = mount::open_tree(share.open()?, c"", flags | OpenTreeFlags::AT_EMPTY_PATH)?;
    let mut attributes = MountAttrFlags::MOUNT_ATTR_NODEV | MountAttrFlags::MOUNT_ATTR_NOSUID;
    attributes.set(MountAttrFlags::MOUNT_ATTR_RDONLY, share.readonly);
    let propagation =
        if share.follows_host { MountPropagationFlags::DOWNSTREAM } else { MountPropagationFlags::PRIVATE };
    set_mount_attributes(tree.as_fd(), [attributes, MountAttrFlags::empty()], propagation)?;
    Ok(tree.into())
}

/// Mounts `tree` on `point`, which can be made as `writable`.
pub(super) fn attach(tree: &File, point: &Path, writable: &Path) -> std::io::Result<()> {
    if !point.exists() {
        if tree.metadata()?.is_dir() { fs::create_dir(writable) } else { File::create(writable).map(drop) }?;
    }
    Ok(mount::move_mount(tree, c"", CWD, point, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?)
}

/// Returns the new root.
fn enter(trees: Vec<(PathBuf, File)>) -> std::io::Result<OwnedFd> {
    // As a mount of its own, it has no way up to the rest of /proc.
    let descriptors = mount::open_tree(CWD, "/proc/self/fd", OpenTreeFlags::OPEN_TREE_CLONE)?;
    mount::mount("shares", "/proc", "tmpfs", MountFlags::empty(), c"mode=755")?;
    std::env::set_current_dir("/proc")?;
    for (name, tree) in &trees {
        attach(tree, name, name)?;
    }
    process::pivot_root(".", ".")?;
    mount::unmount(".", UnmountFlags::DETACH)?;
    mount::mount_remount("/", MountFlags::BIND | MountFlags::RDONLY, "")?;
    process::fchdir(descriptors)?;
    Ok(rustix::fs::open("/", OFlags::PATH, Mode::empty())?)
}

fn drop_privileges() -> Result<()> {
    let allow = |names: Vec<&str>, args| json!({"names": names, "action": "SCMP_ACT_ALLOW", "args": args});
    let fcntl = |command| allow(vec!["fcntl"], json!([{"index": 1, "op": "SCMP_CMP_EQ", "value": command}]));
    let mut rules = Vec::from(FCNTL_COMMANDS.map(fcntl));
    rules.push(allow(CALLS.split_whitespace().collect(), json!([])));
    let profile = json!({"defaultAction": "SCMP_ACT_ERRNO", "syscalls": rules});
    let filter = spec::compile_seccomp(&serde_json::from_value(profile).map_err(Error::invalid)?)?;
    let drop = || {
        thread::set_name(c"smolder-files")?;
        thread::set_thread_groups(&[])?;
        // It keeps these capabilities while it creates a file as the guest's user.
        thread::set_capabilities_secure_bits(CapabilitiesSecureBits::NO_SETUID_FIXUP)?;
        let sets = CapabilitySets {
            effective: CAPABILITIES,
            permitted: CAPABILITIES,
            inheritable: CapabilitySet::empty(),
        };
        thread::set_capabilities(None, sets)?;
        thread::set_no_new_privs(true)?;
        smolder_bpf::seccomp::load(&filter.filter, 0)
    };
    drop().context("drop privileges")
}
