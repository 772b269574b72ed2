//! The container's cgroup: its limits, its figures, and the freezer.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use smolder_proto::Limits;

pub const ROOT: &str = "/sys/fs/cgroup";

pub fn enable_controllers() -> Result<()> {
    let control = Path::new(ROOT).join("cgroup.subtree_control");
    fs::write(control, "+cpu +io +memory +pids").context("cannot enable the cgroup controllers")
}

pub struct Cgroup {
    path: PathBuf,
    folder: File,
    events: File,
    memory_events: File,
    oom_kills: u64,
}

/// Reads one counter from a file of `name value` lines, which also rearms `poll` on it.
fn counter(file: &File, name: &str) -> Result<u64> {
    let mut bytes = [0; 512];
    let length = file.read_at(&mut bytes, 0)?;
    let value =
        str::from_utf8(&bytes[..length])?.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' '));
    Ok(value.with_context(|| format!("the cgroup has no counter {name}"))?.parse()?)
}

impl Cgroup {
    pub fn create() -> Result<Self> {
        let path = Path::new(ROOT).join("container");
        fs::create_dir(&path).context("cannot create the cgroup")?;
        let (folder, memory_events) = (File::open(&path)?, File::open(path.join("memory.events"))?);
        Ok(Self {
            events: File::open(path.join("cgroup.events"))?,
            path,
            folder,
            memory_events,
            oom_kills: 0,
        })
    }

    pub fn folder(&self) -> BorrowedFd<'_> {
        self.folder.as_fd()
    }

    /// Has priority data for `poll` when [`Self::has_new_oom_kill`] is worth asking.
    pub fn memory_events(&self) -> BorrowedFd<'_> {
        self.memory_events.as_fd()
    }

    pub fn has_new_oom_kill(&mut self) -> Result<bool> {
        let kills = counter(&self.memory_events, "oom_kill")?;
        Ok(std::mem::replace(&mut self.oom_kills, kills) < kills)
    }

    fn write(&self, name: &str, value: &str) -> Result<()> {
        fs::write(self.path.join(name), value).with_context(|| format!("cannot set {name} to {value:?}"))
    }

    pub fn limit(&self, limits: &Limits) -> Result<()> {
        limits.files.iter().try_for_each(|file| self.write(&file.name, &file.value))
    }

    /// Those of the named files that this kernel has.
    pub fn read(&self, names: &[String]) -> BTreeMap<String, String> {
        names
            .iter()
            .filter_map(|name| Some((name.clone(), fs::read_to_string(self.path.join(name)).ok()?)))
            .collect()
    }

    /// Includes those in cgroups that the container made, which may vanish meanwhile.
    pub fn pids(&self) -> Vec<u32> {
        let (mut pids, mut folders) = (Vec::new(), vec![self.path.clone()]);
        while let Some(folder) = folders.pop() {
            let listed = fs::read_to_string(folder.join("cgroup.procs")).unwrap_or_default();
            pids.extend(listed.lines().filter_map(|line| line.parse::<u32>().ok()));
            let entries = fs::read_dir(folder).into_iter().flatten().flatten();
            folders
                .extend(entries.filter(|e| e.file_type().is_ok_and(|kind| kind.is_dir())).map(|e| e.path()));
        }
        pids
    }

    pub fn freeze(&self) -> Result<()> {
        self.write("cgroup.freeze", "1")
    }

    /// Has priority data for `poll` when [`Self::is_frozen`] is worth asking.
    pub fn events(&self) -> BorrowedFd<'_> {
        self.events.as_fd()
    }

    /// Whether no process of the container can run another instruction.
    pub fn is_frozen(&self) -> Result<bool> {
        Ok(counter(&self.events, "frozen")? == 1)
    }

    pub fn thaw(&self) -> Result<()> {
        self.write("cgroup.freeze", "0")
    }
}
