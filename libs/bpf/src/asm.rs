//! An assembler for the eBPF instructions that Smolder's programs use (RFC 9669).
//!
//! ```
//! use smolder_bpf::asm::{Assembler, Condition, Register::*, Size};
//!
//! // Returns whether the first word of the context is 7.
//! let mut asm = Assembler::new();
//! let done = asm.new_label();
//! asm.load(Size::U32, R2, R1, 0);
//! asm.mov(R0, 0);
//! asm.jump_if(R2, Condition::NotEqual, 7, done);
//! asm.mov(R0, 1);
//! asm.bind(done);
//! asm.exit();
//! assert_eq!(asm.finish().len(), 5 * 8);
//! ```

use std::os::fd::{AsFd, AsRawFd};

use zerocopy::{Immutable, IntoBytes};

/// The size of one encoded instruction.
pub const INSTRUCTION_BYTES: usize = size_of::<Instruction>();

// An opcode is the union of a class and of that class's fields.
const CLASS_LD: u8 = 0x00;
const CLASS_LDX: u8 = 0x01;
const CLASS_ST: u8 = 0x02;
const CLASS_STX: u8 = 0x03;
const CLASS_ALU32: u8 = 0x04;
const CLASS_JMP: u8 = 0x05;
const CLASS_JMP32: u8 = 0x06;
const CLASS_ALU64: u8 = 0x07;

const MODE_IMM: u8 = 0x00;
const MODE_MEM: u8 = 0x60;
const SOURCE_REGISTER: u8 = 0x08;

const ALU_ADD: u8 = 0x00;
const ALU_OR: u8 = 0x40;
const ALU_AND: u8 = 0x50;
const ALU_RSH: u8 = 0x70;
const ALU_MOV: u8 = 0xb0;

const JMP_ALWAYS: u8 = 0x00;
const JMP_CALL: u8 = 0x80;
const JMP_EXIT: u8 = 0x90;
const JMP_MAY_GOTO: u8 = 0xe0;

/// The source field that marks a 64-bit immediate as the file descriptor of a map.
const PSEUDO_MAP_FD: u8 = 1;

/// A 64-bit register. A call overwrites `R0` to `R5`, and preserves the others.
#[derive(Clone, Copy)]
pub enum Register {
    /// The result of a call, and of the program.
    R0,
    /// The first argument of a call. At the program's start it points to the context.
    R1,
    /// The second argument of a call.
    R2,
    /// The third argument of a call.
    R3,
    /// The fourth argument of a call.
    R4,
    /// The fifth argument of a call.
    R5,
    /// A register that calls preserve.
    R6,
    /// A register that calls preserve.
    R7,
    /// A register that calls preserve.
    R8,
    /// A register that calls preserve.
    R9,
    /// The read-only frame pointer, `r10`. The stack is the 512 bytes below it.
    Fp,
}

/// The source operand of an instruction.
#[derive(Clone, Copy)]
pub enum Operand {
    /// The value of a register.
    Register(Register),
    /// A constant, which 64-bit instructions sign-extend.
    Immediate(i32),
}

impl From<Register> for Operand {
    fn from(register: Register) -> Self {
        Self::Register(register)
    }
}

impl From<i32> for Operand {
    fn from(immediate: i32) -> Self {
        Self::Immediate(immediate)
    }
}

/// The width of a memory access.
#[derive(Clone, Copy)]
pub enum Size {
    /// One byte.
    U8 = 0x10,
    /// Two bytes.
    U16 = 0x08,
    /// Four bytes.
    U32 = 0x00,
    /// Eight bytes.
    U64 = 0x18,
}

/// The test of a conditional jump.
#[derive(Clone, Copy)]
pub enum Condition {
    /// The operands are equal.
    Equal = 0x10,
    /// The operands have at least one set bit in common.
    AnyBitSet = 0x40,
    /// The operands differ.
    NotEqual = 0x50,
}

