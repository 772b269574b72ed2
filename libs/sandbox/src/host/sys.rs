//! System calls that need `unsafe` or change a thread's namespaces. Most of the code runs in a forked child.
//!
//! # The rule for forked children
//!
//! A child inherits the locks of the shim's other threads in whatever state they were, so it makes only plain
//! system calls: it does not allocate, lock or panic. That rules out `nix`'s `execve`, which allocates, and the C
//! library's `setuid` family, which signals the threads that the library believes to exist.
#![expect(unsafe_code)]

use std::ffi::{CString, OsStr};
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::ptr::null;

use nix::errno::Errno;
use nix::sched::{CloneFlags, unshare};
use nix::unistd::{dup2_stderr, dup2_stdin, dup2_stdout, pause};
use rustix::fs::{Mode, OFlags};
use rustix::mount::{MountAttrFlags, MountPropagationFlags};
use rustix::process::{Gid, Signal, Uid};
use rustix::thread::{self, LinkNameSpaceType, ThreadNameSpaceType};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

/// The requests of `linux/if_tun.h`.
mod tun {
    nix::ioctl_readwrite_bad!(set_interface, libc::TUNSETIFF, libc::ifreq);
    nix::ioctl_write_int!(set_persistent, b'T', 203);
    nix::ioctl_write_int!(set_owner, b'T', 204);
}

/// Registers `fd` with the runtime, so that a task can wait for it to become readable.
pub fn awaitable(fd: OwnedFd) -> io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: an owned descriptor stays open, and refers to the same file, for as long as it is held.
    Ok(unsafe { AsyncFd::register_with_interest(fd, Interest::READABLE) }?)
}

/// A child that has just been forked.
pub(super) struct Forked {
    pub pid: u32,
    pub pidfd: OwnedFd,
}

/// Forks a child that calls `child_main`, and exits with status 1 if that returns.
///
/// The child starts in `cgroup`, because moving a process there afterwards waits for an RCU grace period.
fn fork(cgroup: BorrowedFd, flags: CloneFlags, child_main: impl FnOnce()) -> io::Result<Forked> {
    const CLONE_INTO_CGROUP: u64 = 1 << 33;
    let mut pidfd: i32 = -1;
    // SAFETY: `clone_args` holds only integers, for which zero is valid.
    let mut arguments: libc::clone_args = unsafe { std::mem::zeroed() };
    arguments.flags = u64::from((flags.bits() | libc::CLONE_PIDFD).cast_unsigned()) | CLONE_INTO_CGROUP;
    arguments.pidfd = &raw mut pidfd as u64;
    arguments.exit_signal = libc::SIGCHLD.cast_unsigned().into();
    arguments.cgroup = cgroup.as_raw_fd().cast_unsigned().into();
    // SAFETY: the child shares no memory, keeps to the rule for forked children, and never returns from here.
    let pid = unsafe { libc::syscall(libc::SYS_clone3, &raw mut arguments, size_of_val(&arguments)) };
    match u32::try_from(pid) {
        Err(_) => Err(io::Error::last_os_error()),
        Ok(0) => {
            child_main();
            // SAFETY: `_exit` runs none of the shim's destructors or exit handlers.
            unsafe { libc::_exit(1) }
        }
        // SAFETY: `clone3` has stored a new descriptor in `pidfd`, which nothing else owns.
        Ok(pid) => Ok(Forked { pid, pidfd: unsafe { OwnedFd::from_raw_fd(pidfd) } }),
    }
}

/// What a child of [`fork_program`] sets up and executes.
pub(super) struct Exec<'a> {
    pub argv: &'a [&'a OsStr],
    pub streams: [BorrowedFd<'a>; 3],
    /// The pidfd of the process whose network namespace the child joins.
    pub network_of: BorrowedFd<'a>,
    pub oom_score_adj: i32,
    pub has_huge_pages: bool,
}

