//! A sandbox's cgroup on the host, which is either a plain directory or a systemd scope.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;
use std::path::{Component, Path, PathBuf};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde::{Deserialize, Serialize};
use smolder_proto::Setting;
use smolder_store::ignore_not_found;

use super::ceilings::Ceilings;
use super::scope::Scope;
use crate::error::{Context, Error, Result};

const ROOT: &str = "/sys/fs/cgroup";
const CONTROLLERS: [&str; 5] = ["cpu", "cpuset", "io", "memory", "pids"];
/// The counters of `memory.stat` for the memory that a cgroup's processes use.
const USED_MEMORY: [&str; 8] = [
    "anon",
    "file_mapped",
    "kernel_stack",
    "pagetables",
    "sec_pagetables",
    "slab_unreclaimable",
    "vmalloc",
    "sock",
];
/// The kernel's default period, within which `cpu.max` limits the CPU time.
const CPU_PERIOD_MICROS: u64 = 100_000;
/// How long killed processes may take to leave a cgroup.
const KILL_TIMEOUT: Timespec = Timespec { tv_sec: 30, tv_nsec: 0 };

/// A cgroup v2 on the host, which need not exist yet.
#[derive(Clone, Serialize, Deserialize)]
pub struct Cgroup {
    path: PathBuf,
    /// The systemd scope, if systemd creates and removes the cgroup.
    scope: Option<Scope>,
}

impl Cgroup {
    /// Checks a spec's `cgroupsPath`, which is a path or systemd's `SLICE:PREFIX:NAME`, and creates nothing.
    ///
    /// As under runc, the cgroup must have no processes, because all of its processes are killed at the end.
    pub fn claim(path: &Path) -> Result<Self> {
        let scope = match path.to_string_lossy().split(':').collect::<Vec<_>>()[..] {
            [slice, prefix, name] => Some(Scope::new(slice, prefix, name)?),
            _ => None,
        };
        let relative = match &scope {
            Some(scope) => scope.path(),
            None => path.strip_prefix("/").unwrap_or(path).into(),
        };
        let is_below_root = relative.file_name().is_some()
            && relative.components().all(|part| matches!(part, Component::Normal(_)));
        if !is_below_root {
            return Err(Error::Invalid(format!("{path:?} is not a cgroup that a container can have")));
        }
        if !Path::new(ROOT).join("cgroup.controllers").exists() {
            return Err(Error::Unsupported("cgroup v1; run `smolder doctor`".into()));
        }
        let cgroup = Self { path: Path::new(ROOT).join(relative), scope };
        match cgroup.open_events().and_then(|events| is_populated(&events)) {
            Ok(true) => Err(Error::Invalid(format!("the cgroup {path:?} already has processes in it"))),
            _ => Ok(cgroup),
        }
    }

    /// Names the plain cgroup at this path from the root cgroup.
    pub(super) fn at(relative: &Path) -> Self {
        Self { path: Path::new(ROOT).join(relative), scope: None }
    }

    pub(super) fn exists(&self) -> bool {
        self.path.exists()
    }

    /// Moves a process into the cgroup. Blocks.
    pub(super) fn add_process(&self, pid: impl ToString) -> io::Result<()> {
        fs::write(self.path.join("cgroup.procs"), pid.to_string())
    }

