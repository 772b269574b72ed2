//! The `bpf` system call, which neither nix nor rustix wraps.
//!
//! Its argument, `union bpf_attr`, is passed as a slice of 32-bit words. The slice may be shorter than
//! the union, since the kernel takes the rest as zero.
#![expect(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};

/// The members of `enum bpf_cmd` that this crate uses.
#[derive(Clone, Copy)]
pub enum Command {
    MapCreate = 0,
    MapLookupElem = 1,
    MapUpdateElem = 2,
    MapDeleteElem = 3,
    MapGetNextKey = 4,
    ProgLoad = 5,
    ProgAttach = 8,
    MapLookupAndDeleteElem = 21,
    LinkCreate = 28,
}

/// Runs `command` and returns its non-negative result.
///
/// # Safety
/// Each pointer in `attr` must be valid for what the command reads or writes through it.
pub unsafe fn bpf(command: Command, attr: &[u32]) -> io::Result<i32> {
    // SAFETY: the length is that of the slice, and the caller vouches for the pointers in the slice.
    let result = unsafe { libc::syscall(libc::SYS_bpf, command as i32, attr.as_ptr(), size_of_val(attr)) };
    match i32::try_from(result) {
        Ok(result @ 0..) => Ok(result),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Runs a command that creates an object, and returns the object's file descriptor.
///
/// # Safety
/// The requirements of [`bpf`] apply, and the command must return a new file descriptor.
pub unsafe fn bpf_create(command: Command, attr: &[u32]) -> io::Result<OwnedFd> {
    // SAFETY: the caller vouches for the pointers, and nothing else owns a new descriptor.
    unsafe { bpf(command, attr).map(|fd| OwnedFd::from_raw_fd(fd)) }
}

/// Encodes a pointer as the two words of a 64-bit field.
pub fn pointer_field<T: ?Sized>(pointer: *const T) -> [u32; 2] {
    zerocopy::transmute!(pointer.expose_provenance())
}

/// Encodes a file descriptor as a field.
pub fn fd_field(fd: impl AsFd) -> u32 {
    fd.as_fd().as_raw_fd().cast_unsigned()
}

/// Encodes a size or count as a field. A value that does not fit saturates, and the kernel rejects it.
pub fn size_field(size: usize) -> u32 {
    size.try_into().unwrap_or(u32::MAX)
}
