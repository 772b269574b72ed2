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
use smolder_config::names::snapshot::{ASLEEP, SAVE_SOCKET};
pub use smolder_snapshot::absent;

pub use self::bpf::catch_localhost;
pub use self::cgroup::Cgroup;
pub use self::child::{Child, Program};
pub use self::hooks::Hooks;
pub use self::sys::{
    awaitable, create_tap, enter_mount_namespace, new_mount_namespace, open_tap, pass_from_3,
    set_mount_attributes,
};
use crate::error::{Doing, Result};

const RECORD: &str = "smolder.json";
/// In the sandbox's folder.
pub const JAIL: &str = "jail";
/// There too: a template or a checkpoint in the making.
pub const DRAFT: &str = "draft";

/// And a checkpoint whose guest is restored only to be read.
const ANNEX: &str = "annex";

/// Everything that would outlast a killed shim. It is written to the bundle before any of it
/// exists, so that the `delete` command can release it.
#[derive(Clone, Serialize, Deserialize)]
#[serde(tag = "format", rename = "smolder-footprint-1")]
pub struct Footprint {
    bundle: PathBuf,
    pub folder: PathBuf,
    pub cgroup: Cgroup,
    /// Where a template boots for a pod. Under the pod's own limits that would hold up the whole node's.
    #[serde(default)]
    workshop: Option<Cgroup>,
}

/// Where a sandbox's VMMs run, and as whom.
pub struct Host {
    pub footprint: Footprint,
    pub anchor: Child,
    pub uid: u32,
    pub oom_score_adj: i32,
}

impl Footprint {
    pub fn record(bundle: &Path, folder: PathBuf, cgroup: Cgroup, is_pod: bool) -> Result<Self> {
        let workshop = Path::new("smolder/templates").join(folder.file_name().unwrap_or_default());
        let workshop = is_pod.then(|| Cgroup::claim(&workshop)).transpose()?;
        let footprint = Self { bundle: bundle.into(), folder, cgroup, workshop };
        let draft = bundle.join("smolder.json.new");
        let write = || {
            fs::write(&draft, serde_json::to_vec(&footprint)?)?;
            fs::rename(&draft, bundle.join(RECORD))
        };
        write().doing("write to the bundle")?;
        Ok(footprint)
    }

    pub fn recorded_in(bundle: &Path) -> Result<Option<Self>> {
        match fs::read(bundle.join(RECORD)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            read => serde_json::from_slice(&read.doing("read the bundle")?).doing("read the bundle"),
        }
    }

    pub fn holds_a_sleeper(&self) -> bool {
        self.folder.join(ASLEEP).exists()
    }

    /// A sleeping guest stays, for the container's next start. It goes with the container.
    fn clear_folder(&self) -> Result<()> {
        if !self.holds_a_sleeper() {
            return remove_tree(&self.folder);
        }
        [JAIL, DRAFT, ANNEX].into_iter().try_for_each(|name| remove_tree(&self.folder.join(name)))?;
        absent(fs::remove_file(self.folder.join(SAVE_SOCKET))).doing("remove the sandbox's socket")
    }

    /// The cgroup in which to boot a template.
    pub async fn open_workshop(&self) -> Result<&Cgroup> {
        let Some(workshop) = &self.workshop else { return Ok(&self.cgroup) };
        workshop.create().await.map(|_| workshop)
    }

    pub fn close_workshop(&self) -> Result<()> {
        self.workshop.as_ref().map_or(Ok(()), Cgroup::destroy)
    }

    /// Kills what is left in the cgroup, and removes that and the folder. Blocks.
    pub fn release(&self) -> Result<()> {
        self.cgroup.destroy().and(self.close_workshop())?;
        self.clear_folder()?;
        // The next container of this name may get the same cgroup.
        absent(fs::remove_file(self.bundle.join(RECORD))).doing("write to the bundle")
    }
}

impl Host {
    /// The shim's PID is unique among running shims, so the UID needs no registry.
    pub async fn acquire(
        footprint: Footprint,
        network: Option<BorrowedFd<'_>>,
        root: BorrowedFd<'_>,
        first_uid: u32,
        oom_score_adj: i32,
    ) -> Result<Self> {
        let uid = first_uid + std::process::id();
        // A reboot takes the bundle away and leaves the folder.
        footprint.clear_folder()?;
        make_sandbox_folder(&footprint.folder)?;
        let _holder = footprint.cgroup.create().await?;
        let anchor = Child::anchor(&footprint, network, root, uid).await.doing("start the task's process")?;
        Ok(Self { footprint, anchor, uid, oom_score_adj })
    }

    /// A place for a second VM, with a folder and an empty network namespace of its own. [`Self::close`] ends it.
    pub async fn annex(&self) -> Result<Self> {
        let footprint = Footprint { folder: self.footprint.folder.join(ANNEX), ..self.footprint.clone() };
        remove_tree(&footprint.folder).and_then(|()| make_within(&self.footprint.folder, ANNEX))?;
        let spawned = async {
            Child::anchor(&footprint, None, fs::File::open(&footprint.folder)?.as_fd(), self.uid).await
        };
        Ok(Self { anchor: spawned.await.doing("make a place for a second VM")?, footprint, ..*self })
    }

    pub async fn close(self) -> Result<()> {
        self.anchor.end().await;
        crate::error::blocking(move || remove_tree(&self.footprint.folder)).await
    }

    /// Does `work` on a thread of its own, in the sandbox's network namespace.
    pub async fn in_network<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let anchor = self.anchor.pidfd().try_clone_to_owned()?;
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

pub fn make_folder(path: &Path) -> Result<()> {
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(path)
        .doing(format_args!("create {}", path.display()))
}

/// For all that lies in a snapshot. That can be removed under a shim which containerd has given up on, and if
/// `base` were made again, nobody would remove it.
pub fn make_within(base: &Path, path: impl AsRef<Path>) -> Result<()> {
    let mut folder = base.to_owned();
    path.as_ref().iter().try_for_each(|name| {
        folder.push(name);
        match DirBuilder::new().mode(0o700).create(&folder) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
            made => made.doing(format_args!("create {}", folder.display())),
        }
    })
}

/// `folder` is `SNAPSHOT/sandboxes/NAME`.
pub fn make_sandbox_folder(folder: &Path) -> Result<()> {
    let snapshot = folder.ancestors().nth(2).expect("it lies in a snapshot");
    make_within(snapshot, folder.strip_prefix(snapshot).expect("that is its ancestor"))
}

/// Follows no link, so it is safe on a jail.
pub fn remove_tree(path: &Path) -> Result<()> {
    absent(fs::remove_dir_all(path)).doing(format_args!("remove {}", path.display()))
}
