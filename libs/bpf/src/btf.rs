//! Reads BTF, the running kernel's description of its own types (Linux, `Documentation/bpf/btf.rst`).
//!
//! The data comes from the kernel, so it is trusted: malformed data causes a panic.

use std::{fs, io};

const VMLINUX: &str = "/sys/kernel/btf/vmlinux";

const KIND_INT: u32 = 1;
const KIND_PTR: u32 = 2;
const KIND_ARRAY: u32 = 3;
const KIND_STRUCT: u32 = 4;
const KIND_UNION: u32 = 5;
const KIND_ENUM: u32 = 6;
const KIND_FUNC: u32 = 12;
const KIND_FUNC_PROTO: u32 = 13;
const KIND_VAR: u32 = 14;
const KIND_DATASEC: u32 = 15;
const KIND_DECL_TAG: u32 = 17;
const KIND_ENUM64: u32 = 19;

/// The size of `struct btf_type`, whose words are a name, the kind with a count, and a size or type ID.
const TYPE_BYTES: usize = 12;
/// The size of `struct btf_member`, whose words are a name, a type ID and an offset in bits.
const MEMBER_BYTES: usize = 12;
/// The size of `struct btf_param`, whose words are a name and a type ID.
const PARAM_BYTES: usize = 8;

/// Why a type could not be looked up.
#[derive(Debug, thiserror::Error)]
pub enum BtfError {
    /// The kernel's BTF could not be read.
    #[error("cannot read {VMLINUX}")]
    Read(#[source] io::Error),
    /// The kernel has no structure or function of this name.
    #[error("the kernel has no {0}")]
    NoType(String),
    /// A structure lacks a member.
    #[error("the kernel's {structure} has no {member}")]
    NoMember {
        /// The name of the structure.
        structure: String,
        /// The name of the missing member.
        member: String,
    },
}

/// A function of the kernel.
pub struct Function {
    /// The function's type ID.
    pub btf_id: u32,
    /// The indexes of the arguments that point to the structure that was asked for.
    pub pointer_args: Vec<i16>,
}

/// The types of the running kernel. Private methods name a record by its byte offset in the data.
pub struct Btf {
    bytes: Vec<u8>,
    /// The offset of each type's record, by type ID. ID 0 is `void`, which has no record.
    records: Vec<usize>,
    /// The offset of the string section.
    strings: usize,
}

impl Btf {
    /// Reads and indexes the running kernel's types.
    pub fn from_running_kernel() -> Result<Self, BtfError> {
        let bytes = fs::read(VMLINUX).map_err(BtfError::Read)?;
        let mut btf = Self { bytes, records: vec![0], strings: 0 };
        let [hdr_len, type_off, type_len, str_off] = [4, 8, 12, 16].map(|offset| btf.word(offset) as usize);
        btf.strings = hdr_len + str_off;
        let mut record = hdr_len + type_off;
        let end = record + type_len;
        while record < end {
            btf.records.push(record);
            record += btf.record_len(record);
        }
        Ok(btf)
    }

    /// Returns the offset in bytes of `member` within `struct structure`.
    pub fn offset_of(&self, structure: &str, member: &str) -> Result<i32, BtfError> {
        let record = self.records[self.find(KIND_STRUCT, structure)?];
        match self.member_offset(record, member) {
            Some(offset) => Ok(offset.cast_signed()),
            None => Err(BtfError::NoMember { structure: structure.into(), member: member.into() }),
        }
    }

    /// Looks up the function `name`, and which of its arguments point to a `struct structure`.
    pub fn function(&self, name: &str, structure: &str) -> Result<Function, BtfError> {
        let id = self.find(KIND_FUNC, name)?;
        let prototype = self.resolve(self.records[id] + 8);
        let params = (0..self.vlen(prototype)).map(|n| prototype + TYPE_BYTES + PARAM_BYTES * n);
        let mut pointer_args = Vec::new();
        for (index, param) in (0..).zip(params) {
            if self.points_to(self.resolve(param + 4), structure) {
                pointer_args.push(index);
            }
        }
        Ok(Function { btf_id: crate::syscall::size_field(id), pointer_args })
    }

    fn word(&self, offset: usize) -> u32 {
        u32::from_ne_bytes(*self.bytes[offset..].first_chunk().expect("the kernel's BTF is well formed"))
    }

    fn kind(&self, record: usize) -> u32 {
        self.word(record + 4) >> 24 & 31
    }

    /// Returns how many members, parameters or values follow a type's record.
    fn vlen(&self, record: usize) -> usize {
        self.word(record + 4) as usize & 0xffff
    }

    /// Returns the length of a type's record together with the data that follows it.
    fn record_len(&self, record: usize) -> usize {
        let trailing = match self.kind(record) {
            KIND_INT | KIND_VAR | KIND_DECL_TAG => 4,
            KIND_ARRAY => 12,
            KIND_STRUCT | KIND_UNION | KIND_DATASEC | KIND_ENUM64 => 12 * self.vlen(record),
            KIND_ENUM | KIND_FUNC_PROTO => 8 * self.vlen(record),
            _ => 0,
        };
        TYPE_BYTES + trailing
    }

    /// Returns whether the type or member at `record` is called `name`.
    fn is_named(&self, record: usize, name: &str) -> bool {
        let string = &self.bytes[self.strings + self.word(record) as usize..];
        string.strip_prefix(name.as_bytes()).is_some_and(|rest| rest[0] == 0)
    }

    /// Returns the record of the type whose ID is stored at `offset`.
    fn resolve(&self, offset: usize) -> usize {
        self.records[self.word(offset) as usize]
    }

    fn points_to(&self, record: usize, structure: &str) -> bool {
        let pointee = record + 8;
        self.kind(record) == KIND_PTR
            && self.word(pointee) != 0
            && self.is_named(self.resolve(pointee), structure)
    }

    /// Returns the ID of the first type of this kind and name.
    fn find(&self, kind: u32, name: &str) -> Result<usize, BtfError> {
        (1..self.records.len())
            .find(|&id| self.kind(self.records[id]) == kind && self.is_named(self.records[id], name))
            .ok_or_else(|| BtfError::NoType(name.into()))
    }

    /// Finds a member of a structure or union, also inside its anonymous structures and unions.
    fn member_offset(&self, record: usize, name: &str) -> Option<u32> {
        let mut members = (0..self.vlen(record)).map(|n| record + TYPE_BYTES + MEMBER_BYTES * n);
        members.find_map(|member| {
            let offset = (self.word(member + 8) & 0xff_ffff) / 8;
            let member_type = self.resolve(member + 4);
            let is_anonymous = self.word(member) == 0;
            if is_anonymous && matches!(self.kind(member_type), KIND_STRUCT | KIND_UNION) {
                return Some(offset + self.member_offset(member_type, name)?);
            }
            self.is_named(member, name).then_some(offset)
        })
    }
}
