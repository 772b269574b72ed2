//! The system calls that rustix has no safe form of. All of the agent's `unsafe` is here.
#![expect(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::ffi::{CStr, CString, c_long};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};
use rustix::process::Pid;

/// Clears what is freed. Commands, input and output all pass through the agent's heap, and must not
/// linger there for a baked template to hand on.
pub struct Zeroing;

// SAFETY: it is the system's allocator, and writes only to a block that the caller still owns.
unsafe impl GlobalAlloc for Zeroing {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: as above. Unlike `write_bytes`, this is not optimized away before a free.
        unsafe {
            libc::explicit_bzero(block.cast(), layout.size());
            System.dealloc(block, layout);
        }
    }
}

fn checked(result: impl Into<c_long>) -> io::Result<c_long> {
    match result.into() {
        -1 => Err(io::Error::last_os_error()),
        value => Ok(value),
    }
}

fn narrow<T: TryFrom<U>, U>(value: U) -> io::Result<T> {
    T::try_from(value).or(Err(io::ErrorKind::InvalidInput.into()))
}

/// Forks straight into `cgroup` and the new `namespaces`. The parent gets the child's PID and pidfd.
pub fn fork(cgroup: BorrowedFd, namespaces: i32) -> io::Result<Option<(Pid, OwnedFd)>> {
    const INTO_CGROUP: u64 = 1 << 33;
    let mut pidfd: i32 = -1;
    // SAFETY: the structure holds only integers.
    let mut arguments: libc::clone_args = unsafe { std::mem::zeroed() };
    arguments.flags = narrow::<u64, _>(namespaces | libc::CLONE_PIDFD)? | INTO_CGROUP;
    arguments.pidfd = &raw mut pidfd as u64;
    arguments.exit_signal = narrow(libc::SIGCHLD)?;
    arguments.cgroup = narrow(cgroup.as_raw_fd())?;
    // SAFETY: no memory is shared, and the agent has one thread, so the child inherits no held lock.
    let pid =
        checked(unsafe { libc::syscall(libc::SYS_clone3, &raw mut arguments, size_of_val(&arguments)) })?;
    // SAFETY: in the parent, the kernel has stored a new descriptor there.
    Ok(Pid::from_raw(narrow(pid)?).map(|pid| (pid, unsafe { OwnedFd::from_raw_fd(pidfd) })))
}

/// For a forked child, which never returns to the owners of these descriptors.
pub fn close_all_but(kept: BorrowedFd) -> io::Result<()> {
    let kept: u32 = narrow(kept.as_raw_fd())?;
    for (first, last) in
        [(3, kept - 1), (kept + 1, u32::MAX)].into_iter().filter(|(first, last)| first <= last)
    {
        // SAFETY: see above.
        checked(unsafe { libc::syscall(libc::SYS_close_range, first, last, 0) })?;
    }
    Ok(())
}

pub fn exit_now(status: i32) -> ! {
    // SAFETY: it has no preconditions.
    unsafe { libc::_exit(status) }
}

/// Rust ignores SIGPIPE, and a program would inherit that.
pub fn restore_sigpipe() {
    // SAFETY: the default disposition runs no code of ours.
    unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
}

pub fn execute(path: &CString, args: &[CString], env: &[CString]) -> io::Error {
    let pointers = |strings: &[CString]| -> Vec<_> {
        strings.iter().map(|string| string.as_ptr()).chain([std::ptr::null()]).collect()
    };
    let (args, env) = (pointers(args), pointers(env));
    // SAFETY: both lists end in a null pointer, and their strings outlive the call.
    unsafe { libc::execve(path.as_ptr(), args.as_ptr(), env.as_ptr()) };
    io::Error::last_os_error()
}

/// Takes any number, since real-time signals have no names.
pub fn kill(pid: Pid, signal: i32) -> io::Result<()> {
    // SAFETY: it touches no memory.
    checked(unsafe { libc::kill(pid.as_raw_pid(), signal) }).map(drop)
}

