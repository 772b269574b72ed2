//! Keeps free space in the backing file's filesystem, for writers that do not say how much they will write.

use std::convert::Infallible;
use std::io;
use std::os::fd::AsFd;
use std::path::Path;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::fanotify::{EventFFlags, Fanotify, InitFlags, MarkFlags, MaskFlags};
use smolder_config::MIB;

use super::file::{BackingFile, STEP_BYTES};

/// The free space that the filesystem keeps. If the host is nearly full, the target is half of the free space in both filesystems
/// together.
pub(super) const HEADROOM_BYTES: u64 = 2048 * MIB;
/// The free space is checked at most this often.
const MIN_INTERVAL: Duration = Duration::from_millis(100);
/// How long surplus space stays before the host gets it back. Files that come and go then cause no resizing.
const SHRINK_DELAY: Duration = Duration::from_secs(20);

/// Repairs the file, and then resizes the filesystem as files are written and deleted. `report` gets each failure to do so, which is tried again later.
pub fn keep_headroom(
    backing: &BackingFile,
    root: &Path,
    report: impl Fn(io::Error),
) -> io::Result<Infallible> {
    let changes = watch(root)?;
    let mut surplus_since = None;
    let mut has_changed = false;
    let mut is_repaired = false;
    loop {
        let repaired = if is_repaired { Ok(()) } else { backing.repair() };
        is_repaired = repaired.is_ok();
        let is_settled = repaired.and(resize(backing, &mut surplus_since)).unwrap_or_else(|error| {
            report(error);
            std::thread::sleep(SHRINK_DELAY);
            false
        });
        std::thread::sleep(MIN_INTERVAL);
        // XFS frees a deleted file's blocks a while after the event, so one more check follows the last event.
        let timeout = (has_changed || !is_settled).then_some(SHRINK_DELAY / 4);
        has_changed = wait_for_change(&changes, timeout)?;
    }
}

/// Grows or shrinks the filesystem if that is due. Returns whether its free space was as it should be.
fn resize(backing: &BackingFile, surplus_since: &mut Option<Instant>) -> io::Result<bool> {
    let free_bytes = backing.free_bytes()?;
    let wanted_bytes = HEADROOM_BYTES.min(free_bytes.midpoint(backing.spare_bytes()?));
    if free_bytes > wanted_bytes + 2 * STEP_BYTES && backing.claimed_bytes() == 0 {
        if surplus_since.get_or_insert_with(Instant::now).elapsed() >= SHRINK_DELAY {
            backing.shrink_to_free(wanted_bytes + STEP_BYTES)?;
            *surplus_since = None;
        }
        return Ok(false);
    }
    *surplus_since = None;
    if free_bytes < wanted_bytes {
        backing.grow_to_free(wanted_bytes)?;
    }
    Ok((HEADROOM_BYTES..=HEADROOM_BYTES + 2 * STEP_BYTES).contains(&free_bytes))
}

fn watch(root: &Path) -> io::Result<Fanotify> {
    // With this flag the kernel opens no file for an event, and can report deletions.
    let by_file_handle = InitFlags::from_bits_retain(nix::libc::FAN_REPORT_FID);
    let flags = InitFlags::FAN_CLOEXEC | InitFlags::FAN_NONBLOCK | by_file_handle;
    let changes = Fanotify::init(flags, EventFFlags::O_RDONLY)?;
    changes.mark(
        MarkFlags::FAN_MARK_ADD | MarkFlags::FAN_MARK_FILESYSTEM,
        MaskFlags::FAN_MODIFY | MaskFlags::FAN_CREATE | MaskFlags::FAN_DELETE | MaskFlags::FAN_DELETE_SELF,
        nix::fcntl::AT_FDCWD,
        Some(root),
    )?;
    Ok(changes)
}

/// Returns whether a file has changed since the last call, or changes before the timeout.
fn wait_for_change(changes: &Fanotify, timeout: Option<Duration>) -> io::Result<bool> {
    let timeout = timeout.and_then(|timeout| timeout.try_into().ok()).unwrap_or(PollTimeout::NONE);
    if poll(&mut [PollFd::new(changes.as_fd(), PollFlags::POLLIN)], timeout) == Ok(0) {
        return Ok(false);
    }
    // One read empties the queue unless a great many files have changed. The next call then returns at once.
    match nix::unistd::read(changes, &mut vec![0; 256 << 10]) {
        Ok(_) | Err(Errno::EAGAIN | Errno::EINTR) => Ok(true),
        Err(error) => Err(error.into()),
    }
}
