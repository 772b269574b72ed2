//! The file server's process.
//!
//! Before the server reads a byte from the guest, it enters a root that holds the shares and nothing else, and keeps
//! only the capabilities and system calls that it needs to work on files. The kernel, and not the server's own
//! checks, therefore keeps it inside the shares and keeps read-only shares read-only.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, Mode, OFlags};
use rustix::mount::{
    self, MountAttrFlags, MountFlags, MountPropagationFlags, MoveMountFlags, OpenTreeFlags, UnmountFlags,
};
use rustix::process::{self, Resource, Rlimit};
use rustix::thread::{self, CapabilitiesSecureBits, CapabilitySet, CapabilitySets};
use serde::{Deserialize, Serialize};
use serde_json::json;
use smolder_fuse::control::{self, ControlSocket, Kind};
use smolder_fuse::{CopyDir, Session, WhenFull};

use crate::error::{Context, Error, Result};
use crate::host::{new_mount_namespace, set_mount_attributes};
use crate::spec::{self, Share};

/// The argument with which a sandbox runs its own executable to start a file server. That executable must then call
/// [`run`]. The server's stdin is its control socket, and its stdout is the socket that carries FUSE messages.
pub const COMMAND: &str = "serve-files";

const CAPABILITIES: CapabilitySet = CapabilitySet::CHOWN
    .union(CapabilitySet::DAC_OVERRIDE)
    .union(CapabilitySet::FOWNER)
    .union(CapabilitySet::FSETID)
    .union(CapabilitySet::SETFCAP)
    .union(CapabilitySet::SETGID)
    .union(CapabilitySet::SETUID);

const SYSCALLS: &str = "read write poll ppoll close open openat openat2 statx fstatfs readlinkat fchmodat fchownat ftruncate \
    utimensat mkdirat mknodat symlinkat linkat unlinkat renameat2 pread64 pwritev2 lseek getdents64 fsync \
    fdatasync fallocate flock getxattr setxattr listxattr removexattr umask setresuid setresgid \
    inotify_init1 inotify_add_watch inotify_rm_watch \
    connect recvmsg brk mmap mremap munmap madvise getrandom clock_gettime sigaltstack restart_syscall exit_group";

/// The allowed `fcntl` commands. Some others would let the server choose a process for the kernel to signal.
const FCNTL_COMMANDS: [i32; 6] = [
    libc::F_GETFD,
    libc::F_GETFL,
    libc::F_SETFL,
    libc::F_DUPFD_CLOEXEC,
    libc::F_OFD_GETLK,
    libc::F_OFD_SETLK,
];

/// What the server is told at its start. The fields that this shares with [`ShareSet`](super::ShareSet) are documented there.
#[derive(Serialize, Deserialize)]
pub(super) struct Settings {
    pub fixed: Vec<Share>,
    pub removable: Vec<(usize, Share)>,
    pub postponed: Vec<usize>,
    /// The sandbox's UID.
    pub uid: u32,
    pub drops_files_when_full: bool,
    /// The path of the server's [`CopyDir`]. Only a server that restores a state needs one.
    pub copy_dir: Option<PathBuf>,
}

