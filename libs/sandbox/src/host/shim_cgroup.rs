//! The cgroup that limits the shim's own work for its sandbox, and that of the shim's parser processes.
//!
//! This is not the sandbox's cgroup, whose processes are all killed at the end, and to which kubelet gives a pod's limits.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;
use tokio::task::JoinHandle;

use super::ceilings::Ceilings;
use super::cgroup::Cgroup;
use crate::error::{Context, Result};
use crate::task::blocking;

/// The parent of all shims' cgroups.
const SHIM_CGROUPS: &str = "smolder/shims";
/// Moving a process holds up the host's other work on cgroups for an RCU grace period. The shim therefore moves only once its
/// guest has run for this long, so that neither a start nor a short task waits for the move.
const MOVE_DELAY: Duration = Duration::from_secs(1);

/// A shim's cgroup, which need not exist yet.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct ShimCgroup {
    own: Cgroup,
    /// The cgroup in which containerd started the shim, as a path from the root cgroup.
    origin: PathBuf,
}

/// The shim's move into its cgroup, which may not have happened yet.
pub(super) struct PendingMove {
    cancel: oneshot::Sender<()>,
    task: JoinHandle<()>,
}

impl ShimCgroup {
    /// Names the cgroup of this shim, and creates nothing.
    pub fn new(name: &Path) -> Result<Self> {
        let cgroups = fs::read_to_string("/proc/self/cgroup").context("read the shim's cgroup")?;
        let origin = cgroups.lines().find_map(|line| line.strip_prefix("0::/")).unwrap_or_default();
        Ok(Self { own: Cgroup::at(&Path::new(SHIM_CGROUPS).join(name)), origin: origin.into() })
    }

    /// Moves the shim into its cgroup in the background, and gives the cgroup these limits.
    pub fn enter_soon(&self, ceilings: Ceilings) -> PendingMove {
        let (cancel, cancelled) = oneshot::channel();
        let cgroup = self.own.clone();
        let task = tokio::task::spawn_local(async move {
            if tokio::time::timeout(MOVE_DELAY, cancelled).await.is_err()
                && let Err(error) = enter(cgroup, ceilings).await
            {
                tracing::error!("{error}");
            }
        });
        PendingMove { cancel, task }
    }

    /// Removes the cgroup, if it exists. Its processes go back to where the shim came from, because they may include loggers that
    /// outlive the task. Blocks.
    pub fn remove(&self) -> Result<()> {
        let origin =
            Some(Cgroup::at(&self.origin)).filter(Cgroup::exists).unwrap_or_else(|| Cgroup::at("".as_ref()));
        self.own.move_processes_to(&origin).context("leave the shim's cgroup")?;
        self.own.destroy()
    }
}

async fn enter(cgroup: Cgroup, ceilings: Ceilings) -> Result<()> {
    cgroup.create().await?;
    let limit = async || -> io::Result<()> {
        cgroup.set_ceilings(ceilings).await?;
        let cgroup = cgroup.clone();
        blocking(move || cgroup.add_process(std::process::id())).await
    };
    limit().await.context("limit the shim")
}

impl PendingMove {
    /// Cancels the move, or waits for it if it has begun.
    pub async fn settle(self) {
        drop(self.cancel);
        let _ = self.task.await;
    }
}
