//! What a parser process gives up before it reads any input.

use std::collections::BTreeMap;
use std::{fs, io};

use libc::*;
use nix::sched::{CloneFlags, unshare};
use rustix::fs::CWD;
use rustix::mount::{
    self, FsMountFlags, FsOpenFlags, MountAttrFlags, MountFlags, MountPropagationFlags, MoveMountFlags,
    OpenTreeFlags, UnmountFlags,
};
use rustix::process::{self, Gid, Pid, Signal, Uid};
use rustix::thread::{self, CapabilitySet, CapabilitySets};
use seccompiler::{
    BackendError, BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule, TargetArch,
};
use serde::{Deserialize, Serialize};

use crate::entry::PROCESS_NAME;

/// The ID of the user `nobody`, and of that user's group.
const NOBODY: u32 = 65534;
/// The request `FS_IOC_FIEMAP`, which asks where a file's blocks are.
const FIEMAP: u64 = 0xc020_660b;

/// The system calls for memory, threads and open files.
#[rustfmt::skip]
const FILE_CALLS: &[i64] = &[
    SYS_brk, SYS_mmap, SYS_mremap, SYS_munmap, SYS_mprotect, SYS_getrandom, SYS_clock_gettime, SYS_exit,
    SYS_exit_group, SYS_futex, SYS_gettid, SYS_rseq, SYS_set_robust_list, SYS_rt_sigaction, SYS_rt_sigprocmask,
    SYS_sigaltstack, SYS_sched_getaffinity, SYS_sched_yield, SYS_restart_syscall, SYS_read, SYS_write, SYS_pread64,
    SYS_pwrite64, SYS_sendto, SYS_lseek, SYS_close, SYS_fstat, SYS_newfstatat, SYS_statx, SYS_ftruncate, SYS_fdatasync,
    SYS_fallocate, SYS_copy_file_range, SYS_sync_file_range, SYS_fadvise64,
];
const DIRECTORY_READING_CALLS: &[i64] = &[SYS_getdents64, SYS_readlinkat, SYS_getxattr, SYS_listxattr];
#[rustfmt::skip]
const DIRECTORY_WRITING_CALLS: &[i64] = &[
    SYS_open, SYS_openat, SYS_openat2, SYS_mkdirat, SYS_mknodat, SYS_symlinkat, SYS_linkat, SYS_unlink, SYS_unlinkat,
    SYS_rmdir, SYS_chown, SYS_fchown, SYS_chmod, SYS_fchmod, SYS_setxattr, SYS_removexattr, SYS_utimensat,
];

/// What a parser process may do with the files and directories that it is given.
#[derive(Clone, Copy, PartialEq, PartialOrd, Serialize, Deserialize)]
pub enum Access {
    /// It may use the files as they were opened. It can open nothing, and has no capability.
    Files,
    /// It may also read everything in the directories.
    ReadDirectories,
    /// It may also change everything in the directories, but cannot write to the other files.
    WriteDirectories,
}

impl Access {
    fn capabilities(self) -> CapabilitySet {
        // Without `SYS_ADMIN`, the kernel hides `trusted.*` attributes. The seccomp filter leaves the capability no use but for
        // those attributes.
        let reading = CapabilitySet::DAC_READ_SEARCH | CapabilitySet::SYS_ADMIN;
        let writing = CapabilitySet::CHOWN
            | CapabilitySet::DAC_OVERRIDE
            | CapabilitySet::FOWNER
            | CapabilitySet::FSETID
            | CapabilitySet::MKNOD
            | CapabilitySet::SETFCAP;
        match self {
            Self::Files => CapabilitySet::empty(),
            Self::ReadDirectories => reading,
            Self::WriteDirectories => reading | writing,
        }
    }

