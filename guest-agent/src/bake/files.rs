//! Cleans a frozen container's files for a template. Nothing else runs, so nothing changes underfoot.
//!
//! It keeps to the container's root and its tmpfs mounts. A bind mount is the host's, and to touch
//! one would have the agent wait for itself.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{CStr, OsStr};
use std::fs::{self, File};
use std::io::Read;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rustix::fs::{AtFlags, CWD, Dir, FileType, Mode, OFlags, StatxFlags, openat, statx, unlinkat};
use rustix::io::Errno;
use rustix::process::Pid;
use smolder_proto::Response;

use crate::mounts::{Mounted, STAGED};

const TEMPORARY: [&str; 3] = ["/tmp", "/var/tmp", "/dev/shm"];
const HISTORIES: [&str; 8] = [
    ".ash_history",
    ".bash_history",
    ".history",
    ".node_repl_history",
    ".python_history",
    ".sh_history",
    ".zsh_history",
    "fish_history",
];
const DEEPEST: usize = 512;
/// The report must fit one message.
const MAX_NAMED: usize = 100;
const MAX_TEXT: usize = 400;

struct Cleaner<'a> {
    /// The type and place of each of the container's mounts, by its ID.
    mounts: BTreeMap<u64, (String, PathBuf)>,
    /// As the container numbers them.
    pids: BTreeSet<String>,
    report: &'a mut Response,
}

fn note(list: &mut Vec<String>, text: String) {
    if list.len() < MAX_NAMED {
        list.push(text.chars().take(MAX_TEXT).collect());
    }
}

fn open_folder(parent: &OwnedFd, name: &CStr) -> rustix::io::Result<OwnedFd> {
    openat(parent, name, OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())
}

fn field(pid: u32, name: &str) -> Option<String> {
    let status = String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/status")).ok()?).into_owned();
    Some(status.lines().find_map(|line| line.strip_prefix(name))?.rsplit('\t').next()?.into())
}

/// `first` is the container's first process, and `pids` are all of them.
pub fn clean(first: Pid, upper: &str, pids: &[u32], report: &mut Response) -> Result<()> {
    let process = format!("/proc/{}", first.as_raw_pid());
    let mounts = Mounted::list(&fs::read(format!("{process}/mountinfo"))?).into_iter();
    // Beneath a staged directory lies a bind mount.
    let mounts = mounts
        .filter(|mount| mount.source != STAGED)
        .map(|mount| (mount.id, (mount.kind, mount.point)))
        .collect();
    let [root, upper] =
        [&format!("{process}/root"), upper].map(|path| openat(CWD, path, OFlags::DIRECTORY, Mode::empty()));
    let mut cleaner =
        Cleaner { mounts, pids: pids.iter().filter_map(|&pid| field(pid, "NSpid:")).collect(), report };
    cleaner.walk(&root?, Some(&upper?), "/".as_ref(), false)?;

    let name = |&pid: &u32| Some(format!("{} ({})", field(pid, "Name:")?, field(pid, "NSpid:")?));
    for pid in pids {
        let (Some(name), deleted) = (name(pid), deleted_files(*pid)) else { continue };
        for path in deleted {
            note(
                &mut report.warnings,
                format!("{name} still has the removed file {path} open, so its content stays"),
            );
        }
    }
    let names = pids.iter().filter_map(name).collect::<Vec<_>>().join(", ");
    let last =
        format!("secrets and random state inside live processes stay, and every clone has the same: {names}");
    report.warnings.push(last.chars().take(MAX_TEXT).collect());
    Ok(())
}

fn deleted_files(pid: u32) -> BTreeSet<String> {
    let links =
        ["fd", "map_files"].into_iter().flat_map(|folder| fs::read_dir(format!("/proc/{pid}/{folder}")));
    let targets = links.flatten().filter_map(|link| fs::read_link(link.ok()?.path()).ok());
    let deleted =
        targets.filter_map(|target| Some(target.to_string_lossy().strip_suffix(" (deleted)")?.to_owned()));
    // These are a process's own memory, and were never files.
    deleted
        .filter(|path| !["/memfd:", "/dev/zero", "/SYSV", "/["].iter().any(|own| path.starts_with(own)))
        .collect()
}

