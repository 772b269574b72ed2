//! A container's cgroup: its limits, its statistics and its freezer.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rustix::fs::{Mode, OFlags, openat};
use rustix::process::Pid;
use smolder_proto::Limits;

use crate::memory;

/// The root cgroup, in which the agent and its helpers run.
pub const ROOT: &str = "/sys/fs/cgroup";

/// The parent of all containers' cgroups. Their cgroup namespaces hide it from them.
pub const CONTAINERS: &str = "/sys/fs/cgroup/containers";
/// How far below the root cgroup a container's cgroup lies. The eBPF programs find a process's container by this.
pub const CONTAINER_LEVEL: i32 = 2;
/// The memory that the containers must leave, so that the agent can still save the files of a container
/// that has run out of memory.
const AGENT_RESERVE_KIB: u64 = 8 << 10;

/// Creates the parent of the containers' cgroups, and limits their total memory. Container 0's cgroup is created
/// now too, which spares every start that work.
pub fn prepare() -> Result<()> {
    fs::create_dir(CONTAINERS)?;
    // As under runc, a container that manages its own cgroups gets every controller that the kernel has.
    let controllers = fs::read_to_string(Path::new(ROOT).join("cgroup.controllers"))?;
    let enable_all: Vec<_> = controllers.split_whitespace().map(|name| format!("+{name}")).collect();
    for cgroup in [ROOT, CONTAINERS] {
        fs::write(Path::new(cgroup).join("cgroup.subtree_control"), enable_all.join(" "))?;
    }
    fs::create_dir(path_of(0))?;
    let [available_kib] = memory::read_meminfo(["MemAvailable:"])?;
    let limit_kib = available_kib.saturating_sub(AGENT_RESERVE_KIB);
    Ok(fs::write(Path::new(CONTAINERS).join("memory.max"), format!("{limit_kib}K"))?)
}

/// Freezes or thaws all containers, whatever their own cgroups say. A container that is frozen itself stays so.
pub fn set_all_frozen(is_frozen: bool) -> Result<()> {
    Ok(fs::write(Path::new(CONTAINERS).join("cgroup.freeze"), if is_frozen { "1" } else { "0" })?)
}

/// Returns the CPU time that all containers have used.
pub fn total_cpu_micros() -> Result<u64> {
    read_key(&File::open(Path::new(CONTAINERS).join("cpu.stat"))?, "usage_usec")
}

/// Moves the calling process into `cgroup`.
pub fn enter(cgroup: BorrowedFd) -> Result<()> {
    let procs = openat(cgroup, "cgroup.procs", OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())?;
    rustix::io::write(procs, b"0").context("cannot join the container's cgroup")?;
    Ok(())
}

/// Returns the PIDs of the processes in a cgroup and in its descendants.
pub fn pids_in(top: &Path) -> Vec<u32> {
    let mut pids = Vec::new();
    for cgroup in with_descendants(top.into()) {
        let procs = fs::read_to_string(cgroup.join("cgroup.procs")).unwrap_or_default();
        pids.extend(procs.lines().filter_map(|line| line.parse::<u32>().ok()));
    }
    pids
}

/// Returns the path of a container's cgroup.
pub fn path_of(container: u32) -> PathBuf {
    Path::new(CONTAINERS).join(container.to_string())
}

/// The cgroup of one container. Its descriptor is that of its directory.
pub struct Cgroup {
    path: PathBuf,
    directory: File,
    events: File,
    memory_events: File,
    /// The count of OOM kills when `memory.events` was last read.
    oom_kills: u64,
    /// For a container whose upper spills, the limit on swap that its spec gives. The kernel is not told of it.
    swap_limit: Option<u64>,
}

impl AsFd for Cgroup {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.directory.as_fd()
    }
}

impl Cgroup {
    pub fn create(container: u32, spills: bool) -> Result<Self> {
        let path = path_of(container);
        fs::create_dir_all(&path).context("cannot create the cgroup")?;
        let directory = File::open(&path)?;
        let memory_events = File::open(path.join("memory.events"))?;
        let events = File::open(path.join("cgroup.events"))?;
        Ok(Self {
            path,
            directory,
            events,
            memory_events,
            oom_kills: 0,
            swap_limit: spills.then_some(u64::MAX),
        })
    }

