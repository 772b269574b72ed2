//! The eBPF programs that the kernel runs, as LSM hooks, before each use of a file.
//!
//! A program walks from the file up through its parent directories until a rule decides. The walk follows
//! dentries, which name a file as its filesystem does, so no symbolic link, mount or working directory
//! can lead around a rule.

use std::mem::offset_of;
use std::ops::Range;
use std::os::fd::OwnedFd;

use anyhow::Result;
use smolder_bpf::asm::Register::{self, Fp, R0, R1, R2, R3, R6, R7, R8, R9};
use smolder_bpf::asm::{Assembler, Condition, Helper, Label, Size};
use smolder_bpf::{Btf, Map, Program, ProgramType};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The flag of a rule that ends the walk: rules on the directories above are not consulted.
pub const FINAL: i32 = 1;
/// Write access. The value is also the kernel's `FMODE_WRITE` and `MAY_WRITE`.
pub const WRITE: i32 = 2;
/// Read access.
pub const READ: i32 = 4;
/// Renaming or removing the rule's own directory entry, as opposed to something beneath it.
pub const MOVE: i32 = 8;

/// The room for a file name and its terminating zero.
pub const NAME_BYTES: usize = 256;

/// An LSM hook that gets a program.
pub struct Hook {
    /// The kernel's name for the hook.
    name: &'static str,
    /// The name of the operation in a denial.
    pub operation: &'static str,
    /// The access that the operation needs.
    access: i32,
}

const fn hook(name: &'static str, operation: &'static str, access: i32) -> Hook {
    Hook { name, operation, access }
}

pub const HOOKS: [Hook; 16] = [
    hook("file_open", "open", READ),
    hook("file_permission", "use", READ),
    hook("inode_readlink", "readlink", READ),
    hook("inode_create", "create", WRITE),
    hook("inode_mknod", "create", WRITE),
    hook("inode_mkdir", "mkdir", WRITE),
    hook("inode_symlink", "symlink", WRITE),
    hook("inode_link", "link", WRITE),
    hook("inode_unlink", "remove", WRITE),
    hook("inode_rmdir", "remove", WRITE | MOVE),
    hook("inode_rename", "rename", WRITE | MOVE),
    hook("inode_setattr", "change", WRITE),
    hook("inode_setxattr", "change", WRITE),
    hook("inode_removexattr", "change", WRITE),
    hook("inode_set_acl", "change", WRITE),
    hook("inode_remove_acl", "change", WRITE),
];

impl Hook {
    /// Returns whether the hook's arguments are open files. The other hooks take dentries.
    fn takes_file(&self) -> bool {
        self.name.starts_with("file")
    }
}

/// The directory entry that a rule is about. For the root of a filesystem, only `device` is set.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, IntoBytes, Immutable)]
#[repr(C)]
pub struct RuleKey {
    /// The filesystem's device number, in the kernel's internal encoding.
    pub device: u64,
    pub parent_inode: u64,
    pub name: [u8; NAME_BYTES],
}

/// A rule as the programs see it.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct RuleValue {
    /// The kinds of access that the rule denies, and possibly [`FINAL`].
    pub flags: i32,
    /// The index by which a [`Denial`] names the rule.
    pub index: u32,
}

/// The record that a program queues when it denies an operation.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Denial {
    pub unix_nanos: u64,
    pub rule_index: u32,
    /// An index into [`HOOKS`].
    pub hook_index: u32,
    /// The name of the program that was denied.
    pub comm: [u8; 16],
    /// The start of the file's name.
    pub file_name: [u8; 96],
}

/// The maps that a container's programs share with its enforcer.
pub struct Maps {
    pub rules: Map<RuleKey, RuleValue>,
    pub denials: Map<(), Denial>,
}

/// Converts a size or offset within the structures above to an instruction's offset.
#[expect(clippy::cast_possible_truncation, clippy::cast_possible_wrap, reason = "the assertion checks it")]
const fn to_offset(bytes: usize) -> i16 {
    assert!(bytes <= i16::MAX as usize);
    bytes as i16
}

// The stack frame, as offsets from the frame pointer.
const KEY: i16 = -to_offset(size_of::<RuleKey>());
const KEY_DEVICE: i16 = KEY + to_offset(offset_of!(RuleKey, device));
const KEY_PARENT_INODE: i16 = KEY + to_offset(offset_of!(RuleKey, parent_inode));
const KEY_NAME: i16 = KEY + to_offset(offset_of!(RuleKey, name));
const DENIAL: i16 = KEY - to_offset(size_of::<Denial>());
const DENIAL_TIME: i16 = DENIAL + to_offset(offset_of!(Denial, unix_nanos));
const DENIAL_RULE: i16 = DENIAL + to_offset(offset_of!(Denial, rule_index));
const DENIAL_HOOK: i16 = DENIAL + to_offset(offset_of!(Denial, hook_index));
const DENIAL_COMM: i16 = DENIAL + to_offset(offset_of!(Denial, comm));
const DENIAL_FILE_NAME: i16 = DENIAL + to_offset(offset_of!(Denial, file_name));
/// The slot through which a word of kernel memory gets into a register.
const TEMPORARY: i16 = DENIAL - 8;
/// The slot that keeps the dentry at which the walk started.
const START_DENTRY: i16 = TEMPORARY - 8;