/// A function of the kernel that a program can call. `bpf-helpers(7)` describes each one.
#[derive(Clone, Copy)]
pub enum Helper {
    /// `bpf_map_lookup_elem(map, key)` returns a pointer to the value, or 0.
    MapLookupElem = 1,
    /// `bpf_map_update_elem(map, key, value, flags)` stores a value, and returns 0 if it could.
    MapUpdateElem = 2,
    /// `bpf_map_delete_elem(map, key)` removes an entry.
    MapDeleteElem = 3,
    /// `bpf_ktime_get_ns()` returns the time of `CLOCK_MONOTONIC`.
    KtimeGetNs = 5,
    /// `bpf_get_current_pid_tgid()` returns the IDs of the current process and of its current thread.
    GetCurrentPidTgid = 14,
    /// `bpf_get_current_comm(buffer, size)` copies the name of the current program.
    GetCurrentComm = 16,
    /// `bpf_redirect(interface, flags)` returns the verdict that sends the frame out of another interface.
    Redirect = 23,
    /// `bpf_skb_load_bytes(context, offset, buffer, size)` copies bytes of the frame, and returns 0 if it could.
    SkbLoadBytes = 26,
    /// `bpf_sk_release(socket)` drops the reference that a lookup took.
    SkRelease = 86,
    /// `bpf_map_push_elem(map, value, flags)` appends to a queue.
    MapPushElem = 87,
    /// `bpf_probe_read_kernel(buffer, size, address)` copies kernel memory, or zeros on a fault.
    ProbeReadKernel = 113,
    /// `bpf_probe_read_kernel_str(buffer, size, address)` copies a C string from kernel memory.
    ProbeReadKernelStr = 115,
    /// `bpf_get_current_ancestor_cgroup_id(level)` returns the ID of the current task's cgroup at a depth.
    GetCurrentAncestorCgroupId = 123,
    /// `bpf_sk_assign(context, socket, flags)` chooses the socket for a lookup.
    SkAssign = 124,
    /// `bpf_get_func_ret(context, value)` stores the 64-bit result of the traced function.
    GetFuncRet = 184,
    /// `bpf_ktime_get_tai_ns()` returns the time of `CLOCK_TAI`.
    KtimeGetTaiNs = 208,
}

/// The target of jumps. [`Assembler::new_label`] makes a label, and [`Assembler::bind`] positions it.
#[derive(Clone, Copy)]
pub struct Label(usize);

/// The kernel's `struct bpf_insn`, on a little-endian machine.
#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct Instruction {
    opcode: u8,
    /// The source register in the high four bits, and the destination register in the low four.
    registers: u8,
    offset: i16,
    immediate: i32,
}

/// A program under construction. Each method that is named after an instruction appends it.
#[derive(Default)]
pub struct Assembler {
    instructions: Vec<Instruction>,
    /// For each label, the index of the instruction that the label is bound to.
    labels: Vec<Option<usize>>,
    /// The index of each jump, with its target.
    jumps: Vec<(usize, Label)>,
}

impl Assembler {
    /// Starts an empty program.
    pub fn new() -> Self {
        Self::default()
    }

    /// Makes a label, which jumps may use both before and after it is bound.
    pub fn new_label(&mut self) -> Label {
        self.labels.push(None);
        Label(self.labels.len() - 1)
    }

    /// Positions `label` at the next instruction.
    ///
    /// # Panics
    /// Panics if the label is already bound.
    pub fn bind(&mut self, label: Label) {
        let previous = self.labels[label.0].replace(self.instructions.len());
        assert!(previous.is_none(), "a label is bound twice");
    }

    /// Resolves the jumps, and returns the encoded program.
    ///
    /// # Panics
    /// Panics if a jump's label is unbound, or is further away than a 16-bit offset reaches.
    pub fn finish(mut self) -> Vec<u8> {
        for (jump, label) in self.jumps {
            let target = self.labels[label.0].expect("a jump's label is never bound");
            // An offset counts from the instruction after the jump.
            let offset = target.cast_signed() - (jump + 1).cast_signed();
            self.instructions[jump].offset = offset.try_into().expect("a jump is too long");
        }
        self.instructions.as_bytes().to_vec()
    }

    /// `dst = src`
    pub fn mov(&mut self, dst: Register, src: impl Into<Operand>) {
        self.push_with_operand(CLASS_ALU64 | ALU_MOV, dst, src.into());
    }

    /// `dst += src`
    pub fn add(&mut self, dst: Register, src: impl Into<Operand>) {
        self.push_with_operand(CLASS_ALU64 | ALU_ADD, dst, src.into());
    }

    /// `dst |= src`
    pub fn or(&mut self, dst: Register, src: impl Into<Operand>) {
        self.push_with_operand(CLASS_ALU64 | ALU_OR, dst, src.into());
    }

    /// `dst &= src`
    pub fn and(&mut self, dst: Register, src: impl Into<Operand>) {
        self.push_with_operand(CLASS_ALU64 | ALU_AND, dst, src.into());
    }

