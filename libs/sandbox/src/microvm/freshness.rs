//! Keeps programs on the host from reading stale files in a converted root filesystem.
//!
//! Most programs mount the root filesystem themselves, and a [`ReaderWatch`] holds them up until the guest's changes have
//! been written back. Docker keeps one mount for as long as the container runs, and looks files up there without opening
//! anything first. So the rootfs proxy *covers* that mount, except while the task is paused or has ended.
//!
//! The kernel follows no symbolic link through that cover either. Docker checks a path and then uses it as root, and a guest could answer the
//! two lookups differently.

use std::io;
use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};

use rustix::fs::CWD;
use rustix::mount::{MoveMountFlags, mount_bind, move_mount};
use smolder_rootfs::ReaderWatch;
use smolder_store::mount::unmount;
use smolder_store::mount_table::top_mount_type;
use smolder_store::request_save;

use crate::containers::{Bundle, Upper};
use crate::error::{Context, Result};
use crate::task::blocking;

/// The directory in the bundle on which the rootfs proxy is mounted, so that it can be bound elsewhere more than once.
const PROXY_MOUNT_POINT: &str = "rootfs";

pub(super) struct Freshness {
    bundle: PathBuf,
    /// Docker's mount of the container's files.
    docker_mount: Option<PathBuf>,
    state: State,
    _readers: Option<ReaderWatch>,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    /// The rootfs proxy is mounted nowhere.
    Detached,
    Uncovered,
    Covered,
}

impl Freshness {
    pub fn new(bundle: &Bundle) -> Self {
        let docker_mount =
            bundle.rootfs.converted.as_deref().and_then(|root| root.record().docker_mount()).map(Into::into);
        Self {
            bundle: bundle.request.bundle.clone().into(),
            docker_mount,
            state: State::Detached,
            _readers: None,
        }
    }

    /// Returns whether the rootfs proxy will cover Docker's mount.
    pub fn covers_mount(&self) -> bool {
        self.docker_mount.is_some()
    }

    /// Begins to watch for readers, and covers Docker's mount with `proxy`. The shim must be taking requests for a save.
    pub async fn start(&mut self, upper: &Upper, proxy: BorrowedFd<'_>) -> Result<()> {
        const ACTION: &str = "watch the root filesystem for readers";
        let Some(root) = upper.written_back_to().cloned() else { return Ok(()) };
        let task_dir = upper.task_dir().to_owned();
        let watch = move || ReaderWatch::start(&root.open_written_dir()?, move || refresh(&task_dir));
        self._readers = Some(blocking(watch).await.context(ACTION)?);
        if self.covers_mount() {
            let proxy = proxy.try_clone_to_owned().context(ACTION)?;
            let target = self.bundle.join(PROXY_MOUNT_POINT);
            let attach = move || move_mount(proxy, c"", CWD, target, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH);
            blocking(attach).await.context(ACTION)?;
            self.state = State::Uncovered;
            self.cover().await;
        }
        Ok(())
    }

    /// Has Docker read the guest's own files. A failure is only logged, because the guest already runs.
    pub async fn cover(&mut self) {
        let Some(target) = self.docker_mount.clone().filter(|_| self.state == State::Uncovered) else {
            return;
        };
        let source = self.bundle.join(PROXY_MOUNT_POINT);
        match blocking(move || mount_bind(source, target)).await {
            Ok(()) => self.state = State::Covered,
            Err(error) => {
                tracing::error!("Docker may read stale files: cannot mount the guest's own for it: {error}")
            }
        }
    }

    /// Has Docker read its own mount again, to which the guest's changes have been written back.
    pub async fn uncover(&mut self) -> Result<()> {
        let Some(target) = self.docker_mount.clone().filter(|_| self.state == State::Covered) else {
            return Ok(());
        };
        blocking(move || unmount_proxy(&target)).await.context("unmount the guest's files")?;
        self.state = State::Uncovered;
        Ok(())
    }

    /// Stops watching, and removes the mounts of the rootfs proxy.
    pub async fn end(self) {
        if self.state != State::Detached
            && let Err(error) =
                blocking(move || unmount_all(&self.bundle, self.docker_mount.as_deref())).await
        {
            tracing::warn!("cannot unmount the guest's files: {error}");
        }
    }
}

/// Has the shim save and write back the container's files. Returns false if the files on the host may be stale.
fn refresh(task_dir: &Path) -> bool {
    use io::ErrorKind::{ConnectionRefused, ConnectionReset, NotFound};
    // A task that has ended wrote its files back before it stopped listening.
    request_save(task_dir).map_or_else(
        |error| matches!(error.kind(), NotFound | ConnectionRefused | ConnectionReset),
        |()| true,
    )
}

/// Removes the mounts of the rootfs proxy that a task with this bundle has made. This blocks.
pub(crate) fn unmount_all(bundle: &Path, docker_mount: Option<&Path>) -> io::Result<()> {
    docker_mount.map_or(Ok(()), unmount_proxy)?;
    unmount_proxy(&bundle.canonicalize()?.join(PROXY_MOUNT_POINT))
}

/// Unmounts `path` only if the rootfs proxy is on it, and not Docker's own mount.
fn unmount_proxy(path: &Path) -> io::Result<()> {
    if top_mount_type(path)?.as_deref() == Some("fuse") { unmount(path) } else { Ok(()) }
}