impl Cleaner<'_> {
    /// `changed` lists what is not the image's own. With `empties`, everything goes.
    fn walk(
        &mut self,
        folder: &OwnedFd,
        changed: Option<&OwnedFd>,
        path: &Path,
        empties: bool,
    ) -> Result<()> {
        ensure!(path.iter().count() < DEEPEST, "a folder lies more than {DEEPEST} deep");
        let entries = Dir::read_from(folder)?.collect::<Result<Vec<_>, _>>()?;
        for name in
            entries.iter().map(|entry| entry.file_name()).filter(|&name| name != c"." && name != c"..")
        {
            let path = path.join(OsStr::from_bytes(name.to_bytes()));
            let is_temporary = TEMPORARY.iter().any(|temporary| path == Path::new(temporary));
            let flags = AtFlags::SYMLINK_NOFOLLOW | AtFlags::STATX_DONT_SYNC;
            let status = statx(folder, name, flags, StatxFlags::TYPE | StatxFlags::MNT_ID)
                .with_context(|| format!("cannot look at {path:?}"))?;
            let kind = FileType::from_raw_mode(status.stx_mode.into());
            let (filesystem, place) = self.mounts.get(&status.stx_mnt_id).cloned().unwrap_or_default();
            if !matches!(&*filesystem, "overlay" | "tmpfs") || (is_temporary && kind != FileType::Directory) {
                if is_temporary || empties {
                    let text = format!("{} is a link or a bind mount, and is not emptied", path.display());
                    note(&mut self.report.warnings, text);
                }
                continue;
            }
            if kind == FileType::Directory {
                let inside = open_folder(folder, name)?;
                let changed = match &*filesystem {
                    "tmpfs" => Some(inside.try_clone()?),
                    _ => changed.and_then(|changed| open_folder(changed, name).ok()),
                };
                let mut tmpfses = self.mounts.values().filter(|(kind, _)| kind == "tmpfs");
                let leads_on = TEMPORARY.iter().any(|temporary| Path::new(temporary).starts_with(&path))
                    || tmpfses.any(|(_, place)| place.starts_with(&path));
                if empties || leads_on || changed.is_some() {
                    self.walk(&inside, changed.as_ref(), &path, empties || is_temporary)?;
                }
            }
            let is_own = || {
                filesystem == "tmpfs"
                    || changed.is_some_and(|changed| statx(changed, name, flags, StatxFlags::TYPE).is_ok())
            };
            if place != path && (empties || is_own() && self.is_stale(folder, name, kind)) {
                let flags = if kind == FileType::Directory { AtFlags::REMOVEDIR } else { AtFlags::empty() };
                self.report_removal(&path, unlinkat(folder, name, flags));
            }
        }
        Ok(())
    }

    fn report_removal(&mut self, path: &Path, removed: rustix::io::Result<()>) {
        match removed {
            Ok(()) => {
                self.report.removed_count += 1;
                note(&mut self.report.removed, path.display().to_string());
            }
            // What stays in it has been told of.
            Err(Errno::NOTEMPTY) => {}
            Err(error) => {
                note(&mut self.report.warnings, format!("cannot remove {}: {error}", path.display()))
            }
        }
    }

    fn is_stale(&self, folder: &OwnedFd, name: &CStr, kind: FileType) -> bool {
        let open = |flags| openat(folder, name, flags | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty());
        match kind {
            FileType::RegularFile if name.to_bytes().ends_with(b".pid") => {
                let mut text = String::new();
                let _ = open(OFlags::RDONLY).map(|file| File::from(file).take(64).read_to_string(&mut text));
                let pid = text.split_whitespace().next().and_then(|pid| pid.parse::<u32>().ok());
                pid.is_some_and(|pid| !self.pids.contains(&pid.to_string()))
            }
            FileType::RegularFile => HISTORIES.iter().any(|history| history.as_bytes() == name.to_bytes()),
            // Unlike a stream's, a datagram socket's connect is not seen by whoever listens there.
            FileType::Socket => open(OFlags::PATH).is_ok_and(|socket| {
                let probe = std::os::unix::net::UnixDatagram::unbound();
                let reached =
                    probe.and_then(|probe| probe.connect(format!("/proc/self/fd/{}", socket.as_raw_fd())));
                reached.is_err_and(|error| error.kind() == std::io::ErrorKind::ConnectionRefused)
            }),
            _ => false,
        }
    }
}
