//! Assembles and loads eBPF programs, creates their maps, and loads seccomp filters.
//!
//! Smolder's programs are small and depend on run-time values, so they are written with [`asm::Assembler`]
//! and need no compiler. All constants are those of the kernel's `linux/bpf.h`.
#![deny(missing_docs)]

pub mod asm;
mod btf;
mod map;
mod program;
pub mod seccomp;
mod socket_lookup;
mod syscall;

pub use self::btf::{Btf, BtfError, Function};
pub use self::map::Map;
pub use self::program::{Program, ProgramType};
pub use self::socket_lookup::SocketLookup;
