//! The container's cgroup on the host.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;
use std::path::{Component, Path, PathBuf};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde::{Deserialize, Serialize};
use smolder_proto::Setting;

use super::absent;
use crate::error::{Doing, Error, Result};

const ROOT: &str = "/sys/fs/cgroup";
const CONTROLLERS: [&str; 5] = ["cpu", "cpuset", "io", "memory", "pids"];

#[derive(Clone, Serialize, Deserialize)]
pub struct Cgroup(PathBuf);

fn is_populated(events: &File) -> io::Result<bool> {
    let mut text = [0; 64];
    events.read_at(&mut text, 0)?;
    Ok(text.starts_with(b"populated 1"))
}

impl Cgroup {
    /// Takes a spec's `cgroupsPath`. As under runc the cgroup must be empty, for all in it will be killed.
    pub fn claim(path: &Path) -> Result<Self> {
        if path.to_string_lossy().split(':').count() == 3 {
            return Err(Error::Unsupported("the systemd cgroup driver; use cgroupfs".into()));
        }
        let relative = path.strip_prefix("/").unwrap_or(path);
        if relative.file_name().is_none()
            || !relative.components().all(|part| matches!(part, Component::Normal(_)))
        {
            return Err(Error::Invalid(format!("{path:?} is not a cgroup that a container can have")));
        }
        if !Path::new(ROOT).join("cgroup.controllers").exists() {
            return Err(Error::Unsupported("cgroup v1; run `smolder doctor`".into()));
        }
        let cgroup = Self(Path::new(ROOT).join(relative));
        match File::open(cgroup.0.join("cgroup.events")).and_then(|events| is_populated(&events)) {
            Ok(true) => Err(Error::Invalid(format!("the cgroup {path:?} already has processes in it"))),
            _ => Ok(cgroup),
        }
    }

    pub(super) fn create(&self) -> Result<()> {
        fs::create_dir_all(&self.0).doing(format_args!("create {}", self.0.display()))?;
        let above: Vec<_> =
            self.0.ancestors().skip(1).take_while(|folder| folder.starts_with(ROOT)).collect();
        for control in above.iter().rev().map(|folder| folder.join("cgroup.subtree_control")) {
            let enabled = fs::read_to_string(&control).doing("read the cgroup's controllers")?;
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
            fs::write(self.0.join(name), value).doing(format_args!("set {name} to {value:?}"))
        })
    }

    pub(super) fn open(&self) -> io::Result<File> {
        File::open(&self.0)
    }

    pub(super) fn open_procs(&self) -> io::Result<File> {
        File::options().write(true).open(self.0.join("cgroup.procs"))
    }

    pub(super) fn destroy(&self) -> Result<()> {
        let destroy = || {
            let events = File::open(self.0.join("cgroup.events"))?;
            while is_populated(&events)? {
                fs::write(self.0.join("cgroup.kill"), "1")?;
                let patience = Timespec { tv_sec: 30, tv_nsec: 0 };
                if rustix::io::retry_on_intr(|| {
                    poll(&mut [PollFd::new(&events, PollFlags::PRI)], Some(&patience))
                })? == 0
                {
                    return Err(ErrorKind::TimedOut.into());
                }
            }
            fs::remove_dir(&self.0)
        };
        absent(destroy()).doing(format_args!("remove {}", self.0.display()))
    }
}
