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
const FIEMAP_EXTENT_LAST: u32 = 0x1;
const FIEMAP_EXTENT_UNWRITTEN: u32 = 0x800;
const FIEMAP_EXTENT_MERGED: u32 = 0x1000;
const FIEMAP_EXTENT_SHARED: u32 = 0x2000;
const FS_XFLAG_RTINHERIT: u32 = 0x100;
const FS_XFLAG_EXTSZINHERIT: u32 = 0x1000;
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
    /// Where the extent begins in the file.
    pub offset: u64,
    /// The extent's bytes on the device. The range begins at 0 if the blocks are not allocated yet.
    pub range: Range<u64>,
    flags: u32,
}

impl PhysicalExtent {
    /// Returns the extent's length.
    pub fn bytes(&self) -> u64 {
        self.range.end - self.range.start
    }

    /// Returns whether another file has these blocks too.
    pub fn is_shared(&self) -> bool {
        self.flags & FIEMAP_EXTENT_SHARED != 0
    }

    /// Returns whether the blocks are only set aside, so that the file has zeros here whatever the device holds.
    pub fn is_unwritten(&self) -> bool {
        self.flags & FIEMAP_EXTENT_UNWRITTEN != 0
    }

    /// Returns whether the device has the file's bytes in whole blocks, and neither compressed nor encrypted.
    pub fn is_plain(&self) -> bool {
        self.flags & !(FIEMAP_EXTENT_LAST | FIEMAP_EXTENT_MERGED | FIEMAP_EXTENT_SHARED) == 0
    }

    /// Returns whether the file has no data after this extent.
    pub fn is_last(&self) -> bool {
        self.flags & FIEMAP_EXTENT_LAST != 0
    }
}

fn fs_xattr(file: &File) -> nix::Result<FsXattr> {
    let mut attributes = FsXattr::default();
    // SAFETY: the request writes one `fsxattr`.
    unsafe { ioctl::fs_get_xattr(file.as_raw_fd(), &raw mut attributes) }?;
    Ok(attributes)
}

/// Returns whether XFS may allocate the new files of `dir` in units of several blocks. It does so under an
/// extent size hint, and on a realtime device.
pub fn inherits_extent_size(dir: &File) -> bool {
    fs_xattr(dir)
        .is_ok_and(|attributes| attributes.xflags & (FS_XFLAG_EXTSZINHERIT | FS_XFLAG_RTINHERIT) != 0)
}

/// Makes XFS copy a single page when a page of this cloned file is written.
///
/// By default XFS sets 128 KiB aside for each such page. Other filesystems refuse the request, which is
/// ignored.
pub fn copy_on_write_by_page(file: &File) {
    let Ok(mut attributes) = fs_xattr(file) else { return };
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
        let next = next_physical_extents(file, position).ok()?;
        let Some(last) = next.last() else { return Some(extents) };
        position = last.offset + last.bytes();
        extents.extend(next);
    }
}

/// Returns up to 256 of a file's extents, beginning with the first that ends after `position`.
pub fn next_physical_extents(file: &File, position: u64) -> io::Result<Vec<PhysicalExtent>> {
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
    unsafe { ioctl::fiemap(file.as_raw_fd(), &raw mut map) }?;
    let convert = |extent: &FiemapExtent| PhysicalExtent {
        offset: extent.logical,
        range: extent.physical..extent.physical + extent.length,
        flags: extent.flags,
    };
    Ok(map.extents[..map.mapped_extents as usize].iter().map(convert).collect())
}

#[test]
fn the_structures_match_the_kernels_request_numbers() {
    assert_eq!(nix::request_code_read!(b'X', 31, size_of::<FsXattr>()), 0x801c_581f);
    assert_eq!(std::mem::offset_of!(Fiemap, extents), 32);
    assert_eq!(size_of::<FiemapExtent>(), 56);
}
