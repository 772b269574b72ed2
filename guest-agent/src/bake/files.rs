//! Removes a frozen container's temporary and stale files. No process runs, so no file changes meanwhile.
//!
//! The walk stays on the container's root and its tmpfs mounts. The files of a share belong to the host, and
//! the agent would deadlock if it touched one.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{CStr, OsStr};
use std::fs::{self, File};
use std::io::{ErrorKind, Read};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixDatagram;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rustix::fs::{AtFlags, CWD, Dir, FileType, Mode, OFlags, StatxFlags, openat, statx, unlinkat};
use rustix::io::Errno;
use rustix::process::Pid;
use smolder_proto::Response;

use crate::mountinfo::MountTable;

/// The directories that are emptied.
const TEMPORARY_DIRS: [&str; 3] = ["/tmp", "/var/tmp", "/dev/shm"];
/// The names of the history files of shells and interpreters, which are removed wherever they are.
const HISTORY_FILES: [&str; 8] = [
    ".ash_history",
    ".bash_history",
    ".history",
    ".node_repl_history",
    ".python_history",
    ".sh_history",
    ".zsh_history",
    "fish_history",
];
/// The prefixes of what `/proc` shows as deleted files, but is only a process's own memory.
const ANONYMOUS_MEMORY: [&str; 4] = ["/memfd:", "/dev/zero", "/SYSV", "/["];

const MAX_DEPTH: usize = 512;
// The report must fit in one message.
const MAX_REPORT_LINES: usize = 100;
const MAX_LINE_CHARS: usize = 400;

/// With these flags, `statx` neither follows a link nor asks the host about the mount point of a share.
const STATX_FLAGS: AtFlags = AtFlags::SYMLINK_NOFOLLOW.union(AtFlags::STATX_DONT_SYNC);

/// Cleans one container, and adds to `report` what was removed and what could not be cleaned.
///
/// `upper` is the path of the root's upper, and `pids` are all processes of the container.
pub fn clean_files(init_pid: Pid, upper: &str, pids: &[u32], report: &mut Response) -> Result<()> {
    let proc_dir = format!("/proc/{}", init_pid.as_raw_pid());
    let mounts = read_cleanable_mounts(&proc_dir)?;
    let root = openat(CWD, format!("{proc_dir}/root"), OFlags::DIRECTORY, Mode::empty())?;
    let upper = openat(CWD, upper, OFlags::DIRECTORY, Mode::empty())?;
    let living_pids = pids.iter().filter_map(|&pid| status_field(pid, "NSpid:")).collect();

    let mut cleaner = Cleaner { mounts, living_pids, report };
    cleaner.clean_directory(&Directory {
        fd: &root,
        upper: Some(&upper),
        path: Path::new("/"),
        is_emptied: false,
    })?;
    warn_about_processes(pids, &mut report.warnings);
    Ok(())
}

/// A mount that the walk may enter.
#[derive(Clone)]
struct CleanableMount {
    mount_point: PathBuf,
    /// Whether the mount is a tmpfs. Otherwise it is the root's overlay.
    is_tmpfs: bool,
}

/// Returns the container's overlay and tmpfs mounts by their IDs. Staged directories are not among them.
fn read_cleanable_mounts(proc_dir: &str) -> Result<BTreeMap<u64, CleanableMount>> {
    let table = MountTable::parse(&fs::read(format!("{proc_dir}/mountinfo"))?);
    let mut mounts = BTreeMap::new();
    for mount in table.iter() {
        let is_tmpfs = mount.fs_type == "tmpfs";
        if is_tmpfs || mount.fs_type == "overlay" {
            mounts.insert(mount.id, CleanableMount { mount_point: mount.mount_point.clone(), is_tmpfs });
        }
    }
    Ok(mounts)
}

/// A directory that the walk has reached.
struct Directory<'a> {
    fd: &'a OwnedFd,
    /// The directory that lists which entries do not come from the image: the counterpart in the upper, or
    /// in a tmpfs the directory itself. `None` if all entries come from the image.
    upper: Option<&'a OwnedFd>,
    /// The path in the container.
    path: &'a Path,
    /// Whether every entry is removed, and not only the stale ones.
    is_emptied: bool,
}