    /// `dst = src`, in 32 bits. Like every 32-bit operation, it clears the high half of `dst`.
    pub fn mov32(&mut self, dst: Register, src: impl Into<Operand>) {
        self.push_with_operand(CLASS_ALU32 | ALU_MOV, dst, src.into());
    }

    /// `dst &= src`, in 32 bits.
    pub fn and32(&mut self, dst: Register, src: impl Into<Operand>) {
        self.push_with_operand(CLASS_ALU32 | ALU_AND, dst, src.into());
    }

    /// `dst >>= src`, unsigned and in 32 bits.
    pub fn rsh32(&mut self, dst: Register, src: impl Into<Operand>) {
        self.push_with_operand(CLASS_ALU32 | ALU_RSH, dst, src.into());
    }

    /// `dst = *(size *)(base + offset)`
    pub fn load(&mut self, size: Size, dst: Register, base: Register, offset: i16) {
        self.push(CLASS_LDX | MODE_MEM | size as u8, dst as u8, base as u8, offset, 0);
    }

    /// `*(size *)(base + offset) = src`
    pub fn store(&mut self, size: Size, base: Register, offset: i16, src: impl Into<Operand>) {
        let access = MODE_MEM | size as u8;
        match src.into() {
            Operand::Register(src) => self.push(CLASS_STX | access, base as u8, src as u8, offset, 0),
            Operand::Immediate(value) => self.push(CLASS_ST | access, base as u8, 0, offset, value),
        }
    }

    /// `dst = value`, for a constant of all 64 bits.
    pub fn load_imm64(&mut self, dst: Register, value: u64) {
        let [low, high]: [i32; 2] = zerocopy::transmute!(value);
        self.push_wide(dst, 0, low, high);
    }

    /// `dst = map`. The map must stay open until the program has been loaded.
    pub fn load_map(&mut self, dst: Register, map: &impl AsFd) {
        self.push_wide(dst, PSEUDO_MAP_FD, map.as_fd().as_raw_fd(), 0);
    }

    /// Jumps to `target`.
    pub fn jump(&mut self, target: Label) {
        self.push_jump(CLASS_JMP | JMP_ALWAYS, Register::R0, 0.into(), target);
    }

    /// Jumps to `target` if `condition` holds between `left` and `right`.
    pub fn jump_if(
        &mut self,
        left: Register,
        condition: Condition,
        right: impl Into<Operand>,
        target: Label,
    ) {
        self.push_jump(CLASS_JMP | condition as u8, left, right.into(), target);
    }

    /// Jumps to `target` if `condition` holds between the low 32 bits of `left` and `right`.
    pub fn jump32_if(
        &mut self,
        left: Register,
        condition: Condition,
        right: impl Into<Operand>,
        target: Label,
    ) {
        self.push_jump(CLASS_JMP32 | condition as u8, left, right.into(), target);
    }

    /// Jumps to `target` once the program has used up its budget of some millions of loop iterations.
    ///
    /// The verifier accepts a loop with no other bound if the loop has this instruction. It needs Linux 6.9.
    pub fn may_goto(&mut self, target: Label) {
        self.push_jump(CLASS_JMP | JMP_MAY_GOTO, Register::R0, 0.into(), target);
    }

    /// Calls `helper` with the arguments in `R1` to `R5`, and leaves its result in `R0`.
    pub fn call(&mut self, helper: Helper) {
        self.push(CLASS_JMP | JMP_CALL, 0, 0, 0, helper as i32);
    }

    /// Ends the program, with `R0` as its result.
    pub fn exit(&mut self) {
        self.push(CLASS_JMP | JMP_EXIT, 0, 0, 0, 0);
    }

    fn push(&mut self, opcode: u8, dst: u8, src: u8, offset: i16, immediate: i32) {
        self.instructions.push(Instruction { opcode, registers: src << 4 | dst, offset, immediate });
    }

    fn push_with_operand(&mut self, opcode: u8, dst: Register, src: Operand) {
        match src {
            Operand::Register(src) => self.push(opcode | SOURCE_REGISTER, dst as u8, src as u8, 0, 0),
            Operand::Immediate(value) => self.push(opcode, dst as u8, 0, 0, value),
        }
    }

    /// Appends a load of a 64-bit immediate, which takes the room of two instructions.
    fn push_wide(&mut self, dst: Register, src: u8, low: i32, high: i32) {
        self.push(CLASS_LD | MODE_IMM | Size::U64 as u8, dst as u8, src, 0, low);
        self.push(0, 0, 0, 0, high);
    }

