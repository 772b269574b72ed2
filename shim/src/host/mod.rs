//! What a sandbox holds on the host whether or not its VM is running: a UID, a cgroup, a folder,
//! and the process that is the task's PID.

mod bpf;
mod cgroup;
mod child;
mod hooks;
mod scope;
mod sys;

use std::fs::{self, DirBuilder};
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use rustix::thread::{ThreadNameSpaceType, move_into_thread_name_spaces};
use serde::{Deserialize, Serialize};
pub use smolder_store::ignore_not_found;
use smolder_store::layout::snapshot::{SAVE_SOCKET, SUSPEND_RECORD};

pub use self::bpf::catch_localhost;
pub use self::cgroup::Cgroup;
pub use self::child::{Child, Program};
pub use self::hooks::Hooks;
pub use self::sys::{
    awaitable, create_tap, enter_mount_namespace, new_mount_namespace, open_tap, pass_from_3,
    set_mount_attributes,
};
use crate::error::{Context, Result};

const RECORD: &str = "smolder.json";
/// In the sandbox's folder.
pub const JAIL: &str = "jail";
/// There too: a template or a checkpoint in the making.
pub const TEMPORARY_SNAPSHOT: &str = "draft";

/// And a checkpoint whose guest is restored only to be read.
const INSPECTION: &str = "annex";

/// Everything that would outlast a killed shim. It is written to the bundle before any of it
/// exists, so that the `delete` command can release it.
#[derive(Clone, Serialize, Deserialize)]
#[serde(tag = "format", rename = "smolder-footprint-1")]
pub struct CleanupRecord {
    bundle: PathBuf,
    #[serde(rename = "folder")]
    pub dir: PathBuf,
    pub cgroup: Cgroup,
    /// Where a template boots for a pod. Under the pod's own limits that would hold up the whole node's.
    #[serde(default)]
    workshop: Option<Cgroup>,
}

/// Where a sandbox's VMMs run, and as whom.
pub struct Host {
    pub cleanup: CleanupRecord,
    pub placeholder: Child,
    pub uid: u32,
    pub oom_score_adj: i32,
}

impl CleanupRecord {
    pub fn record(bundle: &Path, folder: PathBuf, cgroup: Cgroup, is_pod: bool) -> Result<Self> {
        let workshop = Path::new("smolder/templates").join(folder.file_name().unwrap_or_default());
        let workshop = is_pod.then(|| Cgroup::claim(&workshop)).transpose()?;
        let footprint = Self { bundle: bundle.into(), dir: folder, cgroup, workshop };
        let draft = bundle.join("smolder.json.new");
        let write = || {
            fs::write(&draft, serde_json::to_vec(&footprint)?)?;
            fs::rename(&draft, bundle.join(RECORD))
        };
        write().context("write to the bundle")?;
        Ok(footprint)
    }

    pub fn recorded_in(bundle: &Path) -> Result<Option<Self>> {
        match fs::read(bundle.join(RECORD)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            read => serde_json::from_slice(&read.context("read the bundle")?).context("read the bundle"),
        }
    }

    pub fn has_suspended_vm(&self) -> bool {
        self.dir.join(SUSPEND_RECORD).exists()
    }

    /// A sleeping guest stays, for the container's next start. It goes with the container.
    fn clear_folder(&self) -> Result<()> {
        if !self.has_suspended_vm() {
            return remove_tree(&self.dir);
        }
        [JAIL, TEMPORARY_SNAPSHOT, INSPECTION]
            .into_iter()
            .try_for_each(|name| remove_tree(&self.dir.join(name)))?;
        ignore_not_found(fs::remove_file(self.dir.join(SAVE_SOCKET))).context("remove the sandbox's socket")
    }

    /// The cgroup in which to boot a template.
    pub async fn create_template_cgroup(&self) -> Result<&Cgroup> {
        let Some(workshop) = &self.workshop else { return Ok(&self.cgroup) };
        workshop.create().await.map(|_| workshop)
    }