/// Forks a child that executes a program with no environment, or else writes its errno to `error_pipe`.
pub(super) fn fork_program(cgroup: BorrowedFd, exec: &Exec, error_pipe: BorrowedFd) -> io::Result<Forked> {
    // Everything that allocates is done before the fork.
    let arguments =
        exec.argv.iter().map(|argument| CString::new(argument.as_bytes())).collect::<Result<Vec<_>, _>>()?;
    let argv: Vec<_> = arguments.iter().map(|argument| argument.as_ptr()).chain([null()]).collect();
    let oom_score_adj = exec.oom_score_adj.to_string();

    let set_up_and_execute = || -> io::Result<()> {
        thread::move_into_thread_name_spaces(exec.network_of, ThreadNameSpaceType::NETWORK)?;
        let file = rustix::fs::open(c"/proc/self/oom_score_adj", OFlags::WRONLY, Mode::empty())?;
        rustix::io::write(file, oom_score_adj.as_bytes())?;
        if !exec.has_huge_pages {
            thread::disable_transparent_huge_pages(true)?;
        }
        // The shim's own descriptors 0, 1 and 2 are open, so no stream is overwritten before it is duplicated.
        let [stdin, stdout, stderr] = exec.streams;
        dup2_stdin(stdin)?;
        dup2_stdout(stdout)?;
        dup2_stderr(stderr)?;
        // SAFETY: both lists end with a null pointer, and `arguments` keeps the strings alive.
        unsafe { libc::execve(argv[0], argv.as_ptr(), [null()].as_ptr()) };
        Err(io::Error::last_os_error())
    };
    fork(cgroup, CloneFlags::empty(), || {
        let errno = set_up_and_execute().err().and_then(|error| error.raw_os_error()).unwrap_or(libc::EIO);
        let _ = rustix::io::write(error_pipe, &errno.to_ne_bytes());
    })
}

/// Forks a child that only waits to be killed. The child runs as `uid` with `root` as its root directory, in the
/// namespace `network` or else in a new network namespace.
pub(super) fn fork_placeholder(
    cgroup: BorrowedFd,
    network: Option<BorrowedFd>,
    root: BorrowedFd,
    uid: u32,
) -> io::Result<Forked> {
    let flags = if network.is_some() { CloneFlags::empty() } else { CloneFlags::CLONE_NEWNET };
    fork(cgroup, flags, || {
        if confine_placeholder(network, root, uid).is_ok() {
            wait_until_killed();
        }
    })
}

fn confine_placeholder(network: Option<BorrowedFd>, root: BorrowedFd, uid: u32) -> rustix::io::Result<()> {
    if let Some(network) = network {
        thread::move_into_link_name_space(network, Some(LinkNameSpaceType::Network))?;
    }
    rustix::process::fchdir(root)?;
    rustix::process::chroot(c".")?;
    thread::set_name(c"smolder-task")?;
    thread::set_thread_groups(&[])?;
    thread::set_thread_gid(Gid::from_raw_unchecked(uid))?;
    thread::set_thread_uid(Uid::from_raw_unchecked(uid))?;
    // A change of user clears the parent-death signal, so the signal is set last.
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL))
}

/// Blocks every signal, closes every descriptor, and sleeps.
fn wait_until_killed() -> ! {
    // The C library's `sigprocmask`, which `nix` calls, would leave the library's own signals unblocked.
    // SAFETY: the mask is eight bytes long, as the last argument states.
    unsafe { libc::syscall(libc::SYS_rt_sigprocmask, libc::SIG_SETMASK, &u64::MAX, 0, 8) };
    // SAFETY: this function never returns, so no descriptor is used after it is closed.
    unsafe { libc::syscall(libc::SYS_close_range, 0, u32::MAX, 0) };
    loop {
        pause();
    }
}

/// Makes `command` start with `fds` as its descriptors 3, 4 and 5.
pub fn pass_from_3(command: &mut tokio::process::Command, fds: [OwnedFd; 3]) -> io::Result<()> {
    // The copies are numbered from 6, so that no `dup2` below overwrites one of them.
    let [first, second, third] = fds.map(|fd| rustix::io::fcntl_dupfd_cloexec(fd, 6));
    let copies = [first?, second?, third?];
    let renumber = move || {
        for (target, fd) in (3..).zip(&copies) {
            // `nix`'s `dup2_raw` does not report a failure.
            // SAFETY: the exec that follows would have closed whatever had the target's number.
            Errno::result(unsafe { libc::dup2(fd.as_raw_fd(), target) })?;
        }
        Ok(())
    };
    // SAFETY: the closure keeps to the rule for forked children.
    unsafe { command.pre_exec(renumber) };
    Ok(())
}