    fn seccomp_filter(self) -> Result<BpfProgram, BackendError> {
        let rule = |index, operator, value: u64| {
            SeccompRule::new(vec![SeccompCondition::new(index, SeccompCmpArgLen::Dword, operator, value)?])
        };
        let [duplicate, get_flags, thread, writing] =
            [F_DUPFD_CLOEXEC, F_GETFD, CLONE_THREAD, O_ACCMODE | O_CREAT | O_TRUNC]
                .map(|value| u64::from(value.cast_unsigned()));
        let always = |calls: &'static [i64]| calls.iter().map(|&call| (call, Vec::new()));

        let mut rules = BTreeMap::from_iter(always(FILE_CALLS));
        rules.insert(
            SYS_fcntl,
            vec![rule(1, SeccompCmpOp::Eq, duplicate)?, rule(1, SeccompCmpOp::Eq, get_flags)?],
        );
        // From this number on, advice needs `SYS_ADMIN` and takes pages of the host's memory out of use.
        rules.insert(SYS_madvise, vec![rule(2, SeccompCmpOp::Lt, MADV_HWPOISON.cast_unsigned().into())?]);
        rules.insert(SYS_clone, vec![rule(0, SeccompCmpOp::MaskedEq(thread | NEW_NAMESPACES), thread)?]);
        if self >= Self::ReadDirectories {
            rules.extend(always(DIRECTORY_READING_CALLS));
            rules.insert(SYS_openat, vec![rule(2, SeccompCmpOp::MaskedEq(writing), 0)?]);
            rules.insert(SYS_ioctl, vec![rule(1, SeccompCmpOp::Eq, FIEMAP)?]);
        }
        if self == Self::WriteDirectories {
            rules.extend(always(DIRECTORY_WRITING_CALLS));
        }
        // A filter cannot read the flags of `clone3`. This error makes the C library fall back to `clone`.
        let refusal = SeccompAction::Errno(ENOSYS.cast_unsigned());
        SeccompFilter::new(rules, refusal, SeccompAction::Allow, TargetArch::x86_64)?.try_into()
    }
}

/// The flags of `clone` that make a namespace.
const NEW_NAMESPACES: u64 = (CLONE_NEWCGROUP
    | CLONE_NEWIPC
    | CLONE_NEWNET
    | CLONE_NEWNS
    | CLONE_NEWPID
    | CLONE_NEWUSER
    | CLONE_NEWUTS) as u64;

/// Confines this process, which must have only one thread. `dies_with` is the PID of its parent.
pub fn enter(access: Access, dies_with: Option<u32>) -> io::Result<()> {
    thread::set_name(PROCESS_NAME)?;
    // If memory runs out, the kernel should end this process and not its caller.
    fs::write("/proc/self/oom_score_adj", "1000")?;
    if access == Access::Files { enter_empty_root() } else { enter_root_with_own_descriptors() }?;
    become_nobody(access.capabilities())?;
    // A change of user clears the parent-death signal, so the signal is set afterwards.
    if let Some(parent) = dies_with {
        process::set_parent_process_death_signal(Some(Signal::KILL))?;
        if process::getppid() != Pid::from_raw(parent.cast_signed()) {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
    }
    seccompiler::apply_filter(&access.seccomp_filter().map_err(io::Error::other)?).map_err(io::Error::other)
}

fn enter_empty_root() -> io::Result<()> {
    let tmpfs = mount::fsopen("tmpfs", FsOpenFlags::empty())?;
    mount::fsconfig_create(&tmpfs)?;
    process::fchdir(mount::fsmount(tmpfs, FsMountFlags::empty(), MountAttrFlags::MOUNT_ATTR_RDONLY)?)?;
    Ok(process::chroot(".")?)
}

/// Enters a root that has only `/proc/self/fd`, through which a parser reopens the inodes that it has found.
fn enter_root_with_own_descriptors() -> io::Result<()> {
    const DESCRIPTORS: &str = "proc/self/fd";
    unshare(CloneFlags::CLONE_NEWNS)?;
    mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
    let descriptors = mount::open_tree(CWD, "/proc/self/fd", OpenTreeFlags::OPEN_TREE_CLONE)?;
    mount::mount("parser", "/proc", "tmpfs", MountFlags::empty(), c"mode=755")?;
    std::env::set_current_dir("/proc")?;
    fs::create_dir_all(DESCRIPTORS)?;
    mount::move_mount(descriptors, c"", CWD, DESCRIPTORS, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?;
    process::pivot_root(".", ".")?;
    mount::unmount(".", UnmountFlags::DETACH)?;
    Ok(mount::mount_remount("/", MountFlags::BIND | MountFlags::RDONLY, "")?)
}

fn become_nobody(capabilities: CapabilitySet) -> io::Result<()> {
    thread::set_keep_capabilities(true)?;
    thread::set_thread_groups(&[])?;
    thread::set_thread_gid(Gid::from_raw(NOBODY))?;
    thread::set_thread_uid(Uid::from_raw(NOBODY))?;
    let sets = CapabilitySets {
        effective: capabilities,
        permitted: capabilities,
        inheritable: CapabilitySet::empty(),
    };
    Ok(thread::set_capabilities(None, sets)?)
}