/// The register that points to the hook's arguments.
const ARGS: Register = R6;
/// The register that points to the dentry that the walk has reached.
const DENTRY: Register = R7;
/// The register that points to the parent of [`DENTRY`].
const PARENT: Register = R8;
/// The register that holds the access that the operation needs.
const ACCESS: Register = R9;

/// The flag that makes a push onto a full queue drop the oldest element.
const BPF_EXIST: i32 = 2;

/// The offsets of the members of kernel structures that the programs read.
struct KernelOffsets {
    dentry_parent: i32,
    dentry_name: i32,
    dentry_inode: i32,
    dentry_superblock: i32,
    inode_number: i32,
    superblock_device: i32,
    file_mode: i32,
    file_dentry: i32,
}

impl KernelOffsets {
    fn new(btf: &Btf) -> Result<Self> {
        Ok(Self {
            dentry_parent: btf.offset_of("dentry", "d_parent")?,
            dentry_name: btf.offset_of("dentry", "d_name")? + btf.offset_of("qstr", "name")?,
            dentry_inode: btf.offset_of("dentry", "d_inode")?,
            dentry_superblock: btf.offset_of("dentry", "d_sb")?,
            inode_number: btf.offset_of("inode", "i_ino")?,
            superblock_device: btf.offset_of("super_block", "s_dev")?,
            file_mode: btf.offset_of("file", "f_mode")?,
            file_dentry: btf.offset_of("file", "f_path")? + btf.offset_of("path", "dentry")?,
        })
    }
}

/// Assembles the program for one hook. Each method appends the code that does what its comment says.
struct Builder<'a> {
    asm: Assembler,
    offsets: &'a KernelOffsets,
    maps: &'a Maps,
}