/// Serves the shares until the guest's socket closes. The process must have no other threads.
pub fn run() -> Result<()> {
    let control = File::from(io::stdin().as_fd().try_clone_to_owned().context("take the control socket")?);
    let (settings, saved_state) = receive_settings(&control).context("read the list of shares")?;
    let Settings { fixed, removable, postponed, uid, drops_files_when_full, copy_dir } = settings;
    let socket = File::from(io::stdout().as_fd().try_clone_to_owned().context("take the FUSE socket")?);
    raise_open_file_limit()?;

    new_mount_namespace().context("make a mount namespace")?;
    // A map drops the repeats, since two destinations may have the same share.
    let removable: BTreeMap<_, _> =
        removable.iter().map(|(number, share)| (PathBuf::from(number.to_string()), share)).collect();
    let mut mounts = Vec::new();
    for (path, share) in mount_paths(&fixed).into_iter().chain(removable) {
        mounts.push((path, clone_mount(share).context(format_args!("share {:?}", share.source))?));
    }
    let copy_dir = copy_dir
        .as_deref()
        .map(mount_copy_dir)
        .transpose()
        .context("open the directory for deleted files")?;
    let mount_table = File::open("/proc/self/mountinfo").context("open the table of mounts")?;
    let root = enter_new_root(mounts).context("enter the shares")?;
    drop_privileges()?;

    // Saved state is checked against the shares' destinations. Their sources may differ from one start to the next.
    let destinations: Vec<_> = fixed.iter().map(|share| &share.destination).collect();
    let label = serde_json::to_string(&destinations).map_err(Error::invalid)?;
    let when_full = if drops_files_when_full { WhenFull::DropFile } else { WhenFull::Fail };
    let session = match saved_state {
        Some(state) => Session::restore(root, label, state, &postponed, when_full, copy_dir)
            .context("restore the open files")?,
        None => Session::new(root, label).context("open the shares")?,
    };
    let session = session.with_watches(uid, unwatched(&fixed), mount_table);
    // The empty line tells the sandbox that the server is ready.
    eprintln!();
    session.serve(&socket, &socket, Some(ControlSocket::new(control))).context("serve the guest")
}

/// The server holds a descriptor for each inode that the guest has cached.
fn raise_open_file_limit() -> Result<()> {
    let kernel_max = fs::read_to_string("/proc/sys/fs/nr_open").ok();
    let limit = kernel_max.and_then(|text| text.trim().parse::<u64>().ok()).map(|max| max.min(1 << 20));
    process::setrlimit(Resource::Nofile, Rlimit { current: limit, maximum: limit })
        .context("raise the file limit")
}

/// Returns the names of the shares that container tools add to every container. Watching them would gain nothing, and
/// would slow the start and the end of each sandbox.
fn unwatched(fixed: &[Share]) -> Vec<CString> {
    let is_usual = |share: &Share| {
        ["/etc/hosts", "/etc/hostname", "/etc/resolv.conf"]
            .iter()
            .any(|path| share.destination == Path::new(path))
    };
    let numbers = fixed.iter().enumerate().filter(|(_, share)| is_usual(share));
    numbers.filter_map(|(number, _)| CString::new(number.to_string()).ok()).collect()
}

/// Reads the first control message, which carries the saved state, if any, and the length of the JSON that follows.
fn receive_settings(control: &File) -> io::Result<(Settings, Option<File>)> {
    let Some((Kind::Start { settings_bytes }, saved_state)) = control::receive(control)? else {
        return Err(io::ErrorKind::UnexpectedEof.into());
    };
    let mut json = Vec::new();
    control.take(settings_bytes).read_to_end(&mut json)?;
    Ok((serde_json::from_slice(&json)?, saved_state))
}

/// Returns where each share is mounted in the server's root, which is under the share's number.
///
/// A share that makes a part of an earlier share read-only, as with `-v /p:/p -v /p/.git:/p/.git:ro`, is also
/// mounted over that part of the earlier share. Otherwise the guest could write to it through the earlier share.
fn mount_paths(shares: &[Share]) -> Vec<(PathBuf, &Share)> {
    let path_of = |number: usize| PathBuf::from(number.to_string());
    let mut paths: Vec<_> =
        shares.iter().enumerate().map(|(number, share)| (path_of(number), share)).collect();
    for (number, inner) in shares.iter().enumerate().filter(|(_, share)| share.readonly) {
        for (outer_number, outer) in shares[..number].iter().enumerate() {
            if let Ok(part) = inner.destination.strip_prefix(&outer.destination)
                && outer.source.join(part) == inner.source
            {
                paths.push((path_of(outer_number).join(part).components().collect(), inner));
            }
        }
    }
    paths
}

/// Returns a detached copy of the mount of the share's source, with the share's options. This blocks.
pub(super) fn clone_mount(share: &Share) -> io::Result<File> {
    let propagation =
        if share.follows_host { MountPropagationFlags::DOWNSTREAM } else { MountPropagationFlags::PRIVATE };
    let flags = if share.recursive { OpenTreeFlags::AT_RECURSIVE } else { OpenTreeFlags::empty() };
    clone_tree(share.open()?, flags, share.readonly, propagation).map(File::from)
}

