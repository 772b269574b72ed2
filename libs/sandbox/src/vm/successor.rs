//! A VMM that is started ahead of a rollback, so that the rollback need not wait for the jailer.
//!
//! A sandbox has a successor only while it runs, and only once it has made a checkpoint or been rolled back.

use std::os::unix::fs::MetadataExt;
use std::rc::Rc;
use std::time::Duration;

use smolder_vm_snapshot::files::{FIRECRACKER, SnapshotDir};
use tokio::task::{JoinHandle, JoinSet};

use super::vmm::{JailedProcess, Purpose};
use crate::error::{Context, Result};
use crate::host::{Child, Host, remove_tree};

/// The start waits this long, so that it does not slow the work which follows a checkpoint or a rollback.
const START_DELAY: Duration = Duration::from_millis(500);

/// A sandbox's successor, if it has one. Dropping this kills the process.
#[derive(Default)]
pub struct Successor {
    /// The task's result is the process, and the inode of the Firecracker program that it runs.
    start: JoinSet<Result<(JailedProcess, u64)>>,
    /// The killed VMM of a guest that is being replaced. It holds the sandbox's taps until it has exited.
    predecessor: Option<Child>,
    /// The removal of the last predecessor's jail. That jail may have the last links to large disks, which take long to free.
    jail_removal: Option<JoinHandle<()>>,
}

impl Successor {
    /// Soon starts the Firecracker program of `snapshot`, unless there is a successor already.
    pub fn prepare(&mut self, host: &Rc<Host>, snapshot: &SnapshotDir) {
        if !self.start.is_empty() {
            return;
        }
        let host = Rc::clone(host);
        let snapshot = snapshot.clone();
        self.start.spawn_local(async move {
            tokio::time::sleep(START_DELAY).await;
            let program = program_inode(&snapshot)?;
            let process = JailedProcess::start(
                &host,
                host.successor_jail(),
                &host.cleanup.cgroup,
                &snapshot,
                Purpose::Load,
            );
            Ok((process.await?, program))
        });
    }

    /// Takes a VMM that has been killed, so that the next guest can be prepared while that VMM exits.
    pub(super) fn follow(&mut self, predecessor: Child) {
        self.predecessor = Some(predecessor);
    }

    /// Returns the process if it can load `snapshot`, after moving its jail to the usual place. This first waits for the predecessor.
    pub(super) async fn take(&mut self, host: &Host, snapshot: &SnapshotDir) -> Option<JailedProcess> {
        self.await_predecessor(host).await;
        let (mut process, program) = self.stop_waiting(host).await?;
        let fits = process.is_ready() && program_inode(snapshot).is_ok_and(|needed| needed == program);
        if fits && process.move_to(host.jail()).is_ok() {
            return Some(process);
        }
        process.end().await;
        None
    }

    /// Ends the process, and waits until its jail and the predecessor's have been removed.
    pub async fn end(&mut self, host: &Host) {
        self.await_predecessor(host).await;
        self.await_jail_removal().await;
        if let Some((process, _)) = self.stop_waiting(host).await {
            process.end().await;
        }
    }

    /// Waits until the killed VMM has exited, if there is one, and has its jail removed in the background.
    pub async fn await_predecessor(&mut self, host: &Host) {
        let Some(predecessor) = self.predecessor.take() else { return };
        predecessor.end().await;
        self.await_jail_removal().await;
        // A jail that cannot be moved is removed by the next start of a VMM, and one that cannot be removed goes with the sandbox's directory.
        let old_jail = host.old_jail_dir();
        if std::fs::rename(host.jail().base(), &old_jail).is_ok() {
            self.jail_removal = Some(tokio::task::spawn_blocking(move || drop(remove_tree(&old_jail))));
        }
    }

    async fn await_jail_removal(&mut self) {
        if let Some(removal) = self.jail_removal.take() {
            removal.await.expect("a panic aborts the process");
        }
    }

    /// Returns the process if it has started. Otherwise cancels the start.
    async fn stop_waiting(&mut self, host: &Host) -> Option<(JailedProcess, u64)> {
        self.start.abort_all();
        let started = self.start.join_next().await?.ok().and_then(Result::ok);
        if started.is_none() {
            // A jail that cannot be removed here is removed with the sandbox's directory.
            let _ = remove_tree(host.successor_jail().base());
        }
        started
    }
}

/// Snapshots that descend from one template have hard links to the same program.
fn program_inode(snapshot: &SnapshotDir) -> Result<u64> {
    Ok(snapshot.path(FIRECRACKER).metadata().context("find Firecracker")?.ino())
}
