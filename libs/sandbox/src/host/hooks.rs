//! The spec's OCI hooks, which run on the host as they would under runc. nerdctl uses hooks to set up and tear
//! down its networks.

use std::fs::{self, File};
use std::io::{self, Seek};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;
use std::time::Duration;

use oci_spec::runtime::{Hook, Spec};
use rustix::fs::{MemfdFlags, memfd_create};
use serde_json::{Value, json};
use tokio::process::Command;

use crate::error::{Context, Error, Result};
use crate::text::printable;

/// A file that is in the bundle from before the first hook runs until the poststop hooks run.
const POSTSTOP_MARKER: &str = "smolder-poststop";
/// How much of the end of a failed hook's output goes into the error.
const MAX_OUTPUT_BYTES: usize = 1500;

/// The hooks of one container.
pub struct Hooks {
    hooks: oci_spec::runtime::Hooks,
    /// The OCI state that each hook reads from stdin, without its `status` and `pid`.
    state: Value,
    poststop_marker: PathBuf,
}

impl Hooks {
    /// Returns the hooks that `spec` gives the container `id`.
    pub fn of(spec: &Spec, id: &str, bundle: &Path) -> Self {
        Self {
            hooks: spec.hooks().clone().unwrap_or_default(),
            state: json!({
                "ociVersion": spec.version(),
                "id": id,
                "bundle": bundle,
                "annotations": spec.annotations(),
            }),
            poststop_marker: bundle.join(POSTSTOP_MARKER),
        }
    }

    /// Runs the prestart hooks and then the createRuntime hooks, and stops at the first that fails.
    pub async fn run_create_hooks(&self, pid: u32) -> Result<()> {
        if self.hooks.poststop().is_some() {
            File::create(&self.poststop_marker).context("write to the bundle")?;
        }
        for hooks in [self.hooks.prestart(), self.hooks.create_runtime()] {
            for hook in hooks.iter().flatten() {
                self.run(hook, "creating", pid).await?;
            }
        }
        Ok(())
    }

    /// Runs the poststart hooks. A failure is only logged.
    pub async fn run_poststart(&self, pid: u32) {
        self.run_and_log_failures(self.hooks.poststart().as_deref(), "running", pid).await;
    }

    /// Runs the poststop hooks, unless the shim or its `delete` command already has. A failure is only logged.
    pub async fn run_poststop(&self) {
        if fs::remove_file(&self.poststop_marker).is_ok() {
            self.run_and_log_failures(self.hooks.poststop().as_deref(), "stopped", 0).await;
        }
    }

    async fn run_and_log_failures(&self, hooks: Option<&[Hook]>, status: &str, pid: u32) {
        for hook in hooks.unwrap_or_default() {
            if let Err(error) = self.run(hook, status, pid).await {
                tracing::warn!("{error}");
            }
        }
    }

    async fn run(&self, hook: &Hook, status: &str, pid: u32) -> Result<()> {
        let mut state = self.state.clone();
        state["status"] = status.into();
        state["pid"] = pid.into();
        let path = hook.path();
        let (exit, output) = execute(hook, &state).await.context(format_args!("run the hook {path:?}"))?;
        if !exit.success() {
            return Err(Error::Invalid(format!("the hook {path:?} failed ({exit}): {output}")));
        }
        Ok(())
    }
}

/// Runs `hook` with `state` on its stdin, and returns its exit status and the end of its output.
async fn execute(hook: &Hook, state: &Value) -> io::Result<(ExitStatus, String)> {
    // The streams are files, not pipes, because a hook may leave a process behind that keeps them open.
    let mut input = memory_file()?;
    let output = memory_file()?;
    serde_json::to_writer(io::BufWriter::new(&input), state)?;
    input.rewind()?;

    let mut command = Command::new(hook.path());
    if let Some((name, arguments)) = hook.args().as_deref().and_then(<[_]>::split_first) {
        command.arg0(name).args(arguments);
    }
    if let Some(env) = hook.env() {
        command.env_clear().envs(env.iter().filter_map(|entry| entry.split_once('=')));
    }
    command.stdin(input).stdout(output.try_clone()?).stderr(output.try_clone()?).kill_on_drop(true);

    let seconds = hook.timeout().and_then(|seconds| seconds.try_into().ok());
    let timeout = seconds.map_or(Duration::MAX, Duration::from_secs);
    let exit = tokio::time::timeout(timeout, command.status()).await??;
    Ok((exit, read_tail(&output)?))
}

fn read_tail(output: &File) -> io::Result<String> {
    let mut tail = [0; MAX_OUTPUT_BYTES];
    let offset = output.metadata()?.len().saturating_sub(MAX_OUTPUT_BYTES as u64);
    let length = output.read_at(&mut tail, offset)?;
    Ok(printable(String::from_utf8_lossy(&tail[..length]).trim()))
}

fn memory_file() -> io::Result<File> {
    Ok(memfd_create("hook", MemfdFlags::CLOEXEC)?.into())
}
