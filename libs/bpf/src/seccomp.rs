//! Loads a seccomp filter, which is a classic BPF program.
#![expect(unsafe_code)]

use std::io;

/// Confines the calling thread with `filter`. `flags` are the kernel's `SECCOMP_FILTER_FLAG_*`.
pub fn load(filter: &[u8], flags: u32) -> io::Result<()> {
    let instructions = filter.len() / size_of::<libc::sock_filter>();
    let len = instructions.try_into().or(Err(io::ErrorKind::InvalidInput))?;
    let program = libc::sock_fprog { len, filter: filter.as_ptr().cast_mut().cast() };
    // SAFETY: the kernel only copies `len` instructions, which all lie within `filter`.
    let result =
        unsafe { libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &raw const program) };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}
