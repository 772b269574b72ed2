//! The program that a process is to run, and its environment.

use std::collections::HashSet;
use std::ffi::CString;
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use anyhow::{Context, Result, anyhow};
use rustix::fs::{Access, AtFlags, CWD, accessat};
use smolder_proto::Process;

use crate::sys;

pub struct Program {
    path: CString,
    args: Vec<CString>,
    env: Vec<CString>,
}

/// The last value of each variable, and `HOME` from the image if the spec has none.
pub fn environment(spec: &Process) -> Vec<String> {
    let mut seen = HashSet::new();
    let mut env: Vec<_> =
        spec.env.iter().rev().filter(|entry| seen.insert(entry.split('=').next())).cloned().collect();
    env.reverse();
    env.retain(|entry| entry != "HOME=");
    if variable(&env, "HOME").is_none() {
        env.push(format!("HOME={}", home(spec.uid).as_deref().unwrap_or("/")));
    }
    env
}

fn variable<'a>(env: &'a [String], name: &str) -> Option<&'a str> {
    env.iter().find_map(|entry| entry.strip_prefix(name)?.strip_prefix('='))
}

fn home(uid: u32) -> Option<String> {
    // The image may have made it a FIFO or a link to /dev/zero.
    let file = std::fs::File::options().read(true).custom_flags(libc::O_NONBLOCK).open("/etc/passwd").ok()?;
    let mut bytes = Vec::new();
    file.take(10 << 20).read_to_end(&mut bytes).ok()?;
    String::from_utf8_lossy(&bytes).lines().find_map(|line| match line.split(':').collect::<Vec<_>>()[..] {
        [_, _, id, _, _, home, ..] if id.parse() == Ok(uid) => Some(home.into()),
        _ => None,
    })
}

fn check_executable(path: &Path) -> io::Result<()> {
    if path.metadata()?.is_dir() {
        return Err(io::ErrorKind::IsADirectory.into());
    }
    Ok(accessat(CWD, path, Access::EXEC_OK, AtFlags::EACCESS)?)
}

impl Program {
    /// Looks now, so that a missing program fails the call that asked for it. The messages are
    /// worded as runc's, which clients match on.
    pub fn find(args: &[String], env: Vec<String>) -> Result<Self> {
        let name = args.first().context("no command")?;
        let path = if name.contains('/') {
            check_executable(name.as_ref())
                .map_err(|e| anyhow!("exec: {name:?}: {}", e.to_string().to_lowercase()))?;
            name.into()
        } else {
            let folders = variable(&env, "PATH").unwrap_or_default().split_terminator(':');
            let found = folders
                .map(|folder| Path::new(folder).join(name))
                .find(|path| check_executable(path).is_ok());
            found.with_context(|| format!("exec: {name:?}: executable file not found in $PATH"))?
        };
        let c_strings =
            |strings: &[String]| strings.iter().map(|s| CString::new(&**s)).collect::<Result<_, _>>();
        Ok(Self {
            path: CString::new(path.into_os_string().into_encoded_bytes())?,
            args: c_strings(args).context("bad argument")?,
            env: c_strings(&env).context("bad environment variable")?,
        })
    }

    pub fn execute(&self) -> anyhow::Error {
        let error = sys::execute(&self.path, &self.args, &self.env);
        anyhow!("exec {}: {}", self.path.to_string_lossy(), error.to_string().to_lowercase())
    }
}