    /// Removes the cgroups that a removed container has left. Returns false while one still has a process.
    pub fn remove(container: u32) -> bool {
        let path = path_of(container);
        !path.exists() || with_descendants(path).iter().rev().all(|cgroup| fs::remove_dir(cgroup).is_ok())
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Opens the nested cgroup that an exec must join. Returns `None` if the exec can join the container's cgroup.
    ///
    /// A cgroup that has given controllers to its children can hold no process. An exec then joins the cgroup of the
    /// init process, as under runc.
    pub fn open_for_exec(&self, init: Pid) -> Result<Option<File>> {
        if fs::read(self.path.join("cgroup.subtree_control"))?.trim_ascii().is_empty() {
            return Ok(None);
        }
        let line = fs::read(format!("/proc/{}/cgroup", init.as_raw_pid()))?;
        let relative = line.strip_prefix(b"0::/").and_then(|rest| rest.strip_suffix(b"\n"));
        let path = Path::new(ROOT).join(OsStr::from_bytes(relative.unwrap_or_default()));
        ensure!(path.starts_with(&self.path), "the init process has left the container's cgroup");
        Ok(Some(File::open(path)?))
    }

    /// Returns how much the processes of a container whose upper spills may swap.
    pub fn swap_limit(&self) -> u64 {
        self.swap_limit.unwrap_or(u64::MAX)
    }

    pub fn set_limits(&mut self, limits: &Limits) -> Result<()> {
        for file in &limits.files {
            match &mut self.swap_limit {
                Some(limit) if file.name == "memory.swap.max" => {
                    *limit = file.value.trim().parse().unwrap_or(u64::MAX)
                }
                _ => self.write(&file.name, &file.value)?,
            }
        }
        Ok(())
    }

    /// Returns the contents of the named files, and leaves out any file that this kernel lacks.
    pub fn read_files(&self, names: &[String]) -> BTreeMap<String, String> {
        names
            .iter()
            .filter_map(|name| Some((name.clone(), fs::read_to_string(self.path.join(name)).ok()?)))
            .collect()
    }

    /// Returns the PIDs of the processes in the cgroup and in its descendants.
    pub fn pids(&self) -> Vec<u32> {
        pids_in(&self.path)
    }

    /// Sends SIGKILL to every process in the cgroup and in its descendants.
    pub fn kill(&self) -> Result<()> {
        self.write("cgroup.kill", "1")
    }

    /// Returns `memory.events`, which is ready for `POLLPRI` when [`Self::has_new_oom_kill`] may be true.
    pub fn memory_events(&self) -> BorrowedFd<'_> {
        self.memory_events.as_fd()
    }

    /// Returns whether the OOM killer has killed a process since the last call.
    pub fn has_new_oom_kill(&mut self) -> Result<bool> {
        let oom_kills = read_key(&self.memory_events, "oom_kill")?;
        Ok(std::mem::replace(&mut self.oom_kills, oom_kills) < oom_kills)
    }

    /// Starts to freeze the processes. [`Self::is_frozen`] tells when they have stopped.
    pub fn freeze(&self) -> Result<()> {
        self.write("cgroup.freeze", "1")
    }

    /// Returns `cgroup.events`, which is ready for `POLLPRI` when [`Self::is_frozen`] may have changed.
    pub fn events(&self) -> BorrowedFd<'_> {
        self.events.as_fd()
    }

    /// Returns whether no process of the container can run another instruction.
    pub fn is_frozen(&self) -> Result<bool> {
        Ok(read_key(&self.events, "frozen")? == 1)
    }

    pub fn thaw(&self) -> Result<()> {
        self.write("cgroup.freeze", "0")
    }

    fn write(&self, name: &str, value: &str) -> Result<()> {
        fs::write(self.path.join(name), value).with_context(|| format!("cannot set {name} to {value:?}"))
    }
}

/// Reads one value from a file of `key value` lines. Reading also rearms `poll` for the file.
pub fn read_key(file: &File, key: &str) -> Result<u64> {
    let mut bytes = [0; 512];
    let length = file.read_at(&mut bytes, 0)?;
    let text = str::from_utf8(&bytes[..length])?;
    let value = text.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(' '));
    Ok(value.with_context(|| format!("the cgroup has no counter {key}"))?.parse()?)
}

/// Lists a cgroup and its descendants, parents first. Errors are ignored, because the container may remove
/// a descendant at any time.
fn with_descendants(top: PathBuf) -> Vec<PathBuf> {
    let mut cgroups = vec![top];
    let mut next = 0;
    while let Some(cgroup) = cgroups.get(next) {
        for entry in fs::read_dir(cgroup).into_iter().flatten().flatten() {
            if entry.file_type().is_ok_and(|file_type| file_type.is_dir()) {
                cgroups.push(entry.path());
            }
        }
        next += 1;
    }
    cgroups
}