    fn push_jump(&mut self, opcode: u8, left: Register, right: Operand, target: Label) {
        self.jumps.push((self.instructions.len(), target));
        self.push_with_operand(opcode, left, right);
    }
}

#[cfg(test)]
mod tests {
    use super::Register::*;
    use super::*;

    fn assemble(write: impl FnOnce(&mut Assembler)) -> Vec<[u8; INSTRUCTION_BYTES]> {
        let mut asm = Assembler::new();
        write(&mut asm);
        asm.finish().as_chunks().0.to_vec()
    }

    #[test]
    fn instructions_have_their_standard_encoding() {
        let code = assemble(|asm| {
            asm.mov(R6, R1);
            asm.mov(R0, -1);
            asm.add(R2, -4);
            asm.or(R9, 4);
            asm.and(R9, R8);
            asm.mov32(R0, 1);
            asm.and32(R3, 0xffff);
            asm.rsh32(R2, 16);
            asm.load(Size::U32, R2, R6, 40);
            asm.load(Size::U64, R7, Fp, -8);
            asm.store(Size::U32, Fp, -4, 7);
            asm.store(Size::U64, Fp, -272, R7);
            asm.call(Helper::SkAssign);
            asm.exit();
        });
        let expected = [
            [0xbf, 0x16, 0, 0, 0, 0, 0, 0],
            [0xb7, 0x00, 0, 0, 0xff, 0xff, 0xff, 0xff],
            [0x07, 0x02, 0, 0, 0xfc, 0xff, 0xff, 0xff],
            [0x47, 0x09, 0, 0, 4, 0, 0, 0],
            [0x5f, 0x89, 0, 0, 0, 0, 0, 0],
            [0xb4, 0x00, 0, 0, 1, 0, 0, 0],
            [0x54, 0x03, 0, 0, 0xff, 0xff, 0, 0],
            [0x74, 0x02, 0, 0, 16, 0, 0, 0],
            [0x61, 0x62, 40, 0, 0, 0, 0, 0],
            [0x79, 0xa7, 0xf8, 0xff, 0, 0, 0, 0],
            [0x62, 0x0a, 0xfc, 0xff, 7, 0, 0, 0],
            [0x7b, 0x7a, 0xf0, 0xfe, 0, 0, 0, 0],
            [0x85, 0x00, 0, 0, 124, 0, 0, 0],
            [0x95, 0x00, 0, 0, 0, 0, 0, 0],
        ];
        assert_eq!(code, expected);
    }

    #[test]
    fn a_map_is_loaded_by_its_descriptor() {
        let code = assemble(|asm| asm.load_map(R1, &std::io::stderr()));
        assert_eq!(code, [[0x18, 0x11, 0, 0, 2, 0, 0, 0], [0; 8]]);
    }

    #[test]
    fn jumps_reach_forwards_and_backwards_over_a_wide_load() {
        let code = assemble(|asm| {
            let top = asm.new_label();
            let end = asm.new_label();
            asm.bind(top);
            asm.may_goto(end);
            asm.load_imm64(R1, 0x0807_0605_0403_0201);
            asm.jump_if(R0, Condition::NotEqual, R1, end);
            asm.jump32_if(R2, Condition::AnyBitSet, 6, top);
            asm.jump(end);
            asm.bind(end);
        });
        let expected = [
            [0xe5, 0x00, 5, 0, 0, 0, 0, 0],
            [0x18, 0x01, 0, 0, 1, 2, 3, 4],
            [0x00, 0x00, 0, 0, 5, 6, 7, 8],
            [0x5d, 0x10, 2, 0, 0, 0, 0, 0],
            [0x46, 0x02, 0xfb, 0xff, 6, 0, 0, 0],
            [0x05, 0x00, 0, 0, 0, 0, 0, 0],
        ];
        assert_eq!(code, expected);
    }

    #[test]
    #[should_panic = "never bound"]
    fn a_jump_to_an_unbound_label_panics() {
        assemble(|asm| {
            let nowhere = asm.new_label();
            asm.jump(nowhere);
        });
    }

    #[test]
    #[should_panic = "bound twice"]
    fn binding_a_label_twice_panics() {
        assemble(|asm| {
            let label = asm.new_label();
            asm.bind(label);
            asm.bind(label);
        });
    }

    #[test]
    #[should_panic = "too long"]
    fn a_jump_beyond_16_bits_panics() {
        assemble(|asm| {
            let far = asm.new_label();
            asm.jump(far);
            (0..=i16::MAX).for_each(|_| asm.exit());
            asm.bind(far);
        });
    }
}
