//! A transient systemd scope: the cgroup of a container whose client uses the systemd cgroup driver.

use std::io;
use std::path::PathBuf;
use std::process::Stdio;

use serde::{Deserialize, Serialize};
use smolder_config::names::SHUTDOWN_UNIT;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::process::{Child, Command};

use super::ceilings::Ceilings;
use crate::error::{Error, Result};
use crate::text::printable;

/// The name of a scope unit, and of the slice that contains it.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Scope {
    slice: String,
    unit: String,
}

impl Scope {
    /// Checks the three parts of a `cgroupsPath` of the form `SLICE:PREFIX:NAME`.
    pub(super) fn new(slice: &str, prefix: &str, name: &str) -> Result<Self> {
        let slice = if slice.is_empty() { "system.slice" } else { slice };
        let is_plain = |part: &str| part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
        if !slice.ends_with(".slice") || ![slice, prefix, name].into_iter().all(is_plain) {
            return Err(Error::Invalid(format!("{slice}:{prefix}:{name} does not name a systemd scope")));
        }
        Ok(Self { slice: slice.into(), unit: format!("{prefix}-{name}.scope") })
    }

    /// Returns the scope's path below the cgroup root. systemd puts `a-b.slice` in `a.slice`, and `-.slice` is the root.
    pub(super) fn path(&self) -> PathBuf {
        let name = self.slice.trim_end_matches(".slice").trim_matches('-');
        let mut path = PathBuf::new();
        for (dash, _) in name.match_indices('-') {
            path.push(format!("{}.slice", &name[..dash]));
        }
        if !name.is_empty() {
            path.push(format!("{name}.slice"));
        }
        path.join(&self.unit)
    }

    /// Stops an earlier scope of this name that has no processes left, and waits until systemd has removed it, so
    /// that the name is free.
    pub(super) async fn stop(&self) -> io::Result<()> {
        Command::new("systemctl").args(["stop", "--", &self.unit]).output().await.map(drop)
    }

    /// Sets the slice's memory limit through systemd, which would undo a direct write at its next reload.
    pub(super) async fn limit_slice_memory(&self, bytes: u64) -> io::Result<()> {
        set_properties(&self.slice, &[format!("MemoryMax={bytes}")]).await
    }

    /// Sets the scope's own limits, also through systemd.
    pub(super) async fn set_ceilings(
        &self,
        Ceilings { memory_bytes, cpus, tasks }: Ceilings,
    ) -> io::Result<()> {
        let properties = [
            format!("MemoryMax={memory_bytes}"),
            format!("CPUQuota={}%", cpus * 100),
            format!("TasksMax={tasks}"),
        ];
        set_properties(&self.unit, &properties).await
    }

    /// Creates the scope, and returns a process in it, because a scope lasts only while it has a process.
    ///
    /// The process is a `cat`, which exits when it is dropped and its stdin closes.
    pub(super) async fn start(&self) -> io::Result<Child> {
        let mut holder = Command::new("systemd-run")
            .args(["--scope", "--quiet", "--collect", "--property=Delegate=yes"])
            // Without this order, a shutdown of the host would kill the VM while it is being put to sleep.
            .arg(format!("--property=Before={SHUTDOWN_UNIT}"))
            .arg(format!("--slice={}", self.slice))
            .arg(format!("--unit={}", self.unit))
            .arg("cat")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()?;
        let stdin = holder.stdin.as_mut().expect("stdin is piped");
        let stdout = holder.stdout.as_mut().expect("stdout is piped");
        // An echoed byte shows that `cat` is running, and so that the scope exists.
        if stdin.write_u8(0).await.is_ok() && stdout.read_u8().await.is_ok() {
            return Ok(holder);
        }
        Err(error_from(&holder.wait_with_output().await?.stderr))
    }
}

async fn set_properties(unit: &str, properties: &[String]) -> io::Result<()> {
    let output = Command::new("systemctl")
        .args(["set-property", "--runtime", "--", unit])
        .args(properties)
        .output()
        .await?;
    if output.status.success() { Ok(()) } else { Err(error_from(&output.stderr)) }
}

fn error_from(stderr: &[u8]) -> io::Error {
    io::Error::other(printable(String::from_utf8_lossy(stderr).trim()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_scopes_path_follows_systemds_slice_hierarchy() {
        for (slice, parent) in [("", "system.slice/"), ("-.slice", ""), ("a-b.slice", "a.slice/a-b.slice/")] {
            let path = Scope::new(slice, "p", "n").unwrap().path();
            assert_eq!(path, PathBuf::from(format!("{parent}p-n.scope")));
        }
        assert!(Scope::new("a.slice", "p", "../n").is_err());
    }
}
