//! Finds the new containers that wait for a file lock of a held container, either in a blocked thread or by trying again and again.
//!
//! The locks on a share are taken on the host, so the guest's kernel does not know who has them. For a file in a share, this module therefore
//! reports any held container that has the file open. The shim then asks the file server.

use std::cell::LazyCell;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};
use smolder_proto::LockWait;

use super::lock_failures::{LockFailureLog, LockFailures};
use crate::container_table::ContainerTable;
use crate::kmsg;
use crate::mountinfo::MountTable;
use crate::system_calls::{Call, ThreadState, threads_of};

/// A container counts as waiting once it has failed to get a lock this often, and for [`MIN_RETRY_TIME`].
const MIN_FAILURES: u64 = 3;
const MIN_RETRY_TIME: Duration = Duration::from_secs(10);
/// A failure keeps the guest awake for this long, so that the shim's searches can see the next attempt.
const AWAKE_AFTER_FAILURE: Duration = Duration::from_secs(60);
/// The most waits that one search reports.
const MAX_WAITS: usize = 64;

/// Records the failed locks for as long as the guest has both a held container and a new one.
#[derive(Default)]
pub struct LockWatch(Option<LockFailureLog>);

/// The containers to search.
#[derive(Default)]
pub struct LockWaitSearch {
    new: Vec<Processes>,
    held: Vec<Processes>,
    /// The containers that were held and have gone on.
    continued: Vec<Processes>,
    /// The failures of the new containers, each with its container's number.
    failures: Vec<(u32, LockFailures)>,
}

/// The processes of one container.
struct Processes {
    container: u32,
    pids: Vec<u32>,
}

/// What tells one file from another in all mount namespaces.
#[derive(PartialEq)]
struct FileId {
    device: u64,
    /// The file's share, if it is in one. A held container gets its locks in a share back only when a new container mounts that same share.
    share: Option<PathBuf>,
    inode: u64,
}

/// One file descriptor of a process.
struct OpenFile {
    id: FileId,
    /// Whether the kernel lists a lock that was taken through the descriptor.
    has_lock: bool,
    /// The descriptor's link in `/proc`.
    link: PathBuf,
}

impl LockWatch {
    /// Begins to record if the container with this number, which is about to start, is a new one beside a held one.
    pub fn note_start(&mut self, containers: &ContainerTable, number: u32) {
        let is_held = containers.get(number).is_ok_and(|container| container.is_held());
        if self.0.is_none() && !is_held && containers.iter().any(|(_, container)| container.is_held()) {
            let log_failure = |error: &_| kmsg::log(&format!("cannot watch for retried locks: {error:#}"));
            self.0 = LockFailureLog::start().inspect_err(log_failure).ok();
        }
    }

    /// Prepares a search. If there is nothing to search for, this also ends the recording.
    pub fn prepare_search(&mut self, containers: &ContainerTable) -> LockWaitSearch {
        let mut search = LockWaitSearch::default();
        if !containers.iter().any(|(_, container)| container.is_held()) {
            self.0 = None;
            return search;
        }
        let mut failures = self.0.as_ref().map(LockFailureLog::read).unwrap_or_default();
        for (number, container) in containers.iter() {
            let processes = Processes { container: number, pids: container.cgroup().pids() };
            if container.is_held() {
                search.held.push(processes);
            } else if container.is_new() {
                let cgroup_id = container.cgroup().path().metadata().map(|cgroup| cgroup.ino()).ok();
                let own = failures.extract_if(.., |failures| Some(failures.cgroup_id) == cgroup_id);
                search.failures.extend(own.map(|failures| (number, failures)));
                search.new.push(processes);
            } else {
                search.continued.push(processes);
            }
        }
        search
    }
}

impl LockWaitSearch {
    /// Returns the waits. Only a helper may call this.
    pub fn run(&self) -> Vec<LockWait> {
        self.find(|failures| {
            failures.count >= MIN_FAILURES && failures.last >= failures.first + MIN_RETRY_TIME
        })
    }

    /// Returns whether a container waits, or may have begun to retry a lock. Only a helper may call this.
    pub fn finds_any(&self) -> bool {
        !self.find(|failures| now() < failures.last + AWAKE_AFTER_FAILURE).is_empty()
    }

