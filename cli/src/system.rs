//! Changes to the host's files and services, each reported as it is made.

use std::fs::{self, Permissions};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, ensure};

use crate::output::{remark, tell};

pub const BIN: &str = "/usr/local/bin";
pub const SHIM: &str = "containerd-shim-smolder-v2";
pub const SNAPSHOTTER: &str = "smolder-snapshotter";
pub const AGENT: &str = "smolder-agent";
pub const PROGRAMS: [&str; 4] = ["smolder", SNAPSHOTTER, SHIM, AGENT];
pub const UNIT: &str = "/etc/systemd/system/smolder-snapshotter.service";

pub struct Changes {
    json: bool,
    made: Vec<String>,
}

/// Runs a program to its end, and returns what it printed.
pub fn output(command: &mut Command) -> Result<String> {
    let program = command.get_program().to_string_lossy().into_owned();
    let output = command.output().with_context(|| format!("cannot run {program}; is it installed?"))?;
    ensure!(output.status.success(), "{program} failed: {}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

pub fn require_root() -> Result<()> {
    ensure!(rustix::process::geteuid().is_root(), "this needs root; run it with sudo");
    Ok(())
}

/// Replaces a file by rename, so that neither a crash nor a running program sees half of it.
pub fn replace(path: &Path, bytes: &[u8], mode: u32) -> Result<()> {
    let write = || -> Result<()> {
        let folder = path.parent().context("it has no folder")?;
        fs::create_dir_all(folder)?;
        let mut draft = tempfile::NamedTempFile::new_in(folder)?;
        draft.write_all(bytes)?;
        draft.as_file().set_permissions(Permissions::from_mode(mode))?;
        draft.as_file().sync_all()?;
        Ok(draft.persist(path).map(drop)?)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

impl Changes {
    pub fn new(json: bool) -> Self {
        Self { json, made: Vec::new() }
    }

    pub fn note(&mut self, change: String) {
        if !self.json {
            tell(&change);
        }
        self.made.push(change);
    }

    /// Leaves a file that is already right alone, since templates are rebuilt when theirs change.
    /// Returns whether it wrote.
    pub fn write(&mut self, path: &Path, bytes: &[u8], mode: u32) -> Result<bool> {
        if fs::read(path).is_ok_and(|present| present == bytes) {
            return Ok(false);
        }
        replace(path, bytes, mode)?;
        self.note(format!("wrote {}", path.display()));
        Ok(true)
    }

    /// Returns whether it was there.
    pub fn remove(&mut self, path: &Path) -> Result<bool> {
        match if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) } {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(false),
            removed => removed.with_context(|| format!("cannot remove {}", path.display()))?,
        }
        self.note(format!("removed {}", path.display()));
        Ok(true)
    }

    pub fn systemctl(&mut self, arguments: &[&str]) -> Result<()> {
        output(Command::new("systemctl").args(arguments))?;
        self.note(format!("ran systemctl {}", arguments.join(" ")));
        Ok(())
    }

    pub fn finish(self, result: Result<()>) -> ExitCode {
        let error = result.err().map(|error| format!("{error:#}"));
        if self.json {
            tell(serde_json::json!({"changes": self.made, "error": error}));
        } else if let Some(error) = &error {
            remark(error);
        } else if self.made.is_empty() {
            tell("nothing to do");
        }
        ExitCode::from(u8::from(error.is_some()))
    }
}
