//! File handles, by which an inode of a tmpfs is opened without a path.
#![expect(unsafe_code, reason = "neither nix nor rustix wraps these calls")]

use std::ffi::CStr;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, FromRawFd};

/// The length of a tmpfs's handle. It is the inode's generation and then its number (`shmem_encode_fh`).
pub const HANDLE_BYTES: usize = 12;
const HANDLE_TYPE: i32 = 1;

/// The name of one inode for as long as it exists.
#[derive(Clone, Copy)]
pub struct Handle {
    pub inode: u64,
    generation: u32,
}

/// The kernel's `struct file_handle`, with room for a tmpfs's handle.
#[repr(C)]
struct RawHandle {
    length: u32,
    kind: i32,
    bytes: [u8; HANDLE_BYTES],
}

impl RawHandle {
    fn new(bytes: [u8; HANDLE_BYTES]) -> Self {
        Self { length: 12, kind: HANDLE_TYPE, bytes }
    }
}

impl Handle {
    pub fn from_bytes([a, b, c, d, inode @ ..]: [u8; HANDLE_BYTES]) -> Self {
        Self { inode: u64::from_le_bytes(inode), generation: u32::from_le_bytes([a, b, c, d]) }
    }

    /// Returns the handle of the entry `name` in `dir`, or `None` if there is no such entry.
    pub fn find(dir: impl AsFd, name: &CStr) -> io::Result<Option<Self>> {
        let mut raw = RawHandle::new([0; _]);
        let mut mount_id = 0_i32;
        let dir = dir.as_fd().as_raw_fd();
        // SAFETY: the kernel reads a C string, and writes a mount ID and at most `length` bytes of handle.
        let result = unsafe {
            libc::syscall(libc::SYS_name_to_handle_at, dir, name.as_ptr(), &raw mut raw, &raw mut mount_id, 0)
        };
        Ok(unless_gone(result)?.map(|_| Self::from_bytes(raw.bytes)))
    }

    /// Opens the inode, on the filesystem that has the open file `mount`. Returns `None` if it has been deleted.
    pub fn open(self, mount: &File, flags: i32) -> io::Result<Option<File>> {
        let mut raw = RawHandle::new([0; _]);
        raw.bytes[..4].copy_from_slice(&self.generation.to_le_bytes());
        raw.bytes[4..].copy_from_slice(&self.inode.to_le_bytes());
        let flags = flags | libc::O_CLOEXEC;
        // SAFETY: the kernel reads a handle of the stated length.
        let result =
            unsafe { libc::syscall(libc::SYS_open_by_handle_at, mount.as_raw_fd(), &raw const raw, flags) };
        // SAFETY: the call has returned a new descriptor.
        Ok(unless_gone(result)?.map(|fd| unsafe { File::from_raw_fd(fd) }))
    }
}

/// Interprets the result of a system call, and returns `None` if the call failed because its file is gone.
fn unless_gone(result: libc::c_long) -> io::Result<Option<i32>> {
    if let Ok(result @ 0..) = i32::try_from(result) {
        return Ok(Some(result));
    }
    let error = io::Error::last_os_error();
    if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ESTALE)) { Ok(None) } else { Err(error) }
}

/// Returns whether anything may have `file` open for writing, which includes a shared mapping that outlives its
/// descriptor. The kernel grants a read lease only if nothing has.
pub fn is_open_for_writing(file: &File) -> bool {
    const F_SETSIG: i32 = 10;
    // SAFETY: each of these commands takes an integer.
    let fcntl = |command, argument: i32| unsafe { libc::fcntl(file.as_raw_fd(), command, argument) } == 0;
    // A writer that comes during the lease makes the kernel send a signal. SIGURG is ignored by default.
    let has_lease = fcntl(F_SETSIG, libc::SIGURG) && fcntl(libc::F_SETLEASE, libc::F_RDLCK);
    !(has_lease && fcntl(libc::F_SETLEASE, libc::F_UNLCK))
}