/// Creates a tap in this thread's network namespace, which is removed when the file is closed.
///
/// Reads and writes carry bare Ethernet frames, without a packet-information or virtio header.
pub fn open_tap(name: &str) -> io::Result<File> {
    let tap = File::options().read(true).write(true).open("/dev/net/tun")?;
    // SAFETY: zero is valid for every member of `ifreq`.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    for (slot, byte) in request.ifr_name.iter_mut().zip(name.bytes().take(libc::IFNAMSIZ - 1)) {
        *slot = byte.cast_signed();
    }
    request.ifr_ifru.ifru_flags = (libc::IFF_TAP | libc::IFF_NO_PI).try_into().expect("the flags fit");
    // SAFETY: the request reads and writes one `ifreq`.
    unsafe { tun::set_interface(tap.as_raw_fd(), &raw mut request) }?;
    Ok(tap)
}

/// Creates a persistent tap in this thread's network namespace, which the user `uid` may open.
pub fn create_tap(name: &str, uid: u32) -> io::Result<()> {
    let tap = open_tap(name)?;
    // SAFETY: both requests take an integer, and access no memory.
    unsafe {
        tun::set_owner(tap.as_raw_fd(), uid.into())?;
        tun::set_persistent(tap.as_raw_fd(), 1)?;
    }
    Ok(())
}

/// Returns the number of rules in a table of the older iptables. `level` is the protocol of `socket`, IPv4 or IPv6.
pub fn count_iptables_rules(socket: BorrowedFd, level: i32, table: &str) -> io::Result<u32> {
    const IPT_SO_GET_INFO: i32 = 64;
    /// The kernel's `struct ipt_getinfo`.
    #[derive(Default)]
    #[repr(C)]
    struct TableInfo {
        name: [u8; 32],
        chains: u32,
        chain_offsets: [u32; 10],
        entries: u32,
        bytes: u32,
    }
    let mut info = TableInfo::default();
    info.name.iter_mut().take(31).zip(table.bytes()).for_each(|(slot, byte)| *slot = byte);
    let mut length = size_of::<TableInfo>().try_into().expect("the structure is small");
    // SAFETY: the call reads and writes one `ipt_getinfo` of the stated length.
    Errno::result(unsafe {
        libc::getsockopt(socket.as_raw_fd(), level, IPT_SO_GET_INFO, (&raw mut info).cast(), &raw mut length)
    })?;
    // Each built-in chain has an entry for its policy, and one more entry ends the table.
    Ok(info.entries.saturating_sub(info.chains.count_ones() + 1))
}

/// Moves this thread into a new mount namespace, which receives the host's later mounts and propagates none back.
pub fn new_mount_namespace() -> io::Result<()> {
    unshare(CloneFlags::CLONE_NEWNS)?;
    Ok(rustix::mount::mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?)
}

/// Moves this thread into a mount namespace, and to that namespace's root. The thread must not be a pooled one.
pub fn enter_mount_namespace(namespace: BorrowedFd) -> io::Result<()> {
    // The kernel refuses `setns` while the thread shares its root and working directory with other threads.
    unshare(CloneFlags::CLONE_FS)?;
    Ok(thread::move_into_link_name_space(namespace, Some(LinkNameSpaceType::Mount))?)
}

/// Sets and clears attributes, and sets the propagation, of the mount `tree` and every mount beneath it.
pub fn set_mount_attributes(
    tree: BorrowedFd,
    [set, clear]: [MountAttrFlags; 2],
    propagation: MountPropagationFlags,
) -> io::Result<()> {
    let attributes = libc::mount_attr {
        attr_set: set.bits().into(),
        attr_clr: clear.bits().into(),
        propagation: propagation.bits().into(),
        userns_fd: 0,
    };
    let flags = libc::AT_EMPTY_PATH | libc::AT_RECURSIVE;
    let size = size_of_val(&attributes);
    // SAFETY: the call reads the empty path, and one `mount_attr` of the stated size.
    Errno::result(unsafe {
        libc::syscall(libc::SYS_mount_setattr, tree.as_raw_fd(), c"".as_ptr(), flags, &attributes, size)
    })?;
    Ok(())
}
