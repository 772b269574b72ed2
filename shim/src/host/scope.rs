//! A cgroup that systemd makes and removes: a transient scope, for clients with its cgroup driver.

use std::io;
use std::path::PathBuf;
use std::process::Stdio;

use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::process::{Child, Command};

use crate::error::{Error, Result, printable};

#[derive(Clone, Serialize, Deserialize)]
pub struct Scope {
    slice: String,
    unit: String,
}

impl Scope {
    /// Takes the parts of `SLICE:PREFIX:NAME`.
    pub fn new([slice, prefix, name]: [&str; 3]) -> Result<Self> {
        let slice = if slice.is_empty() { "system.slice" } else { slice };
        let is_plain = |part: &str| part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
        if !slice.ends_with(".slice") || ![slice, prefix, name].into_iter().all(is_plain) {
            return Err(Error::Invalid(format!("{slice}:{prefix}:{name} does not name a systemd scope")));
        }
        Ok(Self { slice: slice.into(), unit: format!("{prefix}-{name}.scope") })
    }

    /// `a-b.slice` lies in `a.slice`, and `-.slice` is the root.
    pub fn path(&self) -> PathBuf {
        let name = self.slice.trim_end_matches(".slice").trim_matches('-');
        let ends = name.match_indices('-').map(|(at, _)| at).chain([name.len()]).filter(|&end| end > 0);
        ends.map(|end| format!("{}.slice", &name[..end])).chain([self.unit.clone()]).collect()
    }

    /// Returns when systemd has forgotten an emptied scope of this name.
    pub async fn stop(&self) -> io::Result<()> {
        Command::new("systemctl").args(["stop", "--", &self.unit]).output().await.map(drop)
    }

    /// A scope lasts while it has a process. This gives it one, which ends when it is dropped.
    pub async fn start(&self) -> io::Result<Child> {
        let mut command = Command::new("systemd-run");
        command.args(["--scope", "--quiet", "--collect", "--property=Delegate=yes"]);
        command.args([format!("--slice={}", self.slice), format!("--unit={}", self.unit)]).arg("cat");
        let mut holder =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
        let (stdin, stdout) = holder.stdin.as_mut().zip(holder.stdout.as_mut()).expect("both are piped");
        if stdin.write_u8(0).await.is_ok() && stdout.read_u8().await.is_ok() {
            return Ok(holder);
        }
        let said = holder.wait_with_output().await?.stderr;
        Err(io::Error::other(printable(String::from_utf8_lossy(&said).trim())))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_scope_lies_where_systemd_puts_it() {
        for (slice, above) in [("", "system.slice/"), ("-.slice", ""), ("a-b.slice", "a.slice/a-b.slice/")] {
            assert_eq!(
                Scope::new([slice, "p", "n"]).unwrap().path(),
                PathBuf::from(format!("{above}p-n.scope"))
            );
        }
        assert!(Scope::new(["a.slice", "p", "../n"]).is_err());
    }
}
