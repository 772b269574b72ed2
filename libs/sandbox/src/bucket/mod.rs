//! A sandbox's use of the bucket. All of that work is done by *transfer processes*, which
//! [`smolder_vm_snapshot::transfer`] describes.

mod offloader;
mod pager;
mod transfer;

use std::fs::File;
use std::os::fd::AsRawFd;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use smolder_config::Config;
use smolder_vm_snapshot::transfer::{COMMAND, Job};
use tokio::process::Command;

pub(crate) use self::offloader::Offloader;
pub(crate) use self::pager::Pager;
use self::transfer::Transfer;
use crate::error::{Context, Result};

/// The program that is installed beside the shim.
const PROGRAM: &str = "smolder";

/// What starts a sandbox's transfer processes.
#[derive(Clone)]
pub struct Bucket {
    /// The program stays open, so that an upgrade of Smolder does not change it under a running shim.
    program: Arc<File>,
    namespace: String,
    offload_after: Option<Duration>,
}

impl Bucket {
    /// Returns `None` if the configuration has no bucket. `namespace` is the sandbox's containerd namespace.
    pub fn open(config: &Config, namespace: &str) -> Result<Option<Self>> {
        let Some(remote) = &config.remote else { return Ok(None) };
        let path = std::env::current_exe().context("find the shim's program")?.with_file_name(PROGRAM);
        let program = File::open(&path).context(format_args!("open {}", path.display()))?;
        Ok(Some(Self {
            program: Arc::new(program),
            namespace: namespace.into(),
            offload_after: remote.offload_after(),
        }))
    }

    /// Has a transfer process do `job`. Dropping the future ends the process.
    pub async fn run(&self, job: &Job) -> Result<()> {
        self.start(job)?.finish().await
    }

    /// Does [`Job::Revalidate`].
    pub async fn revalidate(&self, name: String) -> Result<()> {
        self.run(&Job::Revalidate { namespace: self.namespace.clone(), name }).await
    }

    /// Deletes offloaded memory from the bucket in the background. If that fails, `smolder tidy` deletes the memory later.
    pub fn discard(&self, id: String) {
        let command = self.command(&Job::Discard(id));
        drop(command.map(|mut command| {
            command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).spawn()
        }));
    }

    fn start(&self, job: &Job) -> Result<Transfer> {
        Transfer::start(self.command(job)?)
    }

    fn command(&self, job: &Job) -> Result<Command> {
        let job = serde_json::to_string(job).context("describe a transfer")?;
        let mut command =
            Command::new(format!("/proc/{}/fd/{}", std::process::id(), self.program.as_raw_fd()));
        command.arg0(PROGRAM).args([COMMAND, &job]).current_dir("/");
        Ok(command)
    }
}