    /// Moves the cgroup's processes, if it exists, to `target`. Blocks.
    pub(super) fn move_processes_to(&self, target: &Self) -> io::Result<()> {
        let pids = match fs::read_to_string(self.path.join("cgroup.procs")) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
            pids => pids?,
        };
        pids.lines().try_for_each(|pid| match target.add_process(pid) {
            Err(error) if error.raw_os_error() == Some(libc::ESRCH) => Ok(()),
            moved => moved,
        })
    }

    /// Creates the cgroup.
    ///
    /// systemd removes an empty scope, so for a scope this returns a process that holds it. Keep that process
    /// until one of the sandbox's own is in the cgroup.
    pub(super) async fn create(&self) -> Result<Option<tokio::process::Child>> {
        let Some(scope) = &self.scope else {
            self.create_dir()?;
            return Ok(None);
        };
        if self.path.exists() {
            scope.stop().await.context("stop the container's last scope")?;
        }
        scope.start().await.map(Some).context("have systemd make the container's scope")
    }

    /// Creates the cgroup's directory, and enables the controllers in each ancestor from the root down.
    fn create_dir(&self) -> Result<()> {
        fs::create_dir_all(&self.path).context(format_args!("create {}", self.path.display()))?;
        let ancestors: Vec<_> =
            self.path.ancestors().skip(1).take_while(|dir| dir.starts_with(ROOT)).collect();
        ancestors.into_iter().rev().try_for_each(enable_controllers)
    }

    /// Writes each setting to the cgroup's file of that name.
    pub fn limit(&self, settings: &[Setting]) -> Result<()> {
        for Setting { name, value } in settings {
            // The newline makes an empty value, which lifts a CPU set, reach the kernel as a write.
            fs::write(self.path.join(name), format!("{value}\n"))
                .context(format_args!("set {name} to {value:?}"))?;
        }
        Ok(())
    }

    /// Sets the cgroup's own limits on memory, CPU time and tasks.
    pub(super) async fn set_ceilings(&self, ceilings: Ceilings) -> io::Result<()> {
        if let Some(scope) = &self.scope {
            return scope.set_ceilings(ceilings).await;
        }
        let limits = [
            ("memory.max", ceilings.memory_bytes),
            ("cpu.max", ceilings.cpus * CPU_PERIOD_MICROS),
            ("pids.max", ceilings.tasks),
        ];
        // A cgroup has no files for a controller that the host lacks. `doctor` warns of that.
        let mut present = limits
            .into_iter()
            .map(|(name, value)| (self.path.join(name), value))
            .filter(|(path, _)| path.exists());
        present.try_for_each(|(path, value)| fs::write(path, value.to_string()))
    }

    /// Returns the parent cgroup's memory limit, if any. For a pod, that is its containers' limits plus its overhead.
    pub fn memory_ceiling(&self) -> Option<u64> {
        fs::read_to_string(self.path.with_file_name("memory.max")).ok()?.trim().parse().ok()
    }

    /// Sets the parent cgroup's memory limit.
    pub async fn set_memory_ceiling(&self, bytes: u64) -> Result<()> {
        match &self.scope {
            Some(scope) => scope.limit_slice_memory(bytes).await,
            None => fs::write(self.path.with_file_name("memory.max"), bytes.to_string()),
        }
        .context("set the pod's memory limit")
    }

    /// Returns the memory that the cgroup's processes use, or 0 if that cannot be read.
    ///
    /// This leaves out the cached pages that no process has mapped. Those are copies of pages that the guest also has in its own memory.
    pub fn memory_bytes(&self) -> u64 {
        let stat = fs::read_to_string(self.path.join("memory.stat")).unwrap_or_default();
        let counters = stat.lines().filter_map(|line| line.split_once(' '));
        let used = counters.filter(|(name, _)| USED_MEMORY.contains(name));
        used.filter_map(|(_, bytes)| bytes.parse::<u64>().ok()).sum()
    }

    /// Opens the cgroup's directory, for `clone3`.
    pub(super) fn open(&self) -> io::Result<File> {
        File::open(&self.path)
    }

    fn open_events(&self) -> io::Result<File> {
        File::open(self.path.join("cgroup.events"))
    }

    /// Kills the cgroup's processes and removes the cgroup, if it exists. Blocks.
    pub(super) fn destroy(&self) -> Result<()> {
        match self.kill_and_remove() {
            // A cgroup's open files fail with ENODEV once systemd has removed the cgroup.
            Err(error) if error.raw_os_error() == Some(libc::ENODEV) => Ok(()),
            result => ignore_not_found(result).context(format_args!("remove {}", self.path.display())),
        }
    }

    fn kill_and_remove(&self) -> io::Result<()> {
        let events = self.open_events()?;
        while is_populated(&events)? {
            fs::write(self.path.join("cgroup.kill"), "1")?;
            wait_for_change(&events)?;
        }
        // systemd removes an empty scope by itself.
        if self.scope.is_some() { Ok(()) } else { fs::remove_dir(&self.path) }
    }
}

/// Makes the [`CONTROLLERS`] available to the children of the cgroup `dir`.
fn enable_controllers(dir: &Path) -> Result<()> {
    let control = dir.join("cgroup.subtree_control");
    let enabled = fs::read_to_string(&control).context("read the cgroup's controllers")?;
    for controller in CONTROLLERS {
        if !enabled.split_whitespace().any(|name| name == controller) {
            // A controller that this host lacks is an error only when a limit needs it.
            let _ = fs::write(&control, format!("+{controller}"));
        }
    }
    Ok(())
}

/// Reads from an open `cgroup.events` whether the cgroup has processes.
fn is_populated(events: &File) -> io::Result<bool> {
    let mut text = [0; 64];
    events.read_at(&mut text, 0)?;
    Ok(text.starts_with(b"populated 1"))
}

/// Blocks until an open `cgroup.events` has changed since it was last read.
fn wait_for_change(events: &File) -> io::Result<()> {
    let ready =
        rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(events, PollFlags::PRI)], Some(&KILL_TIMEOUT)))?;
    if ready == 0 { Err(ErrorKind::TimedOut.into()) } else { Ok(()) }
}
