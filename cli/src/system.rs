//! Changes the host's files and services for `install` and `uninstall`, and reports each change as it is made.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt, symlink};
use std::path::Path;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, ensure};
use rustix::fs::{StatVfsMountFlags, statvfs};
use smolder_config::Config;
use smolder_node::Error;
use smolder_store::AtomicFile;

use crate::output::{Output, try_println};

/// Asks systemctl a question about a unit, such as `is-active`.
pub fn unit_is(unit: &str, query: &str) -> bool {
    run(Command::new("systemctl").args([query, unit])).is_ok()
}

/// Loads Smolder's configuration, for a command that uses the files under `root`.
pub fn load_config_and_mount_root() -> anyhow::Result<Config> {
    let config = load_config()?;
    smolder_store::backing::mount(&config).context("cannot mount the backing file")?;
    Ok(config)
}

/// Loads Smolder's configuration. The error has a code for `--json`.
pub fn load_config() -> Result<Config, Error> {
    Config::load().map_err(|error| Error::FailedPrecondition(format!("{:#}", anyhow::Error::from(error))))
}

/// Runs a program to its end, and returns its stdout. Fails unless the program succeeds.
pub fn run(command: &mut Command) -> Result<String> {
    let program = command.get_program().to_string_lossy().into_owned();
    let output = command.output().with_context(|| format!("cannot run {program}"))?;
    ensure!(output.status.success(), "{program} failed: {}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

/// Reads a file. The error names it.
pub fn read(path: &Path) -> Result<Vec<u8>> {
    fs::read(path).with_context(|| format!("cannot read {}", path.display()))
}

/// Downloads a file.
pub fn download(url: &str) -> Result<Vec<u8>> {
    let file = tempfile::NamedTempFile::new()?;
    run(Command::new("curl").args(["-fsSL", url, "-o"]).arg(file.path()))
        .with_context(|| format!("cannot download {url}"))?;
    read(file.path())
}

/// Returns the flags of the mount on which `path` is, or would be created.
pub fn mount_flags(path: &Path) -> StatVfsMountFlags {
    let filesystem = path.ancestors().find_map(|ancestor| statvfs(ancestor).ok());
    filesystem.map_or(StatVfsMountFlags::empty(), |filesystem| filesystem.f_flag)
}

/// Replaces a file atomically, so that neither a crash nor a running program sees half of it.
pub fn replace_file(path: &Path, bytes: &[u8], mode: u32) -> Result<()> {
    let write = || -> io::Result<()> {
        fs::create_dir_all(path.with_file_name(""))?;
        // The temporary file starts out private, because an operator's configuration may hold credentials.
        let temporary = path.with_file_name(format!(".smolder-install-{}", std::process::id()));
        File::options().write(true).create(true).truncate(true).mode(0o600).open(&temporary)?;
        let replacement = AtomicFile::create_at(temporary, path)?;
        replacement.file().write_all(bytes)?;
        replacement.file().set_permissions(Permissions::from_mode(mode))?;
        replacement.commit()
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

/// Makes changes to the host, and keeps a list of them.
pub struct HostChanges {
    output: Output,
    made: Vec<String>,
}

impl HostChanges {
    pub fn new(output: Output) -> Self {
        Self { output, made: Vec::new() }
    }

    /// Adds a line to the report.
    pub fn record(&mut self, change: String) {
        if !self.output.is_json() {
            try_println(&change);
        }
        self.made.push(change);
    }

    /// Writes a file unless it already has these bytes, and returns whether it wrote.
    ///
    /// An equal file is left alone because templates are rebuilt whenever one of their files is replaced.
    pub fn write(&mut self, path: &Path, bytes: &[u8], mode: u32) -> Result<bool> {
        if fs::read(path).is_ok_and(|present| present == bytes) {
            return Ok(false);
        }
        replace_file(path, bytes, mode)?;
        self.record(format!("wrote {}", path.display()));
        Ok(true)
    }

    /// Makes `path` a symbolic link to `target`, or removes the link if there is no target. Returns whether anything changed.
    pub fn link(&mut self, path: &Path, target: Option<&Path>) -> Result<bool> {
        if fs::read_link(path).ok().as_deref() == target {
            return Ok(false);
        }
        self.remove(path)?;
        if let Some(target) = target {
            fs::create_dir_all(path.with_file_name(""))
                .and_then(|()| symlink(target, path))
                .with_context(|| format!("cannot create {}", path.display()))?;
            self.record(format!("linked {} to {}", path.display(), target.display()));
        }
        Ok(true)
    }

    /// Removes a file or a directory tree, and returns whether it existed.
    pub fn remove(&mut self, path: &Path) -> Result<bool> {
        let removed = if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) };
        if removed.as_ref().is_err_and(|error| error.kind() == ErrorKind::NotFound) {
            return Ok(false);
        }
        removed.with_context(|| format!("cannot remove {}", path.display()))?;
        self.record(format!("removed {}", path.display()));
        Ok(true)
    }

    pub fn systemctl(&mut self, arguments: &[&str]) -> Result<()> {
        run(Command::new("systemctl").args(arguments))?;
        self.record(format!("ran systemctl {}", arguments.join(" ")));
        Ok(())
    }

    /// Ends the report, and passes the command's error on. As JSON, the report has the error's message too.
    pub fn finish(self, result: Result<()>) -> Result<ExitCode> {
        if self.output.is_json() {
            let error = result.as_ref().err().map(|error| format!("{error:#}"));
            try_println(serde_json::json!({"changes": self.made, "error": error}));
        } else if result.is_ok() && self.made.is_empty() {
            try_println("nothing to do");
        }
        result.map(|()| ExitCode::SUCCESS)
    }
}
