//! Makes another party's change again through the mount, so that the kernel reports it to `inotify`. The server knows
//! such a [replay](crate::cache) by its event's number, and changes nothing.

use std::ffi::{CStr, OsStr};
use std::fs::File;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::mpsc::Receiver;
use std::time::Duration;

use rustix::fs::{
    AtFlags, CWD, FileType, Gid, Mode, OFlags, ResolveFlags, StatxFlags, Timespec, Timestamps, UTIME_NOW,
    UTIME_OMIT, mkdirat, mknodat, open, openat2, renameat, statat, statx, unlinkat, utimensat,
};
use rustix::io::{Errno, Result};
use rustix::thread::set_thread_res_gid;

use super::kernel;
use super::watchers::watched_inodes;
use crate::notice::{Action, Event};

/// The pause after each look at what is watched. It limits the cost of a host that changes files all the time.
const PAUSE: Duration = Duration::from_millis(50);

/// Replays those of `events` that are about a watched file, until the channel is closed.
pub fn run(device: &File, mount_point: &Path, events: &Receiver<Event>) {
    let Ok(mount) = statx(CWD, mount_point, AtFlags::STATX_DONT_SYNC, StatxFlags::empty()) else { return };
    while let Ok(first) = events.recv() {
        let batch: Vec<_> = [first].into_iter().chain(events.try_iter()).collect();
        let watched = watched_inodes(mount.stx_dev_minor);
        for event in batch.iter().filter(|event| event.inodes.iter().any(|inode| watched.contains(inode))) {
            // A replay fails if the file has changed again meanwhile, and that change has an event of its own.
            let _ = Replay { device, mount_point, event }.run();
        }
        std::thread::sleep(PAUSE);
    }
}

struct Replay<'a> {
    device: &'a File,
    mount_point: &'a Path,
    event: &'a Event,
}

impl Replay<'_> {
    fn run(&self) -> Result<()> {
        let (dir, name) = self.open_parent(&self.event.path, self.event.nodes[0])?;
        match self.event.action {
            Action::Create => {
                self.as_replay(|| mknodat(&dir, name, FileType::RegularFile, Mode::empty(), 0))?
            }
            Action::CreateDir => self.as_replay(|| mkdirat(&dir, name, Mode::empty()))?,
            Action::Delete => self.as_replay(|| unlinkat(&dir, name, AtFlags::empty()))?,
            Action::DeleteDir => self.as_replay(|| unlinkat(&dir, name, AtFlags::REMOVEDIR))?,
            Action::Rename => {
                let (new_dir, new_name) = self.open_parent(&self.event.new_path, self.event.nodes[2])?;
                self.as_replay(|| renameat(&dir, name, &new_dir, new_name))?;
                look_up_again(&new_dir, new_name);
            }
            Action::Modify | Action::ChangeAttributes | Action::CloseAfterWriting => {
                return self.write(&dir, name);
            }
        }
        look_up_again(&dir, name);
        Ok(())
    }

    fn write(&self, dir: &OwnedFd, name: &OsStr) -> Result<()> {
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let file = openat2(dir, name, flags, Mode::empty(), ResolveFlags::BENEATH)?;
        let path = format!("/proc/self/fd/{}", file.as_raw_fd());
        if self.event.action == Action::CloseAfterWriting {
            if !FileType::from_raw_mode(rustix::fs::fstat(&file)?.st_mode).is_file() {
                return Ok(());
            }
            return self.as_replay(|| open(&path, OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty()).map(drop));
        }
        // The kernel reports a new time of modification alone as a write, and two new times as new attributes.
        let access = if self.event.action == Action::Modify { UTIME_OMIT } else { UTIME_NOW };
        let [last_access, last_modification] =
            [access, UTIME_NOW].map(|tv_nsec| Timespec { tv_sec: 0, tv_nsec });
        let times = Timestamps { last_access, last_modification };
        // The reply has the new mtime, so the kernel would keep its stale pages. They are dropped before the event, so
        // that watchers read the new data, and again after it.
        let drop_pages = || kernel::invalidate_contents(self.device, self.event.nodes[1]).unwrap_or_default();
        drop_pages();
        self.as_replay(|| utimensat(CWD, &path, &times, AtFlags::empty())).map(|()| drop_pages())
    }

    /// Opens the directory of `path`, whose node is `parent`. Returns it with the file's name, which the kernel has to
    /// ask the server for again.
    fn open_parent<'a>(&self, path: &'a CStr, parent: u64) -> Result<(OwnedFd, &'a OsStr)> {
        let relative = Path::new(OsStr::from_bytes(path.to_bytes()));
        let name = relative.file_name().ok_or(Errno::INVAL)?;
        let dir: PathBuf = self.mount_point.join(relative).with_file_name(".");
        let dir =
            openat2(CWD, dir, OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), ResolveFlags::NO_SYMLINKS)?;
        let _ =
            kernel::invalidate_entry(self.device, parent, &path[path.count_bytes() - name.len()..], false);
        Ok((dir, name))
    }

    /// Runs `call` with the event's number as this thread's group ID, which marks its requests.
    fn as_replay(&self, call: impl FnOnce() -> Result<()>) -> Result<()> {
        set_thread_res_gid(None, Gid::from_raw_unchecked(self.event.number), None)?;
        let result = call();
        set_thread_res_gid(None, Gid::ROOT, None)?;
        result
    }
}

/// Has the kernel replace what the replay has shown it by the real file.
fn look_up_again(dir: &OwnedFd, name: &OsStr) {
    let _ = statat(dir, name, AtFlags::SYMLINK_NOFOLLOW);
}
