//! The kernel's fanotify events for a tmpfs, or for single inodes of it.
#![expect(unsafe_code, reason = "nix cannot report file handles, and rustix has no fanotify")]

use std::ffi::{CStr, CString};
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd};

use crate::handle::{HANDLE_BYTES, Handle};

/// The events that may mean new data in a file, or new entries in a directory.
const CONTENT_EVENTS: u64 =
    libc::FAN_MODIFY | libc::FAN_CLOSE_WRITE | libc::FAN_CREATE | libc::FAN_DELETE | libc::FAN_MOVE;
const ALL_EVENTS: u64 =
    CONTENT_EVENTS | libc::FAN_ATTRIB | libc::FAN_OPEN | libc::FAN_DELETE_SELF | libc::FAN_ONDIR;

// The layout of an event: a `fanotify_event_metadata`, and a `fanotify_event_info_fid` that ends with the handle.
const MASK_OFFSET: usize = 8;
const THREAD_OFFSET: usize = 20;
const HANDLE_OFFSET: usize = 44;
const EVENT_BYTES: usize = HANDLE_OFFSET + HANDLE_BYTES;

/// One or more things that have happened to an inode. An event about a name is for the name's directory.
pub struct Event {
    pub handle: Handle,
    mask: u64,
}

impl Event {
    pub fn deletes_inode(&self) -> bool {
        self.mask & libc::FAN_DELETE_SELF != 0
    }

    pub fn changes_content(&self) -> bool {
        self.mask & CONTENT_EVENTS != 0
    }

    pub fn changes_attributes(&self) -> bool {
        self.mask & libc::FAN_ATTRIB != 0
    }

    /// Returns whether a file was opened. The kernel does not say whether that was for writing.
    pub fn opens_file(&self) -> bool {
        self.mask & (libc::FAN_OPEN | libc::FAN_ONDIR) == libc::FAN_OPEN
    }
}

/// A queue that drops no event. Its descriptor is readable when it has any.
pub struct Events(File);

impl AsFd for Events {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Events {
    /// Begins to watch the tmpfs that has the directory `root`.
    pub fn watch(root: &File) -> io::Result<Self> {
        let flags = libc::FAN_CLOEXEC
            | libc::FAN_NONBLOCK
            | libc::FAN_UNLIMITED_QUEUE
            | libc::FAN_UNLIMITED_MARKS
            | libc::FAN_REPORT_FID
            | libc::FAN_REPORT_TID;
        // SAFETY: the call takes no pointer.
        let fd = unsafe { libc::fanotify_init(flags, 0) };
        if fd < 0 {
            return Err(io::Error::last_os_error());
        }
        // SAFETY: the call has returned a new descriptor.
        let events = Self(unsafe { File::from_raw_fd(fd) });
        events.mark(libc::FAN_MARK_ADD | libc::FAN_MARK_FILESYSTEM, root, c".")?;
        Ok(events)
    }

    /// Stops watching the whole filesystem. The inodes that were passed to [`Self::watch_inode`] stay watched.
    pub fn unwatch_filesystem(&self, root: &File) {
        // This fails only if it has been done before.
        let _ = self.mark(libc::FAN_MARK_REMOVE | libc::FAN_MARK_FILESYSTEM, root, c".");
    }

    /// Watches the inode of an `O_PATH` descriptor, for as long as the inode exists.
    pub fn watch_inode(&self, inode: &File) -> io::Result<()> {
        self.mark(libc::FAN_MARK_ADD, inode, &CString::new(format!("/proc/self/fd/{}", inode.as_raw_fd()))?)
    }

    fn mark(&self, flags: u32, dir: &File, path: &CStr) -> io::Result<()> {
        // SAFETY: the kernel reads a C string.
        let result = unsafe {
            libc::fanotify_mark(self.0.as_raw_fd(), flags, ALL_EVENTS, dir.as_raw_fd(), path.as_ptr())
        };
        if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
    }

    /// Passes on every event that is queued now, except those that the calling thread has caused by reading.
    pub fn drain(&self, mut handle: impl FnMut(Event)) -> io::Result<()> {
        let own_thread = rustix::thread::gettid().as_raw_pid();
        // Busy writers could keep the queue from ever running empty. The kernel counts only each event's metadata.
        let mut queued =
            rustix::io::ioctl_fionread(&self.0)? / size_of::<libc::fanotify_event_metadata>() as u64;
        let mut buffer = [0; 256 * EVENT_BYTES];
        while queued > 0 {
            let length = match (&self.0).read(&mut buffer) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                length => length?,
            };
            let (events, rest) = buffer[..length].as_chunks::<EVENT_BYTES>();
            if !rest.is_empty()
                || events.iter().any(|event| u32::from_le_bytes(field(event, 0)) as usize != EVENT_BYTES)
            {
                return Err(io::Error::other("the kernel has sent an event that is not about a tmpfs"));
            }
            for bytes in events {
                let mask = u64::from_le_bytes(field(bytes, MASK_OFFSET));
                let event = Event { handle: Handle::from_bytes(field(bytes, HANDLE_OFFSET)), mask };
                if event.deletes_inode() || i32::from_le_bytes(field(bytes, THREAD_OFFSET)) != own_thread {
                    handle(event);
                }
            }
            queued = queued.saturating_sub(events.len() as u64);
        }
        Ok(())
    }
}

fn field<const N: usize>(event: &[u8; EVENT_BYTES], offset: usize) -> [u8; N] {
    *event[offset..].first_chunk().expect("the field lies within the event")
}
