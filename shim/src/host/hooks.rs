//! The spec's OCI hooks, which run on the host as they would under runc. nerdctl's set up and
//! tear down its networks.

use std::fs::{self, File};
use std::io::{self, Seek};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use oci_spec::runtime::{Hook, Spec};
use rustix::fs::{MemfdFlags, memfd_create};
use serde_json::{Value, json};
use tokio::process::Command;

use crate::error::{Context, Error, Result, printable};

/// In the bundle, from before the first hook runs until the poststop hooks do.
const POSTSTOP_DUE: &str = "smolder-poststop";

pub struct Hooks {
    hooks: oci_spec::runtime::Hooks,
    state: Value,
    due: PathBuf,
}

impl Hooks {
    pub fn of(spec: &Spec, id: &str, bundle: &Path) -> Self {
        let state = json!({"ociVersion": spec.version(), "id": id, "bundle": bundle, "annotations": spec.annotations()});
        Self { hooks: spec.hooks().clone().unwrap_or_default(), state, due: bundle.join(POSTSTOP_DUE) }
    }

    pub async fn run_create_hooks(&self, pid: u32) -> Result<()> {
        if self.hooks.poststop().is_some() {
            File::create(&self.due).context("write to the bundle")?;
        }
        for hook in [self.hooks.prestart(), self.hooks.create_runtime()].into_iter().flatten().flatten() {
            self.run(hook, "creating", pid).await?;
        }
        Ok(())
    }

    pub async fn run_poststart(&self, pid: u32) {
        self.run_all(self.hooks.poststart().as_deref(), "running", pid).await;
    }

    /// Runs them once, whether the shim or its `delete` command gets here first.
    pub async fn run_poststop(&self) {
        if fs::remove_file(&self.due).is_ok() {
            self.run_all(self.hooks.poststop().as_deref(), "stopped", 0).await;
        }
    }

    /// A failure of one of these changes nothing.
    async fn run_all(&self, hooks: Option<&[Hook]>, status: &str, pid: u32) {
        for hook in hooks.unwrap_or_default() {
            if let Err(error) = self.run(hook, status, pid).await {
                tracing::warn!("{error}");
            }
        }
    }

    async fn run(&self, hook: &Hook, status: &str, pid: u32) -> Result<()> {
        let mut state = self.state.clone();
        (state["status"], state["pid"]) = (status.into(), pid.into());
        let run = async {
            // Files and not pipes: a hook may leave a process behind that keeps them open.
            let [mut input, output] = [memory_file()?, memory_file()?];
            serde_json::to_writer(io::BufWriter::new(&input), &state)?;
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
            let status =
                tokio::time::timeout(seconds.map_or(Duration::MAX, Duration::from_secs), command.status());
            let (status, mut text) = (status.await??, [0; 1500]);
            let length = output.read_at(&mut text, output.metadata()?.len().saturating_sub(1500))?;
            io::Result::Ok((status, printable(String::from_utf8_lossy(&text[..length]).trim())))
        };
        match run.await.context(format_args!("run the hook {:?}", hook.path()))? {
            (status, _) if status.success() => Ok(()),
            (status, text) => {
                Err(Error::Invalid(format!("the hook {:?} failed ({status}): {text}", hook.path())))
            }
        }
    }
}

fn memory_file() -> io::Result<File> {
    Ok(memfd_create("hook", MemfdFlags::CLOEXEC)?.into())
}
