//! The requests that rustix has no safe form of.
#![expect(unsafe_code)]

use std::fs::File;
use std::io;
use std::num::NonZero;
use std::ops::Range;
use std::os::fd::AsRawFd;

use rustix::fs::{Advice, fadvise};

/// A piece of a file, as the filesystem has stored it.
pub struct Placed {
    /// On the device. It begins at 0 if the piece has no place yet.
    pub place: Range<u64>,
    pub is_shared: bool,
}

/// XFS would set 128 KiB aside for each page that is written to a clone. Other filesystems refuse this.
pub fn copy_on_write_by_page(file: &File) {
    const GET_ATTRIBUTES: libc::Ioctl = 0x801c_581f;
    const SET_ATTRIBUTES: libc::Ioctl = 0x401c_5820;
    const HAS_COPY_SIZE: u32 = 0x1_0000;
    let mut attributes = [0_u32; 7];
    // SAFETY: the first request writes one `fsxattr`, which is these seven numbers, and the second reads it.
    unsafe {
        if libc::ioctl(file.as_raw_fd(), GET_ATTRIBUTES, &raw mut attributes) == 0 {
            (attributes[0], attributes[4]) = (attributes[0] | HAS_COPY_SIZE, 4096);
            libc::ioctl(file.as_raw_fd(), SET_ATTRIBUTES, &raw const attributes);
        }
    }
}

/// For a file that has been written up to `end`: has the disk begin on it, and takes all but its last 16 MiB out of
/// the page cache, so that the same few pages serve throughout. A failure that this reports, a later sync does not.
pub fn write_behind(file: &File, end: u64) -> io::Result<()> {
    let sync = |length: u64, flags| {
        // SAFETY: it takes no address.
        let status = unsafe { libc::sync_file_range(file.as_raw_fd(), 0, length.cast_signed(), flags) };
        if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
    };
    sync(end, libc::SYNC_FILE_RANGE_WRITE)?;
    let Some(old) = NonZero::new(end.saturating_sub(16 << 20)) else { return Ok(()) };
    sync(old.get(), libc::SYNC_FILE_RANGE_WAIT_BEFORE)?;
    Ok(fadvise(file, 0, Some(old), Advice::DontNeed)?)
}

/// `None` on a filesystem that cannot tell.
pub fn pieces(file: &File) -> Option<Vec<Placed>> {
    const MAP_EXTENTS: libc::Ioctl = 0xc020_660b;
    const SHARED: u64 = 0x2000;
    /// `fiemap`: where to begin, how far to go, flags, and how many extents there are and may be.
    #[repr(C)]
    struct Map(u64, u64, u32, u32, u32, u32, [[u64; 7]; 256]);

    let (mut position, mut pieces) = (0, Vec::new());
    loop {
        let mut map = Map(position, u64::MAX, 0, 0, 256, 0, [[0; 7]; 256]);
        // SAFETY: the kernel writes no more extents than there is said to be room for.
        if unsafe { libc::ioctl(file.as_raw_fd(), MAP_EXTENTS, &raw mut map) } != 0 {
            return None;
        }
        if map.3 == 0 {
            return Some(pieces);
        }
        for &[start, place, length, _, _, flags, _] in &map.6[..map.3 as usize] {
            position = start + length;
            pieces.push(Placed { place: place..place + length, is_shared: flags & SHARED != 0 });
        }
    }
}
