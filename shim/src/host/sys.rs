//! The shim's `unsafe`. It is mostly code that runs in a forked child.
//!
//! The shim has other threads, whose locks the child inherits held. So a child makes only plain
//! system calls: it does not allocate, lock or panic.
#![expect(unsafe_code)]

use std::ffi::CString;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::ptr::null;

use rustix::fs::{Mode, OFlags};
use rustix::mount::{MountAttrFlags, MountPropagationFlags};
use rustix::process::{Gid, Signal, Uid};
use rustix::thread::{self, LinkNameSpaceType, ThreadNameSpaceType};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::Program;

/// Lets a task wait for `fd` to become readable.
pub fn awaitable(fd: OwnedFd) -> io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: an owned descriptor stays open and the same for as long as it is held.
    Ok(unsafe { AsyncFd::register_with_interest(fd, Interest::READABLE) }?)
}

/// Forks straight into `cgroup`. To move a process there would wait for a grace period of the kernel's.
fn fork(cgroup: BorrowedFd, flags: i32, child: impl FnOnce()) -> io::Result<(u32, OwnedFd)> {
    const INTO_CGROUP: u64 = 1 << 33;
    let mut pidfd: i32 = -1;
    // SAFETY: the structure holds only integers.
    let mut arguments: libc::clone_args = unsafe { std::mem::zeroed() };
    arguments.flags = u64::from((flags | libc::CLONE_PIDFD).cast_unsigned()) | INTO_CGROUP;
    arguments.pidfd = &raw mut pidfd as u64;
    arguments.exit_signal = libc::SIGCHLD.cast_unsigned().into();
    arguments.cgroup = cgroup.as_raw_fd().cast_unsigned().into();
    // SAFETY: no memory is shared, and the child keeps to this module's rule and never returns.
    let pid = unsafe { libc::syscall(libc::SYS_clone3, &raw mut arguments, size_of_val(&arguments)) };
    match u32::try_from(pid) {
        Err(_) => Err(io::Error::last_os_error()),
        Ok(0) => {
            child();
            // SAFETY: it runs no code of the shim's.
            unsafe { libc::_exit(1) }
        }
        // SAFETY: the kernel has stored a new descriptor there.
        Ok(pid) => Ok((pid, unsafe { OwnedFd::from_raw_fd(pidfd) })),
    }
}

/// Runs `program` with no environment. If it cannot, the child writes the error's number to `failure`.
pub fn fork_program(
    program: &Program,
    anchor: BorrowedFd,
    oom_score_adj: i32,
    failure: BorrowedFd,
) -> io::Result<(u32, OwnedFd)> {
    let words = program.argv.iter().map(|word| CString::new(word.as_bytes()));
    let (words, score) = (words.collect::<Result<Vec<_>, _>>()?, oom_score_adj.to_string());
    let argv: Vec<_> = words.iter().map(|word| word.as_ptr()).chain([null()]).collect();
    let run = || -> io::Result<()> {
        thread::move_into_thread_name_spaces(anchor, ThreadNameSpaceType::NETWORK)?;
        let file = rustix::fs::open(c"/proc/self/oom_score_adj", OFlags::WRONLY, Mode::empty())?;
        rustix::io::write(file, score.as_bytes())?;
        if !program.has_huge_pages {
            thread::disable_transparent_huge_pages(true)?;
        }
        // SAFETY: the shim's own 0, 1 and 2 are open, so none of these is one of them. Both lists end in null.
        unsafe {
            (0..).zip(program.streams).try_for_each(|(to, fd)| checked(libc::dup2(fd.as_raw_fd(), to)))?;
            checked(libc::execve(argv[0], argv.as_ptr(), [null()].as_ptr()))
        }
    };
    fork(program.cgroup.open()?.as_fd(), 0, || {
        let number = run().err().and_then(|error| error.raw_os_error()).unwrap_or(libc::EIO);
        let _ = rustix::io::write(failure, &number.to_ne_bytes());
    })
}

/// Forks a process that waits to be killed: in `cgroup`, in `network` or a new such namespace, under `root`.
pub fn fork_idler(
    cgroup: BorrowedFd,
    network: Option<BorrowedFd>,
    root: BorrowedFd,
    uid: u32,
) -> io::Result<(u32, OwnedFd)> {
    fork(cgroup, if network.is_some() { 0 } else { libc::CLONE_NEWNET }, || idle(network, root, uid))
}

