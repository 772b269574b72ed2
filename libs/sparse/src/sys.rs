//! The system calls and ioctls that neither nix nor rustix has a safe form of.
#![expect(unsafe_code)]

use std::fs::File;
use std::io;
use std::num::NonZero;
use std::ops::Range;
use std::os::fd::AsRawFd;

use nix::errno::Errno;
use rustix::fs::{Advice, fadvise};

/// How much of a file's end [`write_behind`] leaves in the page cache.
const WRITE_BEHIND_BYTES: u64 = 16 << 20;
/// How many extents one `FS_IOC_FIEMAP` request has room for.
const FIEMAP_CAPACITY: u32 = 256;
const FIEMAP_EXTENT_SHARED: u32 = 0x2000;
const FS_XFLAG_COWEXTSIZE: u32 = 0x1_0000;

/// The kernel's `struct fsxattr`.
#[derive(Default)]
#[repr(C)]
pub struct FsXattr {
    xflags: u32,
    extsize: u32,
    nextents: u32,
    projid: u32,
    cowextsize: u32,
    pad: [u8; 8],
}

/// The kernel's `struct fiemap`, with room for its extents.
#[repr(C)]
pub struct Fiemap {
    start: u64,
    length: u64,
    flags: u32,
    mapped_extents: u32,
    extent_count: u32,
    reserved: u32,
    extents: [FiemapExtent; FIEMAP_CAPACITY as usize],
}

/// The kernel's `struct fiemap_extent`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct FiemapExtent {
    logical: u64,
    physical: u64,
    length: u64,
    reserved64: [u64; 2],
    flags: u32,
    reserved: [u32; 3],
}

/// The requests of `linux/fs.h`.
mod ioctl {
    use super::{Fiemap, FsXattr};

    nix::ioctl_read!(fs_get_xattr, b'X', 31, FsXattr);
    nix::ioctl_write_ptr!(fs_set_xattr, b'X', 32, FsXattr);
    // The size in this request's number is that of `struct fiemap` without any extents.
    nix::ioctl_readwrite_bad!(fiemap, nix::request_code_readwrite!(b'f', 11, 32), Fiemap);
}

/// A run of a file's blocks, as the filesystem has stored it.
pub struct PhysicalExtent {
    /// The extent's bytes on the device. The range begins at 0 if the blocks are not allocated yet.
    pub range: Range<u64>,
    /// Whether another file has these blocks too.
    pub is_shared: bool,
}

impl PhysicalExtent {
    pub fn bytes(&self) -> u64 {
        self.range.end - self.range.start
    }
}

/// Makes XFS copy a single page when a page of this cloned file is written.
///
/// By default XFS sets 128 KiB aside for each such page. Other filesystems refuse the request, which is
/// ignored.
pub fn copy_on_write_by_page(file: &File) {
    let mut attributes = FsXattr::default();
    // SAFETY: the request writes one `fsxattr`.
    if unsafe { ioctl::fs_get_xattr(file.as_raw_fd(), &raw mut attributes) }.is_err() {
        return;
    }
    attributes.xflags |= FS_XFLAG_COWEXTSIZE;
    attributes.cowextsize = 4096;
    // SAFETY: the request reads one `fsxattr`.
    let _ = unsafe { ioctl::fs_set_xattr(file.as_raw_fd(), &raw const attributes) };
}

/// Starts the writeback of a file that has been written up to `end`, and drops all but the last 16 MiB of it
/// from the page cache. A long write then reuses the same few pages throughout.
///
/// The caller must not ignore an error, since a later sync does not report that error again.
pub fn write_behind(file: &File, end: u64) -> io::Result<()> {
    sync_file_range(file, end, libc::SYNC_FILE_RANGE_WRITE)?;
    let Some(old_bytes) = NonZero::new(end.saturating_sub(WRITE_BEHIND_BYTES)) else { return Ok(()) };
    sync_file_range(file, old_bytes.get(), libc::SYNC_FILE_RANGE_WAIT_BEFORE)?;
    Ok(fadvise(file, 0, Some(old_bytes), Advice::DontNeed)?)
}

/// Calls `sync_file_range` on the first `length` bytes of a file.
fn sync_file_range(file: &File, length: u64, flags: libc::c_uint) -> nix::Result<()> {
    // SAFETY: the call takes no pointer.
    let result = unsafe { libc::sync_file_range(file.as_raw_fd(), 0, length.cast_signed(), flags) };
    Errno::result(result).map(drop)
}

/// Returns where a file's data lies on its device, or `None` if the filesystem cannot tell.
pub fn physical_extents(file: &File) -> Option<Vec<PhysicalExtent>> {
    let mut extents = Vec::new();
    let mut position = 0;
    loop {
        let mut map = Fiemap {
            start: position,
            length: u64::MAX,
            flags: 0,
            mapped_extents: 0,
            extent_count: FIEMAP_CAPACITY,
            reserved: 0,
            extents: [FiemapExtent::default(); _],
        };
        // SAFETY: the kernel writes at most `extent_count` extents, and `map` has room for that many.
        unsafe { ioctl::fiemap(file.as_raw_fd(), &raw mut map) }.ok()?;
        if map.mapped_extents == 0 {
            return Some(extents);
        }
        for extent in &map.extents[..map.mapped_extents as usize] {
            position = extent.logical + extent.length;
            extents.push(PhysicalExtent {
                range: extent.physical..extent.physical + extent.length,
                is_shared: extent.flags & FIEMAP_EXTENT_SHARED != 0,
            });
        }
    }
}

#[test]
fn the_structures_match_the_kernels_request_numbers() {
    assert_eq!(nix::request_code_read!(b'X', 31, size_of::<FsXattr>()), 0x801c_581f);
    assert_eq!(std::mem::offset_of!(Fiemap, extents), 32);
    assert_eq!(size_of::<FiemapExtent>(), 56);
}
