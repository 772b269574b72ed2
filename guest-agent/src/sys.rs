//! Thin wrappers for system calls, and all of the agent's `unsafe` code.
//!
//! A call goes through `libc` only if neither nix nor rustix offers it.
#![expect(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::ffi::{CStr, CString, c_long};
use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use nix::errno::Errno;
use nix::sched::CloneFlags;
use nix::sys::signal::{SigHandler, Signal};
use nix::sys::socket::{AddressFamily, SockFlag, SockType, VsockAddr};
use rustix::net::SocketFlags;
use rustix::process::Pid;
use smolder_proto::Scheduler;

/// The system's allocator, but it zeroes each block that is freed.
///
/// Commands, input and output all pass through the agent's heap, and must not remain there for the clones
/// of a baked checkpoint to find.
pub struct ZeroingAllocator;

// SAFETY: the system's allocator does the work, and the only write is to a block that the caller still owns.
unsafe impl GlobalAlloc for ZeroingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: `System` has the same contract as this method.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller guarantees that `block` came from `alloc` with this layout.
        unsafe {
            // The compiler would remove a `write_bytes` that comes right before a free.
            libc::explicit_bzero(block.cast(), layout.size());
            System.dealloc(block, layout);
        }
    }
}

/// Converts between integer types, and fails if the value does not fit.
fn convert<T: TryFrom<U>, U>(value: U) -> io::Result<T> {
    T::try_from(value).or(Err(io::ErrorKind::InvalidInput.into()))
}

/// A child process of the agent.
pub struct Child {
    pub pid: Pid,
    pub pidfd: OwnedFd,
}

/// Forks straight into `cgroup` and into new `namespaces`. Returns the child in the parent, and `None` in
/// the child.
pub fn fork(cgroup: BorrowedFd, namespaces: CloneFlags) -> io::Result<Option<Child>> {
    const CLONE_INTO_CGROUP: u64 = 1 << 33;
    let mut pidfd: i32 = -1;
    // SAFETY: the structure holds only integers, for which zero is valid.
    let mut args: libc::clone_args = unsafe { std::mem::zeroed() };
    args.flags = convert::<u64, _>(namespaces.bits() | libc::CLONE_PIDFD)? | CLONE_INTO_CGROUP;
    args.pidfd = &raw mut pidfd as u64;
    args.exit_signal = convert(libc::SIGCHLD)?;
    args.cgroup = convert(cgroup.as_raw_fd())?;
    // SAFETY: no memory is shared, and the agent has one thread, so the child inherits no held lock.
    let pid = Errno::result(unsafe { libc::syscall(libc::SYS_clone3, &raw mut args, size_of_val(&args)) })?;
    let Some(pid) = Pid::from_raw(convert(pid)?) else { return Ok(None) };
    // SAFETY: in the parent, the kernel has stored a new descriptor in `pidfd`.
    Ok(Some(Child { pid, pidfd: unsafe { OwnedFd::from_raw_fd(pidfd) } }))
}

/// Closes every descriptor but the standard streams and `kept`.
///
/// Only a forked child may call this, and it must never return to the code that owns those descriptors.
pub fn close_all_except(mut kept: Vec<RawFd>) -> io::Result<()> {
    kept.sort_unstable();
    let kept = kept.into_iter().map(RawFd::cast_unsigned);
    let firsts = [3].into_iter().chain(kept.clone().map(|fd| fd + 1));
    for (first, last) in firsts.zip(kept.map(|fd| fd - 1).chain([u32::MAX])) {
        if first <= last {
            // SAFETY: the child exits or execs without using or dropping the closed descriptors.
            Errno::result(unsafe { libc::syscall(libc::SYS_close_range, first, last, 0) })?;
        }
    }
    Ok(())
}

/// Ends a forked child without running destructors or exit handlers.
pub fn exit_immediately(status: i32) -> ! {
    // SAFETY: `_exit` has no preconditions.
    unsafe { libc::_exit(status) }
}