/// The state of the walk through one container.
struct Cleaner<'a> {
    mounts: BTreeMap<u64, CleanableMount>,
    /// The PIDs of the container's processes, in its own PID namespace.
    living_pids: BTreeSet<String>,
    report: &'a mut Response,
}

impl Cleaner<'_> {
    fn clean_directory(&mut self, directory: &Directory) -> Result<()> {
        ensure!(directory.path.iter().count() < MAX_DEPTH, "a directory lies more than {MAX_DEPTH} deep");
        let entries = Dir::read_from(directory.fd)?.collect::<Result<Vec<_>, _>>()?;
        for name in entries.iter().map(|entry| entry.file_name()) {
            if name != c"." && name != c".." {
                self.clean_entry(directory, name)?;
            }
        }
        Ok(())
    }

    /// Cleans what lies beneath an entry, and then removes the entry if it is temporary or stale.
    fn clean_entry(&mut self, parent: &Directory, name: &CStr) -> Result<()> {
        let path = parent.path.join(OsStr::from_bytes(name.to_bytes()));
        let is_temporary_dir = TEMPORARY_DIRS.iter().any(|temporary| path == Path::new(temporary));
        let metadata = statx(parent.fd, name, STATX_FLAGS, StatxFlags::TYPE | StatxFlags::MNT_ID)
            .with_context(|| format!("cannot look at {path:?}"))?;
        let file_type = FileType::from_raw_mode(metadata.stx_mode.into());
        let is_directory = file_type == FileType::Directory;
        let is_emptied = parent.is_emptied || is_temporary_dir;

        let mount = match self.mounts.get(&metadata.stx_mnt_id) {
            Some(mount) if is_directory || !is_temporary_dir => mount.clone(),
            _ => {
                if is_emptied {
                    let warning = format!("{} is a link or a bind mount, and is not emptied", path.display());
                    push_line(&mut self.report.warnings, &warning);
                }
                return Ok(());
            }
        };

        if is_directory {
            let fd = open_directory(parent.fd, name)?;
            let upper = if mount.is_tmpfs {
                Some(fd.try_clone()?)
            } else {
                parent.upper.and_then(|upper| open_directory(upper, name).ok())
            };
            if parent.is_emptied || upper.is_some() || self.leads_to_scratch_space(&path) {
                self.clean_directory(&Directory { fd: &fd, upper: upper.as_ref(), path: &path, is_emptied })?;
            }
        }

        if mount.mount_point == path {
            return Ok(());
        }
        let is_written_by_container = || {
            mount.is_tmpfs
                || parent.upper.is_some_and(|upper| statx(upper, name, STATX_FLAGS, StatxFlags::TYPE).is_ok())
        };
        if parent.is_emptied || (is_written_by_container() && self.is_stale(parent.fd, name, file_type)) {
            let flags = if is_directory { AtFlags::REMOVEDIR } else { AtFlags::empty() };
            self.report_removal(&path, unlinkat(parent.fd, name, flags));
        }
        Ok(())
    }

    /// Returns whether a temporary directory or a tmpfs lies at or beneath `path`.
    fn leads_to_scratch_space(&self, path: &Path) -> bool {
        TEMPORARY_DIRS.iter().any(|temporary| Path::new(temporary).starts_with(path))
            || self.mounts.values().any(|mount| mount.is_tmpfs && mount.mount_point.starts_with(path))
    }

    fn report_removal(&mut self, path: &Path, result: rustix::io::Result<()>) {
        match result {
            Ok(()) => {
                self.report.removed_count += 1;
                push_line(&mut self.report.removed, &path.display().to_string());
            }
            // Whatever remains in the directory already has a warning of its own.
            Err(Errno::NOTEMPTY) => {}
            Err(error) => {
                push_line(&mut self.report.warnings, &format!("cannot remove {}: {error}", path.display()));
            }
        }
    }

    /// Returns whether an entry is the PID file of a dead process, a history file, or an unbound socket.
    fn is_stale(&self, parent: &OwnedFd, name: &CStr, file_type: FileType) -> bool {
        match file_type {
            FileType::RegularFile if name.to_bytes().ends_with(b".pid") => {
                read_pid_file(parent, name).is_some_and(|pid| !self.living_pids.contains(&pid.to_string()))
            }
            FileType::RegularFile => {
                HISTORY_FILES.iter().any(|history| history.as_bytes() == name.to_bytes())
            }
            FileType::Socket => is_unbound_socket(parent, name),
            _ => false,
        }
    }
}