/// Makes two detached mounts of `path`. A detached mount has no parent, so nothing outside `path` can be reached from them.
fn mount_copy_dir(path: &Path) -> io::Result<CopyDir> {
    let dir = File::open(path)?;
    let clone = |readonly| clone_tree(&dir, OpenTreeFlags::empty(), readonly, MountPropagationFlags::PRIVATE);
    Ok(CopyDir { writable: clone(false)?, readonly: clone(true)? })
}

/// Returns a detached mount of `source`, on which devices and setuid bits have no effect.
fn clone_tree(
    source: impl AsFd,
    flags: OpenTreeFlags,
    readonly: bool,
    propagation: MountPropagationFlags,
) -> io::Result<OwnedFd> {
    let flags = flags
        | OpenTreeFlags::OPEN_TREE_CLONE
        | OpenTreeFlags::OPEN_TREE_CLOEXEC
        | OpenTreeFlags::AT_EMPTY_PATH;
    let tree = mount::open_tree(source, c"", flags)?;
    let mut attributes = MountAttrFlags::MOUNT_ATTR_NODEV | MountAttrFlags::MOUNT_ATTR_NOSUID;
    attributes.set(MountAttrFlags::MOUNT_ATTR_RDONLY, readonly);
    set_mount_attributes(tree.as_fd(), [attributes, MountAttrFlags::empty()], propagation)?;
    Ok(tree)
}

/// Attaches the detached mount `tree` at `point`. A missing mount point is created through `writable`, which is
/// another path to the same place.
pub(super) fn attach_mount(tree: &File, point: &Path, writable: &Path) -> io::Result<()> {
    if !point.exists() {
        if tree.metadata()?.is_dir() { fs::create_dir(writable) } else { File::create(writable).map(drop) }?;
    }
    Ok(mount::move_mount(tree, c"", CWD, point, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?)
}

/// Makes a read-only tmpfs with `trees` in it the root, and returns that root. The working directory becomes
/// `/proc/self/fd`, through which the server reopens its files.
fn enter_new_root(trees: Vec<(PathBuf, File)>) -> io::Result<OwnedFd> {
    // A detached mount of this directory has no parent, so the rest of /proc cannot be reached from it.
    let descriptors = mount::open_tree(CWD, "/proc/self/fd", OpenTreeFlags::OPEN_TREE_CLONE)?;
    mount::mount("shares", "/proc", "tmpfs", MountFlags::empty(), c"mode=755")?;
    std::env::set_current_dir("/proc")?;
    for (name, tree) in &trees {
        attach_mount(tree, name, name)?;
    }
    process::pivot_root(".", ".")?;
    mount::unmount(".", UnmountFlags::DETACH)?;
    mount::mount_remount("/", MountFlags::BIND | MountFlags::RDONLY, "")?;
    process::fchdir(descriptors)?;
    Ok(rustix::fs::open("/", OFlags::PATH, Mode::empty())?)
}

fn drop_privileges() -> Result<()> {
    let allow = |names: Vec<&str>, args| json!({"names": names, "action": "SCMP_ACT_ALLOW", "args": args});
    let equals = |index: u32, value: i32| json!({"index": index, "op": "SCMP_CMP_EQ", "value": value});
    let fcntl = |command| allow(vec!["fcntl"], json!([equals(1, command)]));
    let mut rules = Vec::from(FCNTL_COMMANDS.map(fcntl));
    // The server makes sockets only to find out whether the host's sockets have servers.
    rules.push(allow(vec!["socket"], json!([equals(0, libc::AF_UNIX), equals(1, libc::SOCK_DGRAM)])));
    rules.push(allow(SYSCALLS.split_whitespace().collect(), json!([])));
    let profile = json!({"defaultAction": "SCMP_ACT_ERRNO", "syscalls": rules});
    let filter = spec::compile_seccomp(&serde_json::from_value(profile).map_err(Error::invalid)?)?;
    let drop = || {
        thread::set_name(c"smolder-files")?;
        thread::set_thread_groups(&[])?;
        // The server keeps its capabilities while it creates a file as the guest's user.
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
