//! Finds the threads of new containers that wait for a file lock of a held container.
//!
//! The locks on a share are taken on the host, so the guest's kernel does not know who has them. For a file in a share, this module therefore
//! reports any held container that has the file open. The shim then asks the file server.

use std::fs;
use std::path::PathBuf;

use smolder_proto::LockWait;

use crate::container_table::ContainerTable;
use crate::mountinfo::MountTable;
use crate::system_calls::{Call, ThreadState, threads_of};

/// The containers to search, each as its number and the PIDs of its processes.
#[derive(Default)]
pub struct LockWaitSearch {
    new: Vec<(u32, Vec<u32>)>,
    held: Vec<(u32, Vec<u32>)>,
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
}

impl LockWaitSearch {
    pub fn new(containers: &ContainerTable) -> Self {
        let mut search = Self::default();
        if !containers.iter().any(|(_, container)| container.is_held()) {
            return search;
        }
        for (number, container) in containers.iter() {
            if container.is_held() {
                search.held.push((number, container.cgroup().pids()));
            } else if container.is_new() {
                search.new.push((number, container.cgroup().pids()));
            }
        }
        search
    }

    /// Returns the first wait of each new container that has one. Only a helper may call this.
    pub fn run(&self) -> Vec<LockWait> {
        let first_wait = |(container, pids): &(u32, Vec<u32>)| {
            pids.iter().find_map(|&pid| self.find_wait(*container, pid))
        };
        self.new.iter().filter_map(first_wait).collect()
    }

    fn find_wait(&self, container: u32, pid: u32) -> Option<LockWait> {
        threads_of(pid).find_map(|(thread, state)| {
            let ThreadState::InCall(call) = state else { return None };
            let fd = awaited_descriptor(&call)?.to_string();
            let file = OpenFile::read(pid, &fd, &mounts_of(pid))?;
            let (holder, _) =
                self.held.iter().find(|(_, pids)| pids.iter().any(|&pid| may_have_lock(pid, &file.id)))?;
            let path = fs::read_link(format!("/proc/{pid}/fd/{fd}")).ok()?.to_string_lossy().into();
            Some(LockWait {
                container,
                thread: thread.as_raw().cast_unsigned(),
                holder: *holder,
                path,
                share_inode: file.id.share.map(|_| file.id.inode),
            })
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
        })
    }
}

/// Returns the descriptor of the file whose lock `call` waits for, if it is such a call.
fn awaited_descriptor(call: &Call) -> Option<u64> {
    let [fd, command, ..] = call.arguments;
    let is_wait = call.number == libc::SYS_flock
        || (call.number == libc::SYS_fcntl
            && matches!(command.try_into(), Ok(libc::F_SETLKW | libc::F_OFD_SETLKW)));
    is_wait.then_some(fd)
}

fn may_have_lock(pid: u32, wanted: &FileId) -> bool {
    let mounts = mounts_of(pid);
    let descriptors = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
    descriptors
        .filter_map(|fd| OpenFile::read(pid, fd.file_name().to_str()?, &mounts))
        .any(|file| file.id == *wanted && (file.has_lock || file.id.share.is_some()))
}

fn mounts_of(pid: u32) -> MountTable {
    MountTable::parse(&fs::read(format!("/proc/{pid}/mountinfo")).unwrap_or_default())
}