impl Builder<'_> {
    /// Checks each argument in `checked_args`, if the calling process is in the cgroup `cgroup_id`.
    fn build(mut self, cgroup_id: u64, hook: &Hook, hook_index: i32, checked_args: &[i16]) -> Vec<u8> {
        let allow = self.asm.new_label();
        let log_and_deny = self.asm.new_label();
        let deny = self.asm.new_label();

        self.asm.mov(ARGS, R1);
        self.asm.mov(R1, crate::cgroup::CONTAINER_LEVEL);
        self.asm.call(Helper::GetCurrentAncestorCgroupId);
        self.asm.load_imm64(R1, cgroup_id);
        self.asm.jump_if(R0, Condition::NotEqual, R1, allow);
        for &arg in checked_args {
            self.load_operation(hook, arg);
            self.walk(log_and_deny, deny);
        }

        self.asm.bind(allow);
        self.exit_with(0);
        self.asm.bind(log_and_deny);
        self.log_denial(hook_index);
        self.asm.bind(deny);
        self.exit_with(-libc::EACCES);
        self.asm.finish()
    }

    /// Sets [`DENTRY`] and [`ACCESS`] for the hook's argument number `arg`.
    fn load_operation(&mut self, hook: &Hook, arg: i16) {
        self.asm.load(Size::U64, DENTRY, ARGS, 8 * arg);
        // Whether a file is opened or used for writing shows in its mode, or in the hook's next argument.
        match hook.name {
            "file_open" => self.read_word(ACCESS, DENTRY, self.offsets.file_mode),
            "file_permission" => self.asm.load(Size::U64, ACCESS, ARGS, 8 * (arg + 1)),
            _ => self.asm.mov(ACCESS, 0),
        }
        self.asm.and(ACCESS, WRITE);
        self.asm.or(ACCESS, hook.access);
        if hook.takes_file() {
            self.read_word(DENTRY, DENTRY, self.offsets.file_dentry);
        }
    }

    /// Walks up from [`DENTRY`], and falls through if the rules allow [`ACCESS`].
    ///
    /// If a rule denies the access, the code jumps to `denied` with the rule in `R0`. If the walk uses up
    /// the kernel's budget for loops, the code jumps to `too_deep`.
    fn walk(&mut self, denied: Label, too_deep: Label) {
        let step = self.asm.new_label();
        let ascend = self.asm.new_label();
        let allowed = self.asm.new_label();

        self.asm.store(Size::U64, Fp, START_DENTRY, DENTRY);
        self.asm.bind(step);
        self.asm.may_goto(too_deep);
        self.build_key();
        self.asm.load_map(R1, &self.maps.rules);
        self.stack_address(R2, KEY);
        self.asm.call(Helper::MapLookupElem);
        self.asm.jump_if(R0, Condition::Equal, 0, ascend);
        self.asm.load(Size::U32, R1, R0, to_offset(offset_of!(RuleValue, flags)));
        self.asm.jump_if(R1, Condition::AnyBitSet, ACCESS, denied);
        self.asm.jump_if(R1, Condition::AnyBitSet, FINAL, allowed);

        self.asm.bind(ascend);
        self.asm.jump_if(DENTRY, Condition::Equal, PARENT, allowed);
        self.asm.mov(DENTRY, PARENT);
        // Moving a file does not move the directories above it.
        self.asm.and(ACCESS, !MOVE);
        self.asm.jump(step);
        self.asm.bind(allowed);
    }

    /// Writes the [`RuleKey`] of [`DENTRY`] to the stack, and sets [`PARENT`].
    fn build_key(&mut self) {
        let offsets = self.offsets;
        let done = self.asm.new_label();

        self.zero_stack(KEY..0);
        self.read_word(R0, DENTRY, offsets.dentry_superblock);
        self.copy_to_stack(Helper::ProbeReadKernel, R0, offsets.superblock_device, KEY_DEVICE, 4);
        self.read_word(PARENT, DENTRY, offsets.dentry_parent);
        // The root of a filesystem is its own parent.
        self.asm.jump_if(DENTRY, Condition::Equal, PARENT, done);
        self.read_word(R0, PARENT, offsets.dentry_inode);
        self.copy_to_stack(Helper::ProbeReadKernel, R0, offsets.inode_number, KEY_PARENT_INODE, 8);
        self.read_word(R0, DENTRY, offsets.dentry_name);
        self.copy_to_stack(Helper::ProbeReadKernelStr, R0, 0, KEY_NAME, to_offset(NAME_BYTES));
        self.asm.bind(done);
    }

    /// Queues a [`Denial`] by the rule in `R0`. A full queue loses its oldest record.
    fn log_denial(&mut self, hook_index: i32) {
        self.zero_stack(DENIAL..KEY);
        self.asm.load(Size::U32, R1, R0, to_offset(offset_of!(RuleValue, index)));
        self.asm.store(Size::U32, Fp, DENIAL_RULE, R1);
        self.asm.mov(R1, hook_index);
        self.asm.store(Size::U32, Fp, DENIAL_HOOK, R1);

        self.asm.call(Helper::KtimeGetTaiNs);
        self.asm.store(Size::U64, Fp, DENIAL_TIME, R0);

        self.asm.mov(R2, i32::from(DENIAL_FILE_NAME - DENIAL_COMM));
        self.stack_address(R1, DENIAL_COMM);
        self.asm.call(Helper::GetCurrentComm);

        self.asm.load(Size::U64, R0, Fp, START_DENTRY);
        self.read_word(R0, R0, self.offsets.dentry_name);
        self.copy_to_stack(Helper::ProbeReadKernelStr, R0, 0, DENIAL_FILE_NAME, KEY - DENIAL_FILE_NAME);

        self.asm.load_map(R1, &self.maps.denials);
        self.stack_address(R2, DENIAL);
        self.asm.mov(R3, BPF_EXIST);
        self.asm.call(Helper::MapPushElem);
    }

    /// Points `dst` at a slot of the stack.
    fn stack_address(&mut self, dst: Register, slot: i16) {
        self.asm.mov(dst, Fp);
        self.asm.add(dst, i32::from(slot));
    }

    fn zero_stack(&mut self, slots: Range<i16>) {
        for slot in slots.step_by(8) {
            self.asm.store(Size::U64, Fp, slot, 0);
        }
    }

    /// Copies up to `len` bytes from the kernel address `base + offset` to a slot of the stack. Memory that
    /// cannot be read gives zeros.
    fn copy_to_stack(&mut self, helper: Helper, base: Register, offset: i32, slot: i16, len: i16) {
        self.asm.mov(R3, base);
        self.asm.add(R3, offset);
        self.asm.mov(R2, i32::from(len));
        self.stack_address(R1, slot);
        self.asm.call(helper);
    }

    /// Loads the 64-bit word at the kernel address `base + offset` into `dst`.
    fn read_word(&mut self, dst: Register, base: Register, offset: i32) {
        self.copy_to_stack(Helper::ProbeReadKernel, base, offset, TEMPORARY, 8);
        self.asm.load(Size::U64, dst, Fp, TEMPORARY);
    }

    fn exit_with(&mut self, result: i32) {
        self.asm.mov(R0, result);
        self.asm.exit();
    }
}

/// Attaches a program to each of the [`HOOKS`]. The programs apply to the processes in or below the cgroup
/// `cgroup_id`, until the returned links are closed.
pub fn attach(cgroup_id: u64, maps: &Maps) -> Result<Vec<OwnedFd>> {
    let btf = Btf::from_running_kernel()?;
    let offsets = KernelOffsets::new(&btf)?;
    let mut links = Vec::new();
    for (hook_index, hook) in (0..).zip(&HOOKS) {
        let structure = if hook.takes_file() { "file" } else { "dentry" };
        let function = btf.function(&format!("bpf_lsm_{}", hook.name), structure)?;
        let builder = Builder { asm: Assembler::new(), offsets: &offsets, maps };
        let code = builder.build(cgroup_id, hook, hook_index, &function.pointer_args);
        // The kernel accepts an LSM program only under a GPL-compatible license.
        let program = Program::load(ProgramType::Lsm { btf_id: function.btf_id }, &code, c"Dual MIT/GPL")?;
        links.push(program.link(None)?);
    }
    Ok(links)
}