    pub fn remove_template_cgroup(&self) -> Result<()> {
        self.workshop.as_ref().map_or(Ok(()), Cgroup::destroy)
    }

    /// Kills what is left in the cgroup, and removes that and the folder. Blocks.
    pub fn release(&self) -> Result<()> {
        self.cgroup.destroy().and(self.remove_template_cgroup())?;
        self.clear_folder()?;
        // The next container of this name may get the same cgroup.
        ignore_not_found(fs::remove_file(self.bundle.join(RECORD))).context("write to the bundle")
    }
}

impl Host {
    /// The shim's PID is unique among running shims, so the UID needs no registry.
    pub async fn acquire(
        footprint: CleanupRecord,
        network: Option<BorrowedFd<'_>>,
        root: BorrowedFd<'_>,
        first_uid: u32,
        oom_score_adj: i32,
    ) -> Result<Self> {
        let uid = first_uid + std::process::id();
        // A reboot takes the bundle away and leaves the folder.
        footprint.clear_folder()?;
        create_sandbox_dir(&footprint.dir)?;
        let _holder = footprint.cgroup.create().await?;
        let anchor =
            Child::anchor(&footprint, network, root, uid).await.context("start the task's process")?;
        Ok(Self { cleanup: footprint, placeholder: anchor, uid, oom_score_adj })
    }

    /// A place for a second VM, with a folder and an empty network namespace of its own. [`Self::close`] ends it.
    pub async fn for_inspection(&self) -> Result<Self> {
        let footprint = CleanupRecord { dir: self.cleanup.dir.join(INSPECTION), ..self.cleanup.clone() };
        remove_tree(&footprint.dir).and_then(|()| create_dir_under(&self.cleanup.dir, INSPECTION))?;
        let spawned = async {
            Child::anchor(&footprint, None, fs::File::open(&footprint.dir)?.as_fd(), self.uid).await
        };
        Ok(Self {
            placeholder: spawned.await.context("make a place for a second VM")?,
            cleanup: footprint,
            ..*self
        })
    }

    pub async fn close(self) -> Result<()> {
        self.placeholder.end().await;
        crate::error::blocking(move || remove_tree(&self.cleanup.dir)).await
    }

    /// Does `work` on a thread of its own, in the sandbox's network namespace.
    pub async fn in_network<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let anchor = self.placeholder.pidfd().try_clone_to_owned()?;
        on_own_thread(move || {
            move_into_thread_name_spaces(anchor.as_fd(), ThreadNameSpaceType::NETWORK)?;
            work()
        })
        .await
    }
}

/// For work that leaves its thread in another namespace.
pub async fn on_own_thread<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    let (sender, done) = tokio::sync::oneshot::channel();
    std::thread::Builder::new().spawn(move || sender.send(work()))?;
    done.await.expect("a panic aborts the shim")
}

pub fn create_private_dir(path: &Path) -> Result<()> {
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(path)
        .context(format_args!("create {}", path.display()))
}

/// For all that lies in a snapshot. That can be removed under a shim which containerd has given up on, and if
/// `base` were made again, nobody would remove it.
pub fn create_dir_under(base: &Path, path: impl AsRef<Path>) -> Result<()> {
    let mut folder = base.to_owned();
    path.as_ref().iter().try_for_each(|name| {
        folder.push(name);
        match DirBuilder::new().mode(0o700).create(&folder) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
            made => made.context(format_args!("create {}", folder.display())),
        }
    })
}

/// `folder` is `SNAPSHOT/sandboxes/NAME`.
pub fn create_sandbox_dir(folder: &Path) -> Result<()> {
    let snapshot = folder.ancestors().nth(2).expect("it lies in a snapshot");
    create_dir_under(snapshot, folder.strip_prefix(snapshot).expect("that is its ancestor"))
}

/// Follows no link, so it is safe on a jail.
pub fn remove_tree(path: &Path) -> Result<()> {
    ignore_not_found(fs::remove_dir_all(path)).context(format_args!("remove {}", path.display()))
}
