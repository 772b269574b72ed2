//! A container's cgroup: its limits, its figures, and the freezer.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use smolder_proto::Limits;

pub const ROOT: &str = "/sys/fs/cgroup";

/// Above every container's, and out of their sight.
const ALL: &str = "/sys/fs/cgroup/containers";
/// In KiB, for the agent: it must be able to save the files of a container that has run out of memory.
const RESERVE: u64 = 8 << 10;

pub fn prepare() -> Result<()> {
    fs::create_dir(ALL)?;
    for folder in [ROOT, ALL] {
        fs::write(Path::new(folder).join("cgroup.subtree_control"), "+cpu +io +memory +pids")?;
    }
    let [available] = crate::memory::figures(["MemAvailable:"])?;
    Ok(fs::write(Path::new(ALL).join("memory.max"), format!("{}K", available.saturating_sub(RESERVE)))?)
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

/// It lies two levels deep.
pub fn path_of(number: u32) -> PathBuf {
    Path::new(ALL).join(number.to_string())
}

/// A cgroup and those that its container has made in it, which may vanish meanwhile. Parents come first.
fn tree(top: PathBuf) -> Vec<PathBuf> {
    let (mut folders, mut next) = (vec![top], 0);
    while let Some(folder) = folders.get(next) {
        let entries = fs::read_dir(folder).into_iter().flatten().flatten();
        folders.extend(entries.filter(|e| e.file_type().is_ok_and(|kind| kind.is_dir())).map(|e| e.path()));
        next += 1;
    }
    folders
}

impl Cgroup {
    /// Removes what a container of this number has left. False while that still has a process.
    pub fn clear_away(number: u32) -> bool {
        let path = path_of(number);
        !path.exists() || tree(path).iter().rev().all(|folder| fs::remove_dir(folder).is_ok())
    }

    pub fn create(number: u32) -> Result<Self> {
        let path = path_of(number);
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

    pub fn pids(&self) -> Vec<u32> {
        let listed = |folder: PathBuf| fs::read_to_string(folder.join("cgroup.procs")).unwrap_or_default();
        let listed: String = tree(self.path.clone()).into_iter().map(listed).collect();
        listed.lines().filter_map(|line| line.parse().ok()).collect()
    }

    pub fn kill(&self) -> Result<()> {
        self.write("cgroup.kill", "1")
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