fn open_entry(parent: &OwnedFd, name: &CStr, flags: OFlags) -> rustix::io::Result<OwnedFd> {
    openat(parent, name, flags | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())
}

fn open_directory(parent: &OwnedFd, name: &CStr) -> rustix::io::Result<OwnedFd> {
    open_entry(parent, name, OFlags::DIRECTORY)
}

fn read_pid_file(parent: &OwnedFd, name: &CStr) -> Option<u32> {
    let file = File::from(open_entry(parent, name, OFlags::RDONLY).ok()?);
    let mut text = String::new();
    let _ = file.take(64).read_to_string(&mut text);
    text.split_whitespace().next()?.parse().ok()
}

/// Returns whether no socket is bound to a socket file. The probe is a datagram socket, because a listener
/// would see the connection of a stream socket.
fn is_unbound_socket(parent: &OwnedFd, name: &CStr) -> bool {
    let Ok(socket) = open_entry(parent, name, OFlags::PATH) else { return false };
    UnixDatagram::unbound()
        .and_then(|probe| probe.connect(format!("/proc/self/fd/{}", socket.as_raw_fd())))
        .is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused)
}

/// Warns of what the living processes keep: removed files that are still open, and their own memory.
fn warn_about_processes(pids: &[u32], warnings: &mut Vec<String>) {
    let mut names = Vec::new();
    for &pid in pids {
        let Some(name) = describe_process(pid) else { continue };
        for path in deleted_open_files(pid) {
            push_line(
                warnings,
                &format!("{name} still has the removed file {path} open, so its content stays"),
            );
        }
        names.push(name);
    }
    let names = names.join(", ");
    // This warning is always given, even if the report is full.
    warnings.push(truncate(&format!(
        "secrets and random state inside live processes stay, and every clone has the same: {names}"
    )));
}

/// Returns a process's name, with its PID in the container.
fn describe_process(pid: u32) -> Option<String> {
    Some(format!("{} ({})", status_field(pid, "Name:")?, status_field(pid, "NSpid:")?))
}

/// Returns the last value on the line of `/proc/PID/status` that starts with `key`.
fn status_field(pid: u32, key: &str) -> Option<String> {
    let status = fs::read(format!("/proc/{pid}/status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    let values = status.lines().find_map(|line| line.strip_prefix(key))?;
    Some(values.rsplit('\t').next()?.into())
}

/// Returns the paths of the deleted files that a process has open or mapped.
fn deleted_open_files(pid: u32) -> BTreeSet<String> {
    let mut paths = BTreeSet::new();
    for directory in ["fd", "map_files"] {
        for link in fs::read_dir(format!("/proc/{pid}/{directory}")).into_iter().flatten().flatten() {
            if let Ok(target) = fs::read_link(link.path())
                && let Some(path) = target.to_string_lossy().strip_suffix(" (deleted)")
                && !ANONYMOUS_MEMORY.iter().any(|prefix| path.starts_with(prefix))
            {
                paths.insert(path.to_owned());
            }
        }
    }
    paths
}

/// Adds a line to one of the report's lists, unless the list is full.
fn push_line(lines: &mut Vec<String>, line: &str) {
    if lines.len() < MAX_REPORT_LINES {
        lines.push(truncate(line));
    }
}

fn truncate(line: &str) -> String {
    line.chars().take(MAX_LINE_CHARS).collect()
}