pub fn set_rlimit(resource: u32, soft: u64, hard: u64) -> io::Result<()> {
    // SAFETY: it reads one `rlimit`.
    checked(unsafe { libc::setrlimit(resource, &libc::rlimit { rlim_cur: soft, rlim_max: hard }) }).map(drop)
}

/// Mixes `seed` into the kernel's pool and rekeys the generator from it at once.
pub fn reseed(random: BorrowedFd, seed: [u8; 32]) -> io::Result<()> {
    const ADD_ENTROPY: libc::Ioctl = 0x4008_5203;
    const RESEED: libc::Ioctl = 0x5207;
    #[repr(C)]
    struct Entropy(i32, i32, [u8; 32]);

    // SAFETY: it reads a count of bits, a count of bytes, and that many bytes.
    checked(unsafe { libc::ioctl(random.as_raw_fd(), ADD_ENTROPY, &Entropy(256, 32, seed)) })?;
    // SAFETY: it takes no argument.
    checked(unsafe { libc::ioctl(random.as_raw_fd(), RESEED) }).map(drop)
}

pub fn set_frozen(filesystem: BorrowedFd, frozen: bool) -> io::Result<()> {
    const FREEZE: libc::Ioctl = 0xc004_5877;
    const THAW: libc::Ioctl = 0xc004_5878;
    // SAFETY: neither uses its argument.
    checked(unsafe { libc::ioctl(filesystem.as_raw_fd(), if frozen { FREEZE } else { THAW }, 0) }).map(drop)
}

pub fn resize_ext4(filesystem: BorrowedFd, blocks: u64) -> io::Result<()> {
    const RESIZE: libc::Ioctl = 0x4008_6610;
    // SAFETY: it reads one number of this size.
    checked(unsafe { libc::ioctl(filesystem.as_raw_fd(), RESIZE, &raw const blocks) }).map(drop)
}

pub fn swap_on(device: &CStr) -> io::Result<()> {
    // SAFETY: it reads one string.
    checked(unsafe { libc::swapon(device.as_ptr(), 0) }).map(drop)
}

/// Whether the kernel calls eBPF security hooks. It attaches them even if it does not.
pub fn calls_security_hooks() -> bool {
    const LIST_MODULES: c_long = 461;
    const BPF: u64 = 109;
    let (mut modules, mut room) = ([0_u64; 32], 256_u64);
    // SAFETY: it writes no more bytes than there is said to be room for, and then their count.
    unsafe { libc::syscall(LIST_MODULES, modules.as_mut_ptr(), &raw mut room, 0) };
    modules.contains(&BPF)
}

pub fn kernel_log() -> io::Result<Vec<u8>> {
    const READ_ALL: i32 = 3;
    let mut log = vec![0; 256 << 10];
    // SAFETY: it writes no more than the length that it is given.
    let length = checked(unsafe { libc::klogctl(READ_ALL, log.as_mut_ptr().cast(), narrow(log.len())?) })?;
    log.truncate(narrow(length)?);
    Ok(log)
}

pub fn connect_to_host(port: u32) -> io::Result<OwnedFd> {
    let socket = socket_with(AddressFamily::VSOCK, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
    let address = libc::sockaddr_vm {
        svm_family: narrow(libc::AF_VSOCK)?,
        svm_reserved1: 0,
        svm_port: port,
        svm_cid: libc::VMADDR_CID_HOST,
        svm_zero: [0; 4],
    };
    let length = narrow(size_of_val(&address))?;
    // SAFETY: the length is the address's own.
    checked(unsafe { libc::connect(socket.as_raw_fd(), (&raw const address).cast(), length) })?;
    Ok(socket)
}

pub fn new_network_namespace() -> io::Result<()> {
    // SAFETY: it touches no memory and no descriptor.
    checked(unsafe { libc::unshare(libc::CLONE_NEWNET) }).map(drop)
}
