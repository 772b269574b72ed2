//! The shim's side of a *pager*: the transfer process that serves a clone's memory while its checkpoint is still arriving.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use smolder_vm_snapshot::transfer::{Job, PARTIAL_CHECKPOINT, Report, SOCKET};
use smolder_vm_snapshot::{SnapshotDir, random_id};
use tokio::io::AsyncWriteExt;
use tokio::sync::{Notify, watch};
use tokio::task::JoinSet;

use super::Bucket;
use super::transfer::Transfer;
use crate::error::{Error, Result};
use crate::host::{PAGERS, create_dir_under, remove_tree};
use crate::text::printable;

/// A pager that is ready for its VM. Dropping this ends the process, and removes its directory.
pub struct Pager {
    dir: PathBuf,
    state: watch::Receiver<State>,
    hurry: Arc<Notify>,
    _task: JoinSet<()>,
}

#[derive(Default)]
struct State {
    is_ready: bool,
    /// Whether all of the memory is on this host.
    is_complete: bool,
    /// How many attempts to fetch the rest have failed.
    delays: u64,
    /// Why the last of those attempts has failed.
    delay: Option<String>,
    /// Why the process has ended.
    failure: Option<String>,
}

impl Pager {
    /// Starts a pager for the checkpoint `name` under `sandbox_dir`, and waits until a VM can start from it.
    pub async fn start(bucket: &Bucket, name: String, sandbox_dir: &Path) -> Result<Self> {
        let subdirectory = Path::new(PAGERS).join(random_id());
        create_dir_under(sandbox_dir, &subdirectory)?;
        let dir = sandbox_dir.join(subdirectory);
        let transfer =
            bucket.start(&Job::Page { namespace: bucket.namespace.clone(), name, dir: dir.clone() })?;
        let (publisher, state) = watch::channel(State::default());
        let hurry = Arc::new(Notify::new());
        let mut task = JoinSet::new();
        task.spawn(follow(transfer, publisher, Arc::clone(&hurry)));

        let pager = Self { dir, state, hurry, _task: task };
        pager.wait_for(|state| state.is_ready).await;
        let failure = pager.state.borrow().failure.clone();
        failure.map_or(Ok(pager), |cause| Err(Error::Store(io::Error::other(cause))))
    }

    /// Returns the directory that has all of the checkpoint but its memory.
    pub fn partial_checkpoint(&self) -> PathBuf {
        self.dir.join(PARTIAL_CHECKPOINT)
    }

    /// Returns the socket to which Firecracker connects.
    pub fn socket(&self) -> PathBuf {
        self.dir.join(SOCKET)
    }

    /// Returns the directory with the memory's files, if they have arrived.
    pub fn memory(&self) -> Option<SnapshotDir> {
        self.state.borrow().is_complete.then(|| SnapshotDir(self.dir.clone()))
    }

    /// Has the pager fetch the rest now, and returns [`Self::memory`]. This fails if the pager's next attempt does.
    pub async fn finish(&self) -> Result<SnapshotDir> {
        self.hurry.notify_one();
        let earlier_delays = self.state.borrow().delays;
        self.wait_for(|state| state.is_complete || state.delays > earlier_delays).await;
        self.memory().ok_or_else(|| {
            let state = self.state.borrow();
            let cause = state.failure.as_ref().or(state.delay.as_ref()).cloned().unwrap_or_default();
            Error::Store(io::Error::other(format!("part of its memory is still only in the bucket: {cause}")))
        })
    }

    /// Waits until the bucket is no longer needed, or the process has ended.
    pub async fn completed(&self) {
        self.wait_for(|state| state.is_complete).await;
    }

    /// Waits for the process to end. A VM that then touches a new page waits for ever, and so must be killed.
    pub async fn ended(&self) -> Error {
        self.wait_for(|_| false).await;
        self.failure().expect("the wait ends only with a failure")
    }

    /// Returns why the process has ended, if it has.
    pub fn failure(&self) -> Option<Error> {
        let cause = self.state.borrow().failure.clone()?;
        Some(Error::Transition(format!("the guest's memory could not be fetched: {cause}")))
    }

    /// Waits until the state `is_reached`, or the process has ended.
    async fn wait_for(&self, is_reached: impl Fn(&State) -> bool) {
        let _ = self.state.clone().wait_for(|state| is_reached(state) || state.failure.is_some()).await;
    }
}

impl Drop for Pager {
    fn drop(&mut self) {
        // A directory that cannot be removed here is removed with the sandbox's.
        let _ = remove_tree(&self.dir);
    }
}

/// Publishes the pager's reports until it exits.
async fn follow(mut transfer: Transfer, state: watch::Sender<State>, hurry: Arc<Notify>) {
    loop {
        let line = tokio::select! {
            line = transfer.stdout.next_line() => line,
            () = hurry.notified() => {
                let _ = transfer.stdin.write_all(b"\n").await;
                continue;
            }
        };
        let Ok(Some(line)) = line else { break };
        match serde_json::from_str(&line) {
            Ok(Report::Ready) => state.send_modify(|state| state.is_ready = true),
            Ok(Report::Delayed(cause)) => {
                let cause = printable(&cause);
                tracing::warn!("cannot fetch the rest of the checkpoint yet: {cause}");
                state.send_modify(|state| {
                    state.delays += 1;
                    state.delay = Some(cause);
                });
            }
            Ok(Report::Complete) => {
                tracing::info!("the whole checkpoint has arrived from the bucket");
                state.send_modify(|state| state.is_complete = true);
            }
            Err(error) => tracing::warn!("cannot read the pager's report: {error}"),
        }
    }
    let failure =
        transfer.finish().await.err().map_or("its pager has exited".into(), |error| error.to_string());
    state.send_modify(|state| state.failure = Some(failure));
}
