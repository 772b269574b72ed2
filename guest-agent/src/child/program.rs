//! Finds and runs a process's program, and builds its environment.

use std::collections::HashSet;
use std::convert::Infallible;
use std::ffi::{CString, NulError};
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use rustix::fs::{Access, AtFlags, CWD, accessat};
use smolder_proto::Process;

const MAX_PASSWD_BYTES: u64 = 10 << 20;

/// The arguments of `execve`.
pub struct Program {
    path: CString,
    argv: Vec<CString>,
    env: Vec<CString>,
}

impl Program {
    /// Looks the program up before it is run, so that a missing program fails the request that asked for it.
    ///
    /// The error messages are worded as runc's are, because clients match on them.
    pub fn find(argv: &[String], env: Vec<String>) -> Result<Self> {
        let name = argv.first().context("no command")?;
        let path = if name.contains('/') {
            check_executable(name.as_ref())
                .map_err(|error| anyhow!("exec: {name:?}: {}", lowercase(&error)))?;
            name.into()
        } else {
            search_path(name, &env)
                .with_context(|| format!("exec: {name:?}: executable file not found in $PATH"))?
        };
        Ok(Self {
            path: CString::new(path.into_os_string().into_encoded_bytes())?,
            argv: to_c_strings(argv).context("bad argument")?,
            env: to_c_strings(&env).context("bad environment variable")?,
        })
    }

    /// Replaces the current process with the program.
    pub fn exec(&self) -> Result<Infallible> {
        nix::unistd::execve(&self.path, &self.argv, &self.env)
            .map_err(|errno| anyhow!("exec {}: {}", self.path.to_string_lossy(), lowercase(&errno.into())))
    }
}

/// Returns the environment of `spec`, with only the last value of each variable. If `HOME` is missing or
/// empty, it comes from the image's `/etc/passwd`.
pub fn environment(spec: &Process) -> Vec<String> {
    let mut seen = HashSet::new();
    let mut env: Vec<_> =
        spec.env.iter().rev().filter(|entry| seen.insert(entry.split('=').next())).cloned().collect();
    env.reverse();
    env.retain(|entry| entry != "HOME=");
    if variable(&env, "HOME").is_none() {
        env.push(format!("HOME={}", home_directory(spec.uid).as_deref().unwrap_or("/")));
    }
    env
}

fn variable<'a>(env: &'a [String], name: &str) -> Option<&'a str> {
    env.iter().find_map(|entry| entry.strip_prefix(name)?.strip_prefix('='))
}

fn home_directory(uid: u32) -> Option<String> {
    // In a hostile image the file may be a FIFO or a link to /dev/zero, so the read must not block or run on.
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open("/etc/passwd").ok()?;
    let mut passwd = Vec::new();
    file.take(MAX_PASSWD_BYTES).read_to_end(&mut passwd).ok()?;
    String::from_utf8_lossy(&passwd).lines().find_map(|line| match line.split(':').collect::<Vec<_>>()[..] {
        [_, _, id, _, _, home, ..] if id.parse() == Ok(uid) => Some(home.into()),
        _ => None,
    })
}

/// Returns the first executable called `name` in the directories of `PATH`.
fn search_path(name: &str, env: &[String]) -> Option<PathBuf> {
    let directories = variable(env, "PATH").unwrap_or_default().split_terminator(':');
    directories.map(|directory| Path::new(directory).join(name)).find(|path| check_executable(path).is_ok())
}

fn check_executable(path: &Path) -> io::Result<()> {
    if path.metadata()?.is_dir() {
        return Err(io::ErrorKind::IsADirectory.into());
    }
    Ok(accessat(CWD, path, Access::EXEC_OK, AtFlags::EACCESS)?)
}

fn to_c_strings(strings: &[String]) -> Result<Vec<CString>, NulError> {
    strings.iter().map(|string| CString::new(string.as_str())).collect()
}

/// Words an error in lower case, as Go does.
fn lowercase(error: &io::Error) -> String {
    error.to_string().to_lowercase()
}
