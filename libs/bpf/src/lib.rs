//! The `bpf` system call, for programs that are written out as instructions. The numbers are `linux/bpf.h`'s.
#![expect(unsafe_code)]

pub mod seccomp;
mod types;

use std::ffi::CStr;
use std::io;
use std::marker::PhantomData;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};

use zerocopy::{FromBytes, Immutable, IntoBytes};

pub use self::types::Types;

/// Opcode, destination register, source register, offset, immediate.
pub type Instruction = (u8, u8, u8, i16, i32);

pub fn encode(instructions: impl IntoIterator<Item = Instruction>) -> Vec<u8> {
    let encode = |(code, destination, source, offset, immediate): Instruction| {
        [&[code, source << 4 | destination][..], offset.as_bytes(), immediate.as_bytes()].concat()
    };
    instructions.into_iter().flat_map(encode).collect()
}

/// The start of a `bpf_attr`, whose rest the kernel takes as zero.
///
/// # Safety
/// Each address in it must lead to what the command reads or writes there.
unsafe fn bpf(command: i32, attributes: &[u32]) -> io::Result<i32> {
    // SAFETY: the length is the slice's own.
    let result =
        unsafe { libc::syscall(libc::SYS_bpf, command, attributes.as_ptr(), size_of_val(attributes)) };
    i32::try_from(result).ok().filter(|&result| result >= 0).ok_or_else(io::Error::last_os_error)
}

/// # Safety
/// The same, and the command must return a new descriptor.
unsafe fn open(command: i32, attributes: &[u32]) -> io::Result<OwnedFd> {
    // SAFETY: see above.
    unsafe { bpf(command, attributes).map(|fd| OwnedFd::from_raw_fd(fd)) }
}

fn address<T: ?Sized>(value: *const T) -> [u32; 2] {
    zerocopy::transmute!(value.expose_provenance())
}

fn number(fd: impl AsFd) -> u32 {
    fd.as_fd().as_raw_fd().cast_unsigned()
}

fn count(count: usize) -> u32 {
    count.try_into().unwrap_or(u32::MAX)
}

/// Of a kind that has one value for each key, and not one for each CPU.
pub struct Map<K, V>(OwnedFd, PhantomData<(K, V)>);

impl<K: IntoBytes + Immutable, V: FromBytes + IntoBytes + Immutable> Map<K, V> {
    fn new(kind: u32, entries: u32, flags: u32) -> io::Result<Self> {
        // SAFETY: it has no address.
        let map = unsafe { open(0, &[kind, count(size_of::<K>()), count(size_of::<V>()), entries, flags]) };
        Ok(Self(map?, PhantomData))
    }

    /// It takes memory only for the entries that it has.
    pub fn hash(entries: u32) -> io::Result<Self> {
        Self::new(1, entries, 1)
    }

    pub fn sockets(entries: u32) -> io::Result<Self> {
        Self::new(15, entries, 0)
    }

    /// Puts it in `register`.
    pub fn load_into(&self, register: u8) -> [Instruction; 2] {
        [(0x18, register, 1, 0, self.0.as_raw_fd()), (0, 0, 0, 0, 0)]
    }

    pub fn insert(&self, key: &K, value: &V) -> io::Result<()> {
        // SAFETY: the map was made with these two sizes.
        unsafe { bpf(2, [[number(&self.0), 0], address(key), address(value)].as_flattened()) }.map(drop)
    }

    pub fn remove(&self, key: &K) -> io::Result<()> {
        // SAFETY: as above.
        unsafe { bpf(3, [[number(&self.0), 0], address(key)].as_flattened()) }.map(drop)
    }
}

impl<V: FromBytes + IntoBytes + Immutable> Map<(), V> {
    pub fn queue(entries: u32) -> io::Result<Self> {
        Self::new(22, entries, 0)
    }

    pub fn pop(&self) -> Option<V> {
        let mut value = V::new_zeroed();
        // SAFETY: the map was made with this size, and any bytes are a value.
        let popped =
            unsafe { bpf(21, [[number(&self.0), 0], [0; 2], address(&raw mut value)].as_flattened()) };
        popped.ok().map(|_| value)
    }
}

/// Where a program runs: its type and its type of attachment.
#[derive(Clone, Copy)]
pub struct Hook(u32, u32);

impl Hook {
    pub const DEVICES: Self = Self(15, 6);
    pub const SECURITY: Self = Self(29, 27);
    pub const SOCKET_LOOKUP: Self = Self(30, 36);
}

pub struct Program(OwnedFd, Hook);

impl Program {
    /// For a security hook, `function` is the number that it has among the kernel's [`Types`].
    pub fn load(hook: Hook, function: u32, code: &[u8], licence: &CStr) -> io::Result<Self> {
        let load = |log: &mut [u8]| {
            let mut attributes = [0; 28];
            let start = [[hook.0, count(code.len() / 8)], address(code), address(licence)];
            attributes[..6].copy_from_slice(start.as_flattened());
            if !log.is_empty() {
                attributes[6..10]
                    .copy_from_slice([[1, count(log.len())], address(log.as_mut_ptr())].as_flattened());
            }
            (attributes[17], attributes[27]) = (hook.1, function);
            // SAFETY: the addresses are of instructions, a string and a buffer of the stated lengths.
            unsafe { open(5, &attributes) }
        };
        let explain = |error: io::Error| {
            // The kernel keeps the end of its reasoning.
            let mut log = [0; 300];
            let _ = load(&mut log);
            let log = CStr::from_bytes_until_nul(&log).unwrap_or_default();
            io::Error::new(error.kind(), format!("{error} {}", log.to_string_lossy()))
        };
        load(&mut []).map(|program| Self(program, hook)).map_err(explain)
    }

    /// For as long as the cgroup lasts, beside any others.
    pub fn attach_to(&self, cgroup: impl AsFd) -> io::Result<()> {
        // SAFETY: it has no address.
        unsafe { bpf(8, &[number(cgroup), number(&self.0), self.1.1, 2]) }.map(drop)
    }

    /// For as long as the result is open. A security hook has no `target`.
    pub fn link(&self, target: Option<&std::fs::File>) -> io::Result<OwnedFd> {
        // SAFETY: it has no address.
        unsafe { open(28, &[number(&self.0), target.map_or(0, number), self.1.1]) }
    }
}