/// Restores the default action of SIGPIPE. Rust ignores the signal, and a program would inherit that.
pub fn restore_sigpipe() {
    // SAFETY: the default action runs no handler. The call fails only for an invalid signal.
    let _ = unsafe { nix::sys::signal::signal(Signal::SIGPIPE, SigHandler::SigDfl) };
}

/// Undoes [`restore_sigpipe`], for a child that runs no program.
pub fn ignore_sigpipe() {
    // SAFETY: an ignored signal runs no handler. The call fails only for an invalid signal.
    let _ = unsafe { nix::sys::signal::signal(Signal::SIGPIPE, SigHandler::SigIgn) };
}

/// Sends a signal by its number. The `Signal` type of nix cannot name the real-time signals.
pub fn kill(pid: Pid, signal: i32) -> io::Result<()> {
    // SAFETY: `kill` touches no memory.
    Errno::result(unsafe { libc::kill(pid.as_raw_pid(), signal) })?;
    Ok(())
}

/// Sets the calling thread's scheduling policy and its parameters.
pub fn set_scheduler(scheduler: &Scheduler) -> io::Result<()> {
    let attributes = libc::sched_attr {
        size: convert(size_of::<libc::sched_attr>())?,
        sched_policy: scheduler.policy,
        sched_flags: scheduler.flags,
        sched_nice: scheduler.nice,
        sched_priority: scheduler.priority,
        sched_runtime: scheduler.runtime,
        sched_deadline: scheduler.deadline,
        sched_period: scheduler.period,
    };
    // SAFETY: the kernel reads `size` bytes of the structure.
    Errno::result(unsafe { libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0) })?;
    Ok(())
}

/// Sets the calling thread's I/O class and priority.
pub fn set_io_priority(priority: u32) -> io::Result<()> {
    const IOPRIO_WHO_PROCESS: c_long = 1;
    // SAFETY: the call touches no memory.
    Errno::result(unsafe { libc::syscall(libc::SYS_ioprio_set, IOPRIO_WHO_PROCESS, 0, priority) })?;
    Ok(())
}

/// Has `uname` report a 32-bit machine to the calling process and its children.
pub fn set_32_bit_personality() -> io::Result<()> {
    const PER_LINUX32: libc::c_ulong = 8;
    // SAFETY: the call touches no memory.
    Errno::result(unsafe { libc::personality(PER_LINUX32) })?;
    Ok(())
}

mod ioctl {
    use nix::{ioctl_none, ioctl_readwrite, ioctl_write_ptr, ioctl_write_ptr_bad, request_code_write};

    /// The kernel's `struct rand_pool_info`, with a buffer of 32 bytes.
    #[repr(C)]
    pub struct RandPoolInfo {
        pub entropy_bits: i32,
        pub buffer_bytes: i32,
        pub buffer: [u8; 32],
    }

    /// The kernel's `struct blkpg_partition`.
    #[repr(C)]
    pub struct Partition {
        pub start: u64,
        pub length: u64,
        pub number: i32,
        pub names: [u8; 128],
    }

    /// The kernel's `struct blkpg_ioctl_arg`.
    #[repr(C)]
    pub struct PartitionRequest {
        pub operation: i32,
        pub flags: i32,
        pub length: i32,
        pub partition: *const Partition,
    }

    ioctl_write_ptr_bad!(blkpg, nix::request_code_none!(0x12, 105), PartitionRequest);
    // The request code counts only the two integers before the buffer.
    ioctl_write_ptr_bad!(rndaddentropy, request_code_write!(b'R', 3, size_of::<[i32; 2]>()), RandPoolInfo);
    ioctl_none!(rndreseedcrng, b'R', 7);
    ioctl_readwrite!(fifreeze, b'X', 119, i32);
    ioctl_readwrite!(fithaw, b'X', 120, i32);
    ioctl_write_ptr!(ext4_ioc_resize_fs, b'f', 16, u64);
}

