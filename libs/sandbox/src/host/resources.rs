//! Acquires a sandbox's resources on the host, and runs programs and threads in them.

use std::cell::Cell;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;

use smolder_config::{Upper, VmSize};
use smolder_firecracker::Jail;

use super::ceilings::Ceilings;
use super::child::{Child, Program};
use super::cleanup::CleanupRecord;
use super::dirs::{
    INSPECTION, JAIL, OLD_JAIL, SUCCESSOR_JAIL, create_dir_under, create_sandbox_dir, remove_tree,
};
use super::shim_cgroup::PendingMove;
use super::thread::NetworkNamespace;
use crate::error::{Context, Result};
use crate::task::blocking;

/// Where a sandbox's VMMs run, and as which user.
pub struct Host {
    /// The sandbox's directory and cgroups.
    pub cleanup: CleanupRecord,
    /// The process whose PID containerd reports as the task's. It holds the sandbox's network namespace.
    pub placeholder: Child,
    /// The user and group ID of the sandbox's unprivileged processes.
    pub uid: u32,
    /// The container's `oom_score_adj`, which each program that is spawned for the sandbox gets.
    oom_score_adj: Cell<i32>,
    /// The limits that the cgroup was last given.
    ceilings: Cell<Option<Ceilings>>,
    shim_move: Cell<Option<PendingMove>>,
}

impl Host {
    /// Creates the directory and the cgroup that `cleanup` lists, and starts the placeholder process.
    ///
    /// The placeholder joins the namespace `network`, or a new one, and has `root` as its root directory.
    pub async fn acquire(
        cleanup: CleanupRecord,
        network: Option<BorrowedFd<'_>>,
        root: BorrowedFd<'_>,
        first_uid: u32,
        oom_score_adj: i32,
    ) -> Result<Self> {
        // The shim's PID is unique among running shims, so the UID needs no registry.
        let uid = first_uid + std::process::id();
        // A reboot removes the bundle with its record, but leaves the previous task's directory.
        cleanup.clear_dir()?;
        create_sandbox_dir(&cleanup.dir)?;
        let _scope_holder = cleanup.cgroup.create().await?;
        let placeholder = Child::spawn_placeholder(&cleanup.cgroup, network, root, uid)
            .await
            .context("start the task's process")?;
        Ok(Self {
            cleanup,
            placeholder,
            uid,
            oom_score_adj: oom_score_adj.into(),
            ceilings: Cell::default(),
            shim_move: Cell::default(),
        })
    }

    /// Limits the cgroups of the sandbox and of the shim to what a guest of this size can need. The shim's limits also allow for
    /// `largest_upper`, since a running guest's upper can be resized.
    pub async fn limit_for(&self, size: &VmSize, largest_upper: Upper) -> Result<()> {
        let ceilings = Ceilings::of(size);
        if self.ceilings.get() != Some(ceilings) {
            self.cleanup.cgroup.set_ceilings(ceilings).await.context("limit the sandbox's cgroup")?;
            self.ceilings.set(Some(ceilings));
            self.settle_shim_move().await;
            self.shim_move.set(self.cleanup.shim_cgroup.as_ref().map(|cgroup| {
                cgroup.enter_soon(Ceilings::of_shim(&VmSize { upper: largest_upper, ..*size }))
            }));
        }
        Ok(())
    }

    /// Makes sure that the shim does not move into its cgroup after this has returned.
    pub async fn settle_shim_move(&self) {
        if let Some(pending) = self.shim_move.take() {
            pending.settle().await;
        }
    }

    /// Changes the `oom_score_adj` of the programs that are spawned from now on.
    pub fn set_oom_score_adj(&self, score: i32) {
        self.oom_score_adj.set(score);
    }

    /// Acquires the resources of an inspection VM, which has the directory `name` and an empty network namespace to
    /// itself. [`Self::close`] releases them.
    pub async fn for_inspection(&self, name: &str) -> Result<Self> {
        const ACTION: &str = "prepare an inspection VM";
        let cleanup = self.cleanup.for_inspection(name);
        remove_tree(&cleanup.dir)?;
        create_dir_under(&self.cleanup.dir, Path::new(INSPECTION).join(name))?;
        let root = File::open(&cleanup.dir).context(ACTION)?;
        let placeholder =
            Child::spawn_placeholder(&cleanup.cgroup, None, root.as_fd(), self.uid).await.context(ACTION)?;
        Ok(Self {
            cleanup,
            placeholder,
            uid: self.uid,
            oom_score_adj: self.oom_score_adj.clone(),
            ceilings: Cell::default(),
            shim_move: Cell::default(),
        })
    }

    /// Ends the placeholder process and removes the directory of an inspection VM.
    pub async fn close(self) -> Result<()> {
        self.placeholder.end().await;
        blocking(move || remove_tree(&self.cleanup.dir)).await
    }

    /// Starts `program` in the sandbox's network namespace.
    ///
    /// The program gets the container's `oom_score_adj`. It would otherwise inherit the shim's, which shields a
    /// process from the host's OOM killer.
    pub async fn spawn(&self, program: Program<'_>) -> io::Result<Child> {
        Child::spawn(program, &self.placeholder, self.oom_score_adj.get()).await
    }

    /// Runs `work` on a new thread in the sandbox's network namespace.
    pub async fn in_network<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        self.network_namespace()?.run(work).await
    }

    /// Returns a handle on the sandbox's network namespace, for a task that cannot borrow the host.
    pub fn network_namespace(&self) -> io::Result<NetworkNamespace> {
        Ok(NetworkNamespace::of(self.placeholder.pidfd().try_clone_to_owned()?))
    }

    /// Returns the jail in which the VMM runs, if there is a VMM.
    pub fn jail(&self) -> Jail {
        Jail::new(self.cleanup.dir.join(JAIL), self.uid)
    }

    /// Returns the jail in which a VMM waits for the next rollback, if one does.
    pub fn successor_jail(&self) -> Jail {
        Jail::new(self.cleanup.dir.join(SUCCESSOR_JAIL), self.uid)
    }

    /// Returns where the jail of a replaced VMM is moved for its removal.
    pub fn old_jail_dir(&self) -> std::path::PathBuf {
        self.cleanup.dir.join(OLD_JAIL)
    }
}
