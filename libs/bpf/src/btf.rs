//! The running kernel's description of its own types (Linux, `bpf/btf.rst`). Only the kernel wrote it, so it is trusted.

use std::{fs, io};

const POINTER: u32 = 2;
const STRUCT: u32 = 4;
const FUNCTION: u32 = 12;

pub struct Types {
    bytes: Vec<u8>,
    /// Where each begins, by its number. 0 is `void`.
    starts: Vec<usize>,
    names: usize,
}

impl Types {
    pub fn from_running_kernel() -> io::Result<Self> {
        let mut types = Self { bytes: fs::read("/sys/kernel/btf/vmlinux")?, starts: vec![0], names: 0 };
        let [header, first, length, names] = [4, 8, 12, 16].map(|at| types.word(at) as usize);
        let mut at = header + first;
        while at < header + first + length {
            types.starts.push(at);
            at += 12
                + match types.kind(at) {
                    1 | 14 | 17 => 4,
                    3 => 12,
                    4 | 5 | 15 | 19 => 12 * types.parts(at),
                    6 | 13 => 8 * types.parts(at),
                    _ => 0,
                };
        }
        Ok(Self { names: header + names, ..types })
    }

    fn word(&self, at: usize) -> u32 {
        u32::from_ne_bytes(*self.bytes[at..].first_chunk().expect("it is inside"))
    }

    fn kind(&self, at: usize) -> u32 {
        self.word(at + 4) >> 24 & 31
    }

    fn parts(&self, at: usize) -> usize {
        self.word(at + 4) as usize & 0xffff
    }

    fn is_named(&self, at: usize, name: &str) -> bool {
        self.bytes[self.names + self.word(at) as usize..]
            .strip_prefix(name.as_bytes())
            .is_some_and(|rest| rest[0] == 0)
    }

    /// The type whose number is at `at`.
    fn follow(&self, at: usize) -> usize {
        self.starts[self.word(at) as usize]
    }

    fn find(&self, kind: u32, name: &str) -> io::Result<usize> {
        let found = (1..self.starts.len())
            .find(|&n| self.kind(self.starts[n]) == kind && self.is_named(self.starts[n], name));
        found.ok_or_else(|| io::Error::other(format!("the kernel has no {name}")))
    }

    fn offset_in(&self, at: usize, name: &str) -> Option<u32> {
        (0..self.parts(at)).map(|n| at + 12 + 12 * n).find_map(|member| {
            let (offset, inner) = ((self.word(member + 8) & 0xff_ffff) / 8, self.follow(member + 4));
            if self.word(member) == 0 && matches!(self.kind(inner), 4 | 5) {
                return Some(offset + self.offset_in(inner, name)?);
            }
            self.is_named(member, name).then_some(offset)
        })
    }

    /// In bytes.
    pub fn offset(&self, structure: &str, member: &str) -> io::Result<i32> {
        let offset = self.offset_in(self.starts[self.find(STRUCT, structure)?], member);
        offset
            .map(u32::cast_signed)
            .ok_or_else(|| io::Error::other(format!("the kernel's {structure} has no {member}")))
    }

    /// Its number, and the places of those of its arguments that point to a `structure`.
    pub fn function(&self, name: &str, structure: &str) -> io::Result<(u32, Vec<i16>)> {
        let number = self.find(FUNCTION, name)?;
        let signature = self.follow(self.starts[number] + 8);
        let arguments = (0..self.parts(signature)).map(|n| self.follow(signature + 16 + 8 * n));
        let points = |at| {
            self.kind(at) == POINTER
                && self.word(at + 8) != 0
                && self.is_named(self.follow(at + 8), structure)
        };
        let places = (0..).zip(arguments).filter(|&(_, at)| points(at)).map(|(place, _)| place);
        Ok((crate::count(number), places.collect()))
    }
}