/// Mixes `seed` into the kernel's entropy pool, and rekeys the random number generator at once.
pub fn reseed(random: BorrowedFd, seed: [u8; 32]) -> io::Result<()> {
    let entropy = ioctl::RandPoolInfo { entropy_bits: 256, buffer_bytes: 32, buffer: seed };
    // SAFETY: the kernel reads the two integers and then `buffer_bytes` bytes.
    unsafe { ioctl::rndaddentropy(random.as_raw_fd(), &entropy) }?;
    // SAFETY: the request takes no argument.
    unsafe { ioctl::rndreseedcrng(random.as_raw_fd()) }?;
    Ok(())
}

/// Writes a filesystem out, and blocks further writes to it. Fails with `EBUSY` if it is already frozen.
pub fn freeze_filesystem(root: BorrowedFd) -> io::Result<()> {
    // SAFETY: the kernel ignores the argument.
    unsafe { ioctl::fifreeze(root.as_raw_fd(), std::ptr::null_mut()) }?;
    Ok(())
}

/// Undoes [`freeze_filesystem`].
pub fn thaw_filesystem(root: BorrowedFd) -> io::Result<()> {
    // SAFETY: the kernel ignores the argument.
    unsafe { ioctl::fithaw(root.as_raw_fd(), std::ptr::null_mut()) }?;
    Ok(())
}

/// Grows a mounted ext4 filesystem to `blocks` blocks.
pub fn resize_ext4(root: BorrowedFd, blocks: u64) -> io::Result<()> {
    // SAFETY: the kernel reads one `u64`.
    unsafe { ioctl::ext4_ioc_resize_fs(root.as_raw_fd(), &blocks) }?;
    Ok(())
}

/// Starts to swap to `device`.
pub fn swapon(device: &CStr, priority: Option<i32>) -> io::Result<()> {
    const SWAP_FLAG_PREFER: i32 = 0x8000;
    let flags = priority.map_or(0, |priority| SWAP_FLAG_PREFER | priority);
    // SAFETY: the kernel reads one C string.
    Errno::result(unsafe { libc::swapon(device.as_ptr(), flags) })?;
    Ok(())
}

/// Stops swapping to `device`.
pub fn swapoff(device: &CStr) -> io::Result<()> {
    // SAFETY: the kernel reads one C string.
    Errno::result(unsafe { libc::swapoff(device.as_ptr()) })?;
    Ok(())
}

/// Gives `disk` a partition with this number over `range`, or removes that partition for `None`. Nothing is written
/// to the disk.
pub fn set_partition(disk: BorrowedFd, number: u8, range: Option<Range<u64>>) -> io::Result<()> {
    const BLKPG_ADD_PARTITION: i32 = 1;
    const BLKPG_DEL_PARTITION: i32 = 2;
    let operation = if range.is_some() { BLKPG_ADD_PARTITION } else { BLKPG_DEL_PARTITION };
    let Range { start, end } = range.unwrap_or_default();
    let partition = ioctl::Partition { start, length: end - start, number: number.into(), names: [0; _] };
    let request = ioctl::PartitionRequest {
        operation,
        flags: 0,
        length: convert(size_of_val(&partition))?,
        partition: &partition,
    };
    // SAFETY: the kernel reads the request, and the partition that it points to.
    unsafe { ioctl::blkpg(disk.as_raw_fd(), &request) }?;
    Ok(())
}

/// Returns whether the BPF security module is active. If it is not, the kernel still attaches LSM programs,
/// but never runs them.
pub fn is_bpf_lsm_active() -> bool {
    const SYS_LSM_LIST_MODULES: c_long = 461;
    const LSM_ID_BPF: u64 = 109;
    let mut modules = [0_u64; 32];
    let mut size = size_of_val(&modules);
    // SAFETY: the kernel writes at most `size` bytes to `modules`, and then stores their count in `size`.
    unsafe { libc::syscall(SYS_LSM_LIST_MODULES, modules.as_mut_ptr(), &raw mut size, 0) };
    modules.contains(&LSM_ID_BPF)
}

