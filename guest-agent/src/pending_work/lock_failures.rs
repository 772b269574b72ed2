//! Counts how often each container has failed to lock each file.
//!
//! A program that retries a lock in a loop is asleep nearly all the time, and need not even keep the file open, so `/proc` does not show
//! what it waits for. eBPF programs therefore watch the system calls that take locks.

use std::io;
use std::os::fd::OwnedFd;
use std::time::Duration;

use anyhow::{Context, Result};
use smolder_bpf::asm::Register::{self, Fp, R0, R1, R2, R3, R4, R6, R7};
use smolder_bpf::asm::{Assembler, Condition, Helper, Label, Size};
use smolder_bpf::{Btf, Map, Program, ProgramType};

use crate::cgroup;

/// The kernel calls this function with the file and the lock's type, before it takes a lock of any kind.
const ENTRY_FUNCTION: &str = "security_file_lock";
/// One of these functions then returns the result.
const EXIT_FUNCTIONS: [&str; 2] = ["fcntl_setlk", "__x64_sys_flock"];
/// These errors say that another process has the lock. The last is the kernel's `ERESTARTSYS`, with which a signal ends a wait.
const CONFLICTS: [i32; 4] = [libc::EAGAIN, libc::EACCES, libc::EINTR, 512];
const MAX_ENTRIES: u32 = 1024;

// The programs keep these values on their stacks.
const THREAD: i16 = -8;
const RESULT: i16 = -16;
const TARGET: i16 = -40;
const COUNTS: i16 = -64;

/// The ID of a container's cgroup, and the device and the inode number of a file.
type Target = [u64; 3];
/// The number of failures, and the times of the first and the last in nanoseconds.
type Counts = [u64; 3];

/// The programs and their maps. The programs run until this is dropped.
pub struct LockFailureLog {
    /// What each thread is trying to lock.
    attempts: Map<u64, Target>,
    /// A container's entry for a file is removed when the container gets any lock on that file.
    failures: Map<Target, Counts>,
    links: Vec<OwnedFd>,
}

/// One container's failures to lock one file, since it last got a lock on that file.
pub struct LockFailures {
    pub cgroup_id: u64,
    pub device: u64,
    pub inode: u64,
    pub count: u64,
    /// The times of the first and the last failure, by `CLOCK_MONOTONIC`.
    pub first: Duration,
    pub last: Duration,
}

impl LockFailureLog {
    /// Attaches the programs. This fails if the kernel lacks BTF, or cannot trace these functions.
    pub fn start() -> Result<Self> {
        let btf = Btf::from_running_kernel()?;
        let mut log = Self {
            attempts: Map::lru_hash(MAX_ENTRIES)?,
            failures: Map::lru_hash(MAX_ENTRIES)?,
            links: Vec::new(),
        };
        for name in EXIT_FUNCTIONS {
            let btf_id = btf.function(name, "file")?.btf_id;
            log.attach(ProgramType::Fexit { btf_id }, &log.assemble_exit()).context(name)?;
        }
        let btf_id = btf.function(ENTRY_FUNCTION, "file")?.btf_id;
        log.attach(ProgramType::Fentry { btf_id }, &log.assemble_entry(&btf)?).context(ENTRY_FUNCTION)?;
        Ok(log)
    }

    /// Returns all entries.
    pub fn read(&self) -> Vec<LockFailures> {
        let first_target = self.failures.next_key(None).ok().flatten();
        // The kernel starts again from the first key if a program has just removed the last one read, so the count is bounded.
        let targets =
            std::iter::successors(first_target, |target| self.failures.next_key(Some(target)).ok()?);
        let read = |target @ [cgroup_id, device, inode]: Target| {
            let [count, first, last] = self.failures.get(&target)?;
            let [first, last] = [first, last].map(Duration::from_nanos);
            Some(LockFailures { cgroup_id, device, inode, count, first, last })
        };
        targets.take(2 * MAX_ENTRIES as usize).filter_map(read).collect()
    }

    fn attach(&mut self, program_type: ProgramType, code: &[u8]) -> io::Result<()> {
        // The kernel lets a program read its structures only under a GPL-compatible license.
        self.links.push(Program::load(program_type, code, c"Dual MIT/GPL")?.link(None)?);
        Ok(())
    }