    /// `counts_as_wait` decides which failures to look at.
    fn find(&self, counts_as_wait: impl Fn(&LockFailures) -> bool) -> Vec<LockWait> {
        let locked = LazyCell::new(|| self.files_locked_by_held());
        let wait = |container, is_awaited: &dyn Fn(&FileId) -> bool| {
            let (holder, file) = locked.iter().find(|(_, file)| is_awaited(&file.id))?;
            let path = file.link.read_link().ok()?.to_string_lossy().into();
            let share_inode = file.id.share.as_ref().map(|_| file.id.inode);
            Some(LockWait { container, holder: *holder, path, share_inode, ..LockWait::default() })
        };
        let blocked = self.new.iter().flat_map(|Processes { container, pids }| {
            let threads = pids.iter().flat_map(|&pid| blocked_threads(pid));
            threads.filter_map(|(thread, file)| {
                Some(LockWait { thread, ..wait(*container, &|id| *id == file.id)? })
            })
        });
        let lasting = self.failures.iter().filter(|(_, failures)| counts_as_wait(failures));
        let retrying = lasting.filter_map(|(container, failures)| {
            let wait = wait(*container, &|id| (id.device, id.inode) == (failures.device, failures.inode))?;
            Some(LockWait {
                failures: failures.count,
                has_stopped_retrying: has_stopped_retrying(failures, now()),
                ..wait
            })
        });
        blocked.chain(retrying).take(MAX_WAITS).collect()
    }

    /// Returns the files on which a held container may have a lock, each with that container's number.
    fn files_locked_by_held(&self) -> Vec<(u32, OpenFile)> {
        // If a container that has gone on has a share's file open too, the lock may be its own, and it may release the lock.
        let in_use: Vec<_> = self.continued.iter().flat_map(Processes::open_files).collect();
        let may_be_locked = |file: &OpenFile| match file.id.share {
            Some(_) => !in_use.iter().any(|other| other.id == file.id),
            None => file.has_lock,
        };
        let files = self.held.iter().flat_map(|held| held.open_files().map(|file| (held.container, file)));
        files.filter(|(_, file)| may_be_locked(file)).collect()
    }
}

impl Processes {
    fn open_files(&self) -> impl Iterator<Item = OpenFile> {
        self.pids.iter().flat_map(|&pid| {
            let mounts = mounts_of(pid);
            let descriptors = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
            descriptors.filter_map(move |fd| OpenFile::read(pid, fd.file_name().to_str()?, &mounts))
        })
    }
}

impl OpenFile {
    /// Reads `/proc/PID/fdinfo/FD`. A `stat` of the file would need an answer from its share.
    fn read(pid: u32, fd: &str, mounts: &MountTable) -> Option<Self> {
        let info = fs::read_to_string(format!("/proc/{pid}/fdinfo/{fd}")).ok()?;
        let field = |name| info.lines().find_map(|line| line.strip_prefix(name));
        let number = |name| field(name)?.trim().parse::<u64>().ok();
        let mount_id = number("mnt_id:")?;
        let mount = mounts.iter().find(|mount| mount.id == mount_id)?;
        let share = (!mount.is_guest_filesystem()).then(|| mount.root.clone());
        Some(Self {
            id: FileId { device: mount.device, share, inode: number("ino:")? },
            has_lock: field("lock:").is_some(),
            link: format!("/proc/{pid}/fd/{fd}").into(),
        })
    }
}

/// Returns the time by the clock that [`LockFailures`] uses.
fn now() -> Duration {
    Duration::try_from(clock_gettime(ClockId::Monotonic)).unwrap_or_default()
}

/// Returns whether the pause since the last attempt exceeds twice the mean pause by more than a second.
fn has_stopped_retrying(failures: &LockFailures, now: Duration) -> bool {
    let pauses = u32::try_from(failures.count.saturating_sub(1)).unwrap_or(u32::MAX).max(1);
    let mean_pause = failures.last.saturating_sub(failures.first) / pauses;
    now > failures.last + 2 * mean_pause + Duration::from_secs(1)
}

/// Returns the ID of each of a process's threads that is blocked on a lock, and the lock's file.
fn blocked_threads(pid: u32) -> impl Iterator<Item = (u32, OpenFile)> {
    threads_of(pid).filter_map(move |(thread, state)| {
        let ThreadState::InCall(call) = state else { return None };
        let fd = awaited_descriptor(&call)?.to_string();
        Some((thread.as_raw().cast_unsigned(), OpenFile::read(pid, &fd, &mounts_of(pid))?))
    })
}

/// Returns the descriptor of the file whose lock `call` waits for, if it is such a call.
fn awaited_descriptor(call: &Call) -> Option<u64> {
    let [fd, command, ..] = call.arguments;
    let is_wait = call.number == libc::SYS_flock
        || (call.number == libc::SYS_fcntl
            && matches!(command.try_into(), Ok(libc::F_SETLKW | libc::F_OFD_SETLKW)));
    is_wait.then_some(fd)
}

fn mounts_of(pid: u32) -> MountTable {
    MountTable::parse(&fs::read(format!("/proc/{pid}/mountinfo")).unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_container_has_stopped_retrying_only_after_a_pause_that_is_long_for_it() {
        for (count, last, now, has_stopped) in [(13, 12, 14, false), (13, 12, 20, true), (4, 87, 97, false)] {
            let [first, last, now] = [0, last, now].map(Duration::from_secs);
            let failures = LockFailures { cgroup_id: 1, device: 1, inode: 1, count, first, last };
            assert_eq!(has_stopped_retrying(&failures, now), has_stopped);
        }
    }
}
