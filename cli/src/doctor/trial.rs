//! Proves the host by running a real sandbox. It needs no image, because its root filesystem holds only this program.

use std::time::Instant;
use std::{env, fs};

use anyhow::{Result, ensure};
use smolder_config::names::RUNTIME;

use super::finding::{Finding, fail, ok};
use crate::containerd_layout::Layout;
use crate::install::shared_libraries;
use crate::installation::Installation;
use crate::system;

pub fn run(layout: &Layout, installation: &Installation) -> Finding {
    let started = Instant::now();
    match run_sandbox(layout, installation) {
        Ok(()) => ok(format!("one started, ran and ended in {:.1} s", started.elapsed().as_secs_f32())),
        Err(error) => fail(error, format!("see the checks above, and `journalctl -u {}`", layout.unit)),
    }
}

fn run_sandbox(layout: &Layout, installation: &Installation) -> Result<()> {
    let root = tempfile::tempdir_in("/var/tmp")?;
    let program = env::current_exe()?;
    fs::copy(&program, root.path().join("smolder"))?;
    for (path, bytes) in shared_libraries(&program)? {
        system::replace_file(&root.path().join(path), &bytes, 0o755)?;
    }
    let mut ctr = layout.command("ctr");
    ctr.arg("--address").arg(&installation.config.containerd_address);
    ctr.args(["run", "--rm", "--read-only", "--runtime"])
        .arg(installation.unusual_shim().unwrap_or(RUNTIME.into()));
    ctr.arg("--rootfs").arg(root.path()).arg(format!("smolder-doctor-{}", std::process::id()));
    let printed = system::run(ctr.args(["/smolder", "--version"]))?;
    ensure!(printed.trim_end().ends_with(env!("CARGO_PKG_VERSION")), "the sandbox printed {printed:?}");
    Ok(())
}
