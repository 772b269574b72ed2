//! `smolder-export-1`: a checkpoint as one file, for another host.
//!
//! The file is the line `smolder-export-1` and then one zstd frame with its checksum. The frame holds
//! parts, each of which follows its length:
//!
//! 1. the [`Header`], in JSON;
//! 2. the VM's state;
//! 3. the file server's state, which is empty if there is none, or if it is sent as part 8;
//! 4. the runs of pages in the guest's memory in ascending order, each followed by its offset, and then an
//!    empty part;
//! 5. the runs of each writable disk, in the same way;
//! 6. the runs of the spill file and then of the disk of kernel modules, if the header gives their lengths;
//! 7. for a pod, the runs of the sandbox container's image disk, and then those of each archive;
//! 8. the runs of the file server's state, if the header gives its length.
//!
//! Lengths and offsets are eight little-endian bytes.
//!
//! The [`Reader`] trusts none of this. An export names no path and brings no program for the host: Firecracker and the
//! image are the host's own, and only confined processes decompress the frame and parse the two states.

mod export;
mod files_state;
mod format;
mod header;
mod import;
#[cfg(test)]
mod tests;
mod unpacker;

pub(crate) use self::export::send_ranges;
pub use self::export::{Sink, send, write};
pub use self::files_state::{FilesReader, send_files_state};
pub(crate) use self::format::read_run;
pub use self::format::{end_runs, write_run};
pub use self::header::{Header, disk_sha256};
pub use self::import::Reader;
pub use self::unpacker::without_zero_pages;
