//! Loads seccomp filters, which are classic BPF programs, and answers the system calls that a filter holds.
#![expect(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W};

/// A filter that is written by hand. Each row has an opcode, the jump if true, the jump if false, and an operand.
pub type Filter = [(u32, u32, u32, u32)];

/// The opcode that loads the word at an offset of the kernel's `seccomp_data`.
pub const LOAD: u32 = BPF_LD | BPF_W | BPF_ABS;
/// The opcode that compares the loaded word with the operand.
pub const JUMP_IF_EQUAL: u32 = BPF_JMP | BPF_JEQ | BPF_K;
/// The opcode that ends the filter with the operand as its verdict.
pub const RETURN: u32 = BPF_RET | BPF_K;
/// The offset of the system call's number in `seccomp_data`.
pub const NUMBER_OFFSET: u32 = 0;

/// Confines the calling thread with `filter`. `flags` are the kernel's `SECCOMP_FILTER_FLAG_*`.
pub fn load(filter: &[u8], flags: u32) -> io::Result<()> {
    set_filter(filter, flags.into()).map(drop)
}

fn set_filter(filter: &[u8], flags: u64) -> io::Result<i32> {
    let instructions = filter.len() / size_of::<libc::sock_filter>();
    let len = instructions.try_into().or(Err(io::ErrorKind::InvalidInput))?;
    let program = libc::sock_fprog { len, filter: filter.as_ptr().cast_mut().cast() };
    // SAFETY: the kernel only copies `len` instructions, which all lie within `filter`.
    let result =
        unsafe { libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &raw const program) };
    match i32::try_from(result) {
        Ok(result @ 0..) => Ok(result),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Receives the system calls for which a filter has returned `SECCOMP_RET_USER_NOTIF`. Its descriptor is
/// readable when a call waits, and hangs up when no process has the filter any more.
pub struct Listener(pub OwnedFd);

/// What becomes of a system call that a [`Listener`] has received.
#[derive(Clone, Copy)]
pub enum Answer {
    /// The kernel carries the call out.
    Continue,
    /// The call fails with this `errno`.
    Fail(i32),
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Listener {
    /// Gives the calling thread `filter`. Once a call has been received, only SIGKILL ends its wait. The filter
    /// does not turn on the kernel's defences against speculative execution, as a confining filter may.
    pub fn load(filter: &Filter) -> io::Result<Self> {
        let encode = |&(code, if_true, if_false, operand): &(u32, u32, u32, u32)| {
            [code | if_true << 16 | if_false << 24, operand].map(u32::to_ne_bytes)
        };
        let filter: Vec<u8> = filter.iter().flat_map(encode).flatten().collect();
        let flags = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER
            | libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV
            | libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW;
        let fd = set_filter(&filter, flags)?;
        // SAFETY: with `NEW_LISTENER`, the result is a new descriptor.
        Ok(Self(unsafe { OwnedFd::from_raw_fd(fd) }))
    }

    /// Returns the ID of the next call, or `None` if a signal has withdrawn it. The descriptor must be readable.
    pub fn receive(&self) -> Option<u64> {
        // SAFETY: the structure holds only integers, for which zero is valid.
        let mut call: libc::seccomp_notif = unsafe { std::mem::zeroed() };
        // SAFETY: the kernel writes one `seccomp_notif`.
        let result =
            unsafe { libc::ioctl(self.0.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_RECV, &raw mut call) };
        (result == 0).then_some(call.id)
    }

    /// Answers the call `id`. Nothing happens if its process has been killed meanwhile.
    pub fn answer(&self, id: u64, answer: Answer) {
        const SECCOMP_USER_NOTIF_FLAG_CONTINUE: u32 = 1;
        let (error, flags) = match answer {
            Answer::Continue => (0, SECCOMP_USER_NOTIF_FLAG_CONTINUE),
            Answer::Fail(errno) => (-errno, 0),
        };
        let response = libc::seccomp_notif_resp { id, val: 0, error, flags };
        // SAFETY: the kernel reads one `seccomp_notif_resp`.
        unsafe { libc::ioctl(self.0.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SEND, &raw const response) };
    }
}