/// Returns the last 256 KiB of the kernel's log.
pub fn read_kernel_log() -> io::Result<Vec<u8>> {
    const SYSLOG_ACTION_READ_ALL: i32 = 3;
    let mut log = vec![0; 256 << 10];
    let capacity = convert(log.len())?;
    // SAFETY: the kernel writes at most `capacity` bytes.
    let length = unsafe { libc::klogctl(SYSLOG_ACTION_READ_ALL, log.as_mut_ptr().cast(), capacity) };
    log.truncate(convert(Errno::result(length)?)?);
    Ok(log)
}

/// Connects to a vsock port of the host.
pub fn connect_to_host(port: u32) -> io::Result<OwnedFd> {
    let socket =
        nix::sys::socket::socket(AddressFamily::Vsock, SockType::Stream, SockFlag::SOCK_CLOEXEC, None)?;
    nix::sys::socket::connect(socket.as_raw_fd(), &VsockAddr::new(libc::VMADDR_CID_HOST, port))?;
    Ok(socket)
}

/// Listens on a free vsock port, without blocking, and returns the socket with its port.
pub fn listen_for_host() -> io::Result<(OwnedFd, u32)> {
    let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
    let socket = nix::sys::socket::socket(AddressFamily::Vsock, SockType::Stream, flags, None)?;
    nix::sys::socket::bind(socket.as_raw_fd(), &VsockAddr::new(libc::VMADDR_CID_ANY, libc::VMADDR_PORT_ANY))?;
    rustix::net::listen(&socket, 1)?;
    let port = nix::sys::socket::getsockname::<VsockAddr>(socket.as_raw_fd())?.port();
    Ok((socket, port))
}

/// Accepts a vsock connection, which will not block. Fails unless the connection comes from the host.
pub fn accept_from_host(listener: BorrowedFd) -> io::Result<OwnedFd> {
    let socket = rustix::net::accept_with(listener, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK)?;
    let peer = nix::sys::socket::getpeername::<VsockAddr>(socket.as_raw_fd())?;
    if peer.cid() == libc::VMADDR_CID_HOST { Ok(socket) } else { Err(io::ErrorKind::PermissionDenied.into()) }
}

/// Returns whether `name` matches a shell's wildcard pattern.
pub fn glob_matches(pattern: &str, name: &str) -> bool {
    let (Ok(pattern), Ok(name)) = (CString::new(pattern), CString::new(name)) else { return false };
    // SAFETY: the function reads two C strings.
    unsafe { libc::fnmatch(pattern.as_ptr(), name.as_ptr(), 0) == 0 }
}

/// Has the wall clock run slightly fast or slow until it has gained `micros`. This replaces any earlier such request.
pub fn slew_clock(micros: i64) -> io::Result<()> {
    // SAFETY: the structure holds only integers, for which zero is valid.
    let mut request: libc::timex = unsafe { std::mem::zeroed() };
    request.modes = libc::ADJ_OFFSET_SINGLESHOT;
    request.offset = micros;
    // SAFETY: the kernel reads and writes one `timex`.
    Errno::result(unsafe { libc::adjtimex(&raw mut request) })?;
    Ok(())
}

/// Calls `work`, and interrupts the system call that it waits in after `seconds`.
pub fn with_alarm<T>(seconds: u32, work: impl FnOnce() -> T) -> io::Result<T> {
    use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};
    use nix::unistd::alarm;

    extern "C" fn ignore(_: libc::c_int) {}
    let interrupt = SigAction::new(SigHandler::Handler(ignore), SaFlags::empty(), SigSet::empty());
    // SAFETY: the handler does nothing.
    unsafe { sigaction(Signal::SIGALRM, &interrupt) }?;
    alarm::set(seconds);
    let result = work();
    alarm::cancel();
    Ok(result)
}
