//! Ties a VM to the pager that serves its memory.

use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinSet;

use super::load::Loaded;
use crate::agent::{AgentClient, TimeoutExtension};
use crate::bucket::Pager;
use crate::error::{Error, Result};

/// A guest that waits for the bucket gets this much more time for each request. The pager notices a bucket that has stopped answering.
const TIMEOUT_EXTENSION: Duration = Duration::from_secs(600);

/// A VM's use of a pager, which lasts as long as the VM does.
pub(super) struct Paging {
    pager: Arc<Pager>,
    /// The task of [`Self::watch`] takes this.
    extension: Option<TimeoutExtension>,
    task: JoinSet<()>,
}

impl Paging {
    /// Lengthens the guest's timeouts until all of its memory has arrived.
    pub fn begin(pager: Arc<Pager>, agent: &AgentClient) -> Self {
        Self { pager, extension: Some(agent.extend_timeouts(TIMEOUT_EXTENSION)), task: JoinSet::new() }
    }

    /// Returns the VMM that `load` starts, unless the pager ends first. That VMM is killed as soon as the pager ends.
    pub async fn watch(&mut self, load: impl Future<Output = Result<Loaded>>) -> Result<Loaded> {
        let loaded = tokio::select! {
            biased;
            failure = self.pager.ended() => return Err(failure),
            loaded = load => loaded?,
        };
        let kill = loaded.vmm.killer()?;
        let pager = Arc::clone(&self.pager);
        let extension = self.extension.take();
        self.task.spawn(async move {
            pager.completed().await;
            drop(extension);
            pager.ended().await;
            kill();
        });
        Ok(loaded)
    }

    /// Returns why the pager has ended, if it has.
    pub fn failure(&self) -> Option<Error> {
        self.pager.failure()
    }
}
