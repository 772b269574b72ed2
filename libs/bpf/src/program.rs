//! Loads eBPF programs into the kernel and attaches them.
#![expect(unsafe_code)]

use std::ffi::CStr;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use crate::asm::INSTRUCTION_BYTES;
use crate::syscall::{Command, bpf, bpf_create, fd_field, pointer_field, size_field};

const BPF_F_ALLOW_MULTI: u32 = 2;
/// How much of the verifier's log an error quotes. The kernel keeps the end, which has the reason.
const VERIFIER_LOG_BYTES: usize = 300;

/// Where a program runs.
#[derive(Clone, Copy)]
pub enum ProgramType {
    /// Decides whether a process of a cgroup may create or open a device.
    CgroupDevice,
    /// Decides what becomes of a frame, as a filter of traffic control.
    Classifier,
    /// Runs when a function of the kernel is entered.
    Fentry {
        /// The BTF ID of the function, from [`crate::Btf::function`].
        btf_id: u32,
    },
    /// Runs when a function of the kernel returns.
    Fexit {
        /// The BTF ID of the function, from [`crate::Btf::function`].
        btf_id: u32,
    },
    /// Runs in a hook of the Linux security modules.
    Lsm {
        /// The BTF ID of the hook's function, from [`crate::Btf::function`].
        btf_id: u32,
    },
    /// Chooses the socket that receives an incoming connection.
    SkLookup,
}

impl ProgramType {
    /// Returns the value of `enum bpf_prog_type`.
    fn prog_type(self) -> u32 {
        match self {
            Self::Classifier => 3,
            Self::CgroupDevice => 15,
            Self::Fentry { .. } | Self::Fexit { .. } => 26,
            Self::Lsm { .. } => 29,
            Self::SkLookup => 30,
        }
    }

    /// Returns the value of `enum bpf_attach_type`.
    fn attach_type(self) -> u32 {
        match self {
            // A classifier is attached through netlink, and has no attach type.
            Self::Classifier => 0,
            Self::CgroupDevice => 6,
            Self::Fentry { .. } => 24,
            Self::Fexit { .. } => 25,
            Self::Lsm { .. } => 27,
            Self::SkLookup => 36,
        }
    }
}

/// A program that the kernel's verifier has accepted.
pub struct Program {
    fd: OwnedFd,
    program_type: ProgramType,
}

impl AsFd for Program {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

impl Program {
    /// Loads the instructions in `code`. If the verifier rejects them, the error quotes its log.
    pub fn load(program_type: ProgramType, code: &[u8], license: &CStr) -> io::Result<Self> {
        match prog_load(program_type, code, license, &mut []) {
            Ok(fd) => Ok(Self { fd, program_type }),
            Err(error) => {
                // Logging slows the verifier down, so only a second attempt asks for the log.
                let mut log = [0; VERIFIER_LOG_BYTES];
                let _ = prog_load(program_type, code, license, &mut log);
                let log = CStr::from_bytes_until_nul(&log).unwrap_or_default();
                Err(io::Error::new(error.kind(), format!("{error} {}", log.to_string_lossy())))
            }
        }
    }

    /// Attaches the program to a cgroup, beside any other programs, until the cgroup is removed.
    pub fn attach_to_cgroup(&self, cgroup: impl AsFd) -> io::Result<()> {
        let attr =
            [fd_field(&cgroup), fd_field(&self.fd), self.program_type.attach_type(), BPF_F_ALLOW_MULTI];
        // SAFETY: `attr` holds no pointer.
        unsafe { bpf(Command::ProgAttach, &attr) }.map(drop)
    }

    /// Returns how often the kernel has skipped the program, because it was already running on the same CPU.
    pub fn recursion_misses(&self) -> io::Result<u64> {
        let info = std::fs::read_to_string(format!("/proc/self/fdinfo/{}", fd_field(&self.fd)))?;
        let count = info.lines().find_map(|line| line.strip_prefix("recursion_misses:")?.trim().parse().ok());
        count.ok_or_else(|| io::ErrorKind::Unsupported.into())
    }

    /// Attaches the program until the returned descriptor is closed.
    ///
    /// The `target` of a socket lookup is a network namespace. The other programs have no target.
    pub fn link(&self, target: Option<BorrowedFd>) -> io::Result<OwnedFd> {
        let attr = [fd_field(&self.fd), target.map_or(0, fd_field), self.program_type.attach_type()];
        // SAFETY: `attr` holds no pointer, and the command returns a new descriptor.
        unsafe { bpf_create(Command::LinkCreate, &attr) }
    }
}

/// Runs `BPF_PROG_LOAD`. The verifier writes to `log`, unless `log` is empty.
fn prog_load(program_type: ProgramType, code: &[u8], license: &CStr, log: &mut [u8]) -> io::Result<OwnedFd> {
    // The indexes of the fields of `bpf_attr`, in 32-bit words.
    const PROG_TYPE: usize = 0;
    const INSN_CNT: usize = 1;
    const INSNS: usize = 2;
    const LICENSE: usize = 4;
    const LOG_LEVEL: usize = 6;
    const LOG_SIZE: usize = 7;
    const LOG_BUF: usize = 8;
    const EXPECTED_ATTACH_TYPE: usize = 17;
    const ATTACH_BTF_ID: usize = 27;

    let mut attr = [0; ATTACH_BTF_ID + 1];
    attr[PROG_TYPE] = program_type.prog_type();
    attr[INSN_CNT] = size_field(code.len() / INSTRUCTION_BYTES);
    attr[INSNS..][..2].copy_from_slice(&pointer_field(code));
    attr[LICENSE..][..2].copy_from_slice(&pointer_field(license));
    if !log.is_empty() {
        attr[LOG_LEVEL] = 1;
        attr[LOG_SIZE] = size_field(log.len());
        attr[LOG_BUF..][..2].copy_from_slice(&pointer_field(log.as_mut_ptr()));
    }
    attr[EXPECTED_ATTACH_TYPE] = program_type.attach_type();
    if let ProgramType::Fentry { btf_id } | ProgramType::Fexit { btf_id } | ProgramType::Lsm { btf_id } =
        program_type
    {
        attr[ATTACH_BTF_ID] = btf_id;
    }
    // SAFETY: the pointers are to instructions and a buffer of the stated sizes, and to a C string.
    unsafe { bpf_create(Command::ProgLoad, &attr) }
}
