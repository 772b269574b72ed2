//! Runs a parser of hostile input in a confined process, so that a flaw in the parser gives nobody root's powers.
//!
//! The *parser process* is a new run of the caller's own executable, and so has none of the caller's memory. It is given one
//! function to call, and that function's arguments. It can reach only the files and directories that are among those arguments,
//! as [`Fd`] values. The caller must be root, and every function here blocks.
#![deny(missing_docs)]

mod confinement;
mod entry;
mod fd;
mod message;
mod process;
#[cfg(test)]
mod tests;

pub use self::confinement::Access;
pub use self::fd::{Fd, detach};
pub use self::process::{Output, Process, is_own_process, pipe, run, start, stream};