    /// Returns the program that notes what the thread is about to lock.
    fn assemble_entry(&self, btf: &Btf) -> Result<Vec<u8>> {
        const INODE: Register = R6;
        let offset_of =
            |structure, member| -> Result<i16> { Ok(btf.offset_of(structure, member)?.try_into()?) };
        let mut asm = Assembler::new();
        let done = asm.new_label();
        asm.load(Size::U64, R0, R1, 8);
        asm.jump32_if(R0, Condition::Equal, libc::F_UNLCK, done);

        asm.load(Size::U64, INODE, R1, 0);
        asm.load(Size::U64, INODE, INODE, offset_of("file", "f_inode")?);
        asm.mov(R1, cgroup::CONTAINER_LEVEL);
        asm.call(Helper::GetCurrentAncestorCgroupId);
        asm.store(Size::U64, Fp, TARGET, R0);
        asm.load(Size::U64, R0, INODE, offset_of("inode", "i_sb")?);
        asm.load(Size::U32, R0, R0, offset_of("super_block", "s_dev")?);
        asm.store(Size::U64, Fp, TARGET + 8, R0);
        asm.load(Size::U64, R0, INODE, offset_of("inode", "i_ino")?);
        asm.store(Size::U64, Fp, TARGET + 16, R0);

        store_thread(&mut asm);
        insert(&mut asm, &self.attempts, THREAD, TARGET);
        Ok(finish(asm, done))
    }

    /// Returns the program that records the result of the thread's attempt.
    fn assemble_exit(&self) -> Vec<u8> {
        const ENTRY: Register = R6;
        const NOW: Register = R7;
        let mut asm = Assembler::new();
        let [done, failed, first_failure] = [(); 3].map(|()| asm.new_label());
        point_at(&mut asm, R2, RESULT);
        asm.store(Size::U64, Fp, RESULT, 0);
        asm.call(Helper::GetFuncRet);

        store_thread(&mut asm);
        call_with_key(&mut asm, Helper::MapLookupElem, &self.attempts, THREAD);
        asm.jump_if(R0, Condition::Equal, 0, done);
        for offset in [0, 8, 16] {
            asm.load(Size::U64, R1, R0, offset);
            asm.store(Size::U64, Fp, TARGET + offset, R1);
        }
        call_with_key(&mut asm, Helper::MapDeleteElem, &self.attempts, THREAD);

        asm.load(Size::U64, R0, Fp, RESULT);
        CONFLICTS.into_iter().for_each(|errno| asm.jump32_if(R0, Condition::Equal, -errno, failed));
        asm.jump32_if(R0, Condition::NotEqual, 0, done);
        call_with_key(&mut asm, Helper::MapDeleteElem, &self.failures, TARGET);
        asm.jump(done);

        asm.bind(failed);
        asm.call(Helper::KtimeGetNs);
        asm.mov(NOW, R0);
        call_with_key(&mut asm, Helper::MapLookupElem, &self.failures, TARGET);
        asm.jump_if(R0, Condition::Equal, 0, first_failure);
        asm.mov(ENTRY, R0);
        asm.load(Size::U64, R0, ENTRY, 0);
        asm.add(R0, 1);
        asm.store(Size::U64, ENTRY, 0, R0);
        asm.store(Size::U64, ENTRY, 16, NOW);
        asm.jump(done);

        asm.bind(first_failure);
        asm.store(Size::U64, Fp, COUNTS, 1);
        asm.store(Size::U64, Fp, COUNTS + 8, NOW);
        asm.store(Size::U64, Fp, COUNTS + 16, NOW);
        insert(&mut asm, &self.failures, TARGET, COUNTS);
        finish(asm, done)
    }
}

fn point_at(asm: &mut Assembler, register: Register, stack_offset: i16) {
    asm.mov(register, Fp);
    asm.add(register, i32::from(stack_offset));
}

fn store_thread(asm: &mut Assembler) {
    asm.call(Helper::GetCurrentPidTgid);
    asm.store(Size::U64, Fp, THREAD, R0);
}

fn call_with_key<K, V>(asm: &mut Assembler, helper: Helper, map: &Map<K, V>, key: i16) {
    asm.load_map(R1, map);
    point_at(asm, R2, key);
    asm.call(helper);
}

fn insert<K, V>(asm: &mut Assembler, map: &Map<K, V>, key: i16, value: i16) {
    point_at(asm, R3, value);
    asm.mov(R4, 0);
    call_with_key(asm, Helper::MapUpdateElem, map, key);
}

fn finish(mut asm: Assembler, done: Label) -> Vec<u8> {
    asm.bind(done);
    asm.mov(R0, 0);
    asm.exit();
    asm.finish()
}
