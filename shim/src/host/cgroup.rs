//! The container's cgroup on the host.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;
use std::path::{Component, Path, PathBuf};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde::{Deserialize, Serialize};
use smolder_proto::Setting;

use super::ignore_not_found;
use super::scope::Scope;
use crate::error::{Context, Error, Result};

const ROOT: &str = "/sys/fs/cgroup";
const CONTROLLERS: [&str; 5] = ["cpu", "cpuset", "io", "memory", "pids"];

#[derive(Clone, Serialize, Deserialize)]
pub struct Cgroup {
    path: PathBuf,
    scope: Option<Scope>,
}

fn is_populated(events: &File) -> io::Result<bool> {
    let mut text = [0; 64];
    events.read_at(&mut text, 0)?;
    Ok(text.starts_with(b"populated 1"))
}

impl Cgroup {
    /// Takes a spec's `cgroupsPath`. As under runc the cgroup must be empty, for all in it will be killed.
    pub fn claim(path: &Path) -> Result<Self> {
        let text = path.to_string_lossy();
        let scope = text.split(':').collect::<Vec<_>>().try_into().ok().map(Scope::new).transpose()?;
        let relative =
            scope.as_ref().map_or_else(|| path.strip_prefix("/").unwrap_or(path).into(), Scope::path);
        if relative.file_name().is_none()
            || !relative.components().all(|part| matches!(part, Component::Normal(_)))
        {
            return Err(Error::Invalid(format!("{path:?} is not a cgroup that a container can have")));
        }
        if !Path::new(ROOT).join("cgroup.controllers").exists() {
            return Err(Error::Unsupported("cgroup v1; run `smolder doctor`".into()));
        }
        let cgroup = Self { path: Path::new(ROOT).join(relative), scope };
        match File::open(cgroup.path.join("cgroup.events")).and_then(|events| is_populated(&events)) {
            Ok(true) => Err(Error::Invalid(format!("the cgroup {path:?} already has processes in it"))),
            _ => Ok(cgroup),
        }
    }

    /// Returns what keeps a scope in being until it has a process of the sandbox's.
    pub(super) async fn create(&self) -> Result<Option<tokio::process::Child>> {
        let Some(scope) = &self.scope else { return self.create_folder().map(|()| None) };
        if self.path.exists() {
            scope.stop().await.context("stop the container's last scope")?;
        }
        scope.start().await.map(Some).context("have systemd make the container's scope")
    }

    fn create_folder(&self) -> Result<()> {
        fs::create_dir_all(&self.path).context(format_args!("create {}", self.path.display()))?;
        let above: Vec<_> =
            self.path.ancestors().skip(1).take_while(|folder| folder.starts_with(ROOT)).collect();
        for control in above.iter().rev().map(|folder| folder.join("cgroup.subtree_control")) {
            let enabled = fs::read_to_string(&control).context("read the cgroup's controllers")?;
            for missing in
                CONTROLLERS.iter().filter(|&&name| !enabled.split_whitespace().any(|on| on == name))
            {
                // One that this host lacks is an error only for a limit that needs it.
                let _ = fs::write(&control, format!("+{missing}"));
            }
        }
        Ok(())
    }

    pub fn limit(&self, settings: &[Setting]) -> Result<()> {
        settings.iter().try_for_each(|Setting { name, value }| {
            // An empty value, which lifts a CPU set, would not reach the kernel alone.
            fs::write(self.path.join(name), format!("{value}\n"))
                .context(format_args!("set {name} to {value:?}"))
        })
    }

    /// That of the cgroup above, which for a pod is its containers' limits and its overhead.
    pub fn memory_ceiling(&self) -> Option<u64> {
        fs::read_to_string(self.path.with_file_name("memory.max")).ok()?.trim().parse().ok()
    }

    pub fn memory_bytes(&self) -> u64 {
        let charged = fs::read_to_string(self.path.join("memory.current")).unwrap_or_default();
        charged.trim().parse().unwrap_or(0)
    }

    pub(super) fn open(&self) -> io::Result<File> {
        File::open(&self.path)
    }

    pub(super) fn destroy(&self) -> Result<()> {
        let destroy = || {
            let events = File::open(self.path.join("cgroup.events"))?;
            while is_populated(&events)? {
                fs::write(self.path.join("cgroup.kill"), "1")?;
                let patience = Timespec { tv_sec: 30, tv_nsec: 0 };
                if rustix::io::retry_on_intr(|| {
                    poll(&mut [PollFd::new(&events, PollFlags::PRI)], Some(&patience))
                })? == 0
                {
                    return Err(ErrorKind::TimedOut.into());
                }
            }
            if self.scope.is_some() { Ok(()) } else { fs::remove_dir(&self.path) }
        };
        // That is how the files of a cgroup fail once systemd has removed it.
        let removed =
            |error: io::Error| if error.raw_os_error() == Some(libc::ENODEV) { Ok(()) } else { Err(error) };
        ignore_not_found(destroy().or_else(removed)).context(format_args!("remove {}", self.path.display()))
    }
}