fn idle(network: Option<BorrowedFd>, root: BorrowedFd, uid: u32) {
    let confine = || {
        if let Some(network) = network {
            thread::move_into_link_name_space(network, Some(LinkNameSpaceType::Network))?;
        }
        rustix::process::fchdir(root)?;
        rustix::process::chroot(c".")?;
        thread::set_name(c"smolder-task")?;
        thread::set_thread_groups(&[])?;
        thread::set_thread_gid(Gid::from_raw_unchecked(uid))?;
        thread::set_thread_uid(Uid::from_raw_unchecked(uid))?;
        rustix::process::set_parent_process_death_signal(Some(Signal::KILL))
    };
    // SAFETY: the mask is eight bytes, as stated, and nothing here uses a descriptor after the close.
    unsafe {
        if confine().is_ok() {
            libc::syscall(libc::SYS_rt_sigprocmask, libc::SIG_SETMASK, &u64::MAX, 0, 8);
            libc::syscall(libc::SYS_close_range, 0, u32::MAX, 0);
            loop {
                libc::syscall(libc::SYS_pause);
            }
        }
    }
}

/// Gives a command these descriptors as its 3, 4 and 5.
pub fn pass_from_3(command: &mut tokio::process::Command, fds: [OwnedFd; 3]) -> io::Result<()> {
    let [a, b, c] = fds.map(|fd| rustix::io::fcntl_dupfd_cloexec(fd, 6));
    let clear_of_them = [a?, b?, c?];
    let pass = move || {
        // SAFETY: whatever had these numbers would have been closed by the exec that follows.
        (3..).zip(&clear_of_them).try_for_each(|(to, fd)| checked(unsafe { libc::dup2(fd.as_raw_fd(), to) }))
    };
    // SAFETY: the closure keeps to this module's rule.
    unsafe { command.pre_exec(pass) };
    Ok(())
}

fn checked(result: impl Into<i64>) -> io::Result<()> {
    if result.into() < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// Makes a tap in this thread's network namespace, which goes when it is closed. Its frames are plain.
pub fn open_tap(name: &str) -> io::Result<File> {
    let tun = File::options().read(true).write(true).open("/dev/net/tun")?;
    // SAFETY: zeros are valid for every member.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    request.ifr_name.iter_mut().zip(name.bytes().take(15)).for_each(|(to, byte)| *to = byte.cast_signed());
    request.ifr_ifru.ifru_flags = (libc::IFF_TAP | libc::IFF_NO_PI).try_into().expect("it fits");
    // SAFETY: it reads and writes one `ifreq`.
    checked(unsafe { libc::ioctl(tun.as_raw_fd(), libc::TUNSETIFF, &raw mut request) })?;
    Ok(tun)
}

/// Makes one that stays, and that `uid` may open.
pub fn create_tap(name: &str, uid: u32) -> io::Result<()> {
    let tun = open_tap(name)?;
    // SAFETY: both requests take a number.
    unsafe {
        checked(libc::ioctl(tun.as_raw_fd(), libc::TUNSETOWNER, libc::c_ulong::from(uid)))?;
        checked(libc::ioctl(tun.as_raw_fd(), libc::TUNSETPERSIST, 1_u64))
    }
}

/// The host's later mounts still reach it, and none of its own reach the host.
pub fn new_mount_namespace() -> io::Result<()> {
    // SAFETY: it touches no memory and no descriptor.
    checked(unsafe { libc::unshare(libc::CLONE_NEWNS) })?;
    Ok(rustix::mount::mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?)
}

/// For a thread of its own, which then has that namespace's root.
pub fn enter_mount_namespace(namespace: BorrowedFd) -> io::Result<()> {
    // SAFETY: it touches no memory and no descriptor.
    checked(unsafe { libc::unshare(libc::CLONE_FS) })?;
    Ok(thread::move_into_link_name_space(namespace, Some(LinkNameSpaceType::Mount))?)
}

/// On `tree` and every mount beneath it.
pub fn set_mount_attributes(
    tree: BorrowedFd,
    [set, clear]: [MountAttrFlags; 2],
    propagation: MountPropagationFlags,
) -> io::Result<()> {
    let attributes: [u64; 4] = [set.bits().into(), clear.bits().into(), propagation.bits().into(), 0];
    let flags = libc::AT_EMPTY_PATH | libc::AT_RECURSIVE;
    // SAFETY: it reads one `mount_attr`, which is these four numbers.
    checked(unsafe {
        libc::syscall(libc::SYS_mount_setattr, tree.as_raw_fd(), c"".as_ptr(), flags, &attributes, 32)
    })
}
