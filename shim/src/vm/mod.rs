//! A sandbox's VM. It only ever starts from a [`Snapshot`], and ends in one or for good.

mod api;
mod console;
mod snapshot;
pub mod template;
mod vmm;

use std::path::Path;
use std::time::SystemTime;

use rustix::rand::{GetRandomFlags, getrandom};
use smolder_config::Timeouts;
use smolder_proto::{Answer, Freeze, Request, Still, Wake, request};

pub use self::snapshot::Snapshot;
use self::snapshot::{Draft, MEMORY, STATE};
use self::vmm::{DISK, Vmm};
use crate::containerd::METRIC_FILES;
use crate::error::{Doing, Error, Result, blocking};
use crate::host::Host;
use crate::link::Link;

pub struct Vm {
    vmm: Vmm,
    /// What it was restored from. Its memory is a private mapping of this snapshot's.
    base: Snapshot,
    /// Whether Firecracker still knows every page that differs from `base`.
    tracked: bool,
}

/// Why a VM did not go to sleep.
pub enum Unslept {
    /// It is running as before.
    Running(Error),
    /// And it could not be made to go on either.
    Lost(Error),
}

impl Vm {
    /// Returns a guest that is connected to `link` but still frozen: [`wake`] comes next.
    pub async fn restore(base: Snapshot, disk: &Path, host: &Host, link: &Link) -> Result<Self> {
        let (state, memory) = (base.file(STATE), base.file(MEMORY));
        let mut vmm =
            Vmm::launch(host, &base.folder, &[(&state, STATE), (&memory, MEMORY), (disk, DISK)]).await?;
        let connected = async {
            let listener = vmm.listen()?;
            vmm.api.load(base.manifest.firecracker, link.timeout()).await?;
            vmm.accept(&listener, link.timeout()).await
        };
        match connected.await {
            Ok(connection) => link.attach(connection),
            Err(error) => return Err(vmm.fail(error).await),
        }
        Ok(Self { vmm, base, tracked: true })
    }

    /// Freezes the guest and snapshots it. It is left paused: the caller ends it with [`Self::end`].
    pub async fn sleep(
        &mut self,
        host: &Host,
        link: &Link,
        timeouts: &Timeouts,
    ) -> Result<(Snapshot, Answer), Unslept> {
        let (base, tracked, uid) = (self.base.clone(), self.tracked, host.uid);
        let draft = blocking(move || base.next(tracked, uid)).await.map_err(Unslept::Running)?;
        let listener = self.vmm.share(&draft).and_then(|()| self.vmm.listen());
        let listener = listener.map_err(|error| self.running_still(error))?;
        let frozen = match freeze(link).await {
            Ok(frozen) => frozen,
            Err(error) => return Err(self.thaw(link, error)),
        };
        self.vmm.api.set_running(false, link.timeout()).await.map_err(Unslept::Lost)?;
        let error = match self.write(draft, timeouts).await {
            Ok(snapshot) => return Ok((snapshot, frozen)),
            Err(error) => error,
        };
        // Even a failed snapshot has reset the guest's connections.
        let reconnected = async {
            self.vmm.api.set_running(true, link.timeout()).await?;
            self.vmm.accept(&listener, link.timeout()).await
        };
        link.attach(
            reconnected.await.map_err(|fault| Unslept::Lost(Error::Vmm(format!("{error}; then {fault}"))))?,
        );
        Err(self.thaw(link, error))
    }

    async fn write(&mut self, draft: Draft, timeouts: &Timeouts) -> Result<Snapshot> {
        let incremental = std::mem::replace(&mut self.tracked, false);
        if let Err(error) = self.vmm.api.snapshot(incremental, timeouts.snapshot.0).await {
            self.tracked = incremental && api::kept_dirty_pages(&error);
            return Err(error);
        }
        blocking(move || draft.publish()).await
    }

    /// Does not wait: a guest that was too busy to freeze in time thaws when it gets to this.
    fn thaw(&self, link: &Link, cause: Error) -> Unslept {
        wake(Vec::new()).map_or_else(Unslept::Lost, |wake| {
            link.tell(wake);
            self.running_still(cause)
        })
    }

    fn running_still(&self, cause: Error) -> Unslept {
        self.vmm.unshare();
        Unslept::Running(cause)
    }

    /// Returns when Firecracker has exited by itself, with its last words.
    pub async fn died(&mut self) -> String {
        self.vmm.died().await
    }

    /// Stops the guest now. [`Self::end`] waits for that.
    pub fn kill(&mut self) {
        self.vmm.kill();
    }

    /// Returns the snapshot that it was restored from, which is the caller's to keep or remove.
    pub async fn end(self) -> Snapshot {
        self.vmm.end().await;
        self.base
    }
}

/// Stops the container and silences the link. Returns the container's PIDs and cgroup files.
async fn freeze(link: &Link) -> Result<Answer> {
    link.call(request::Kind::Still(Still {}))
        .await
        .map_err(|error| Error::Guest(format!("a process did not stop: {error}")))?;
    link.call(request::Kind::Freeze(Freeze { files: METRIC_FILES.map(Into::into).into() })).await
}

/// The request that gives a frozen guest the time, fresh randomness and what it missed, and thaws it.
pub fn wake(missed: Vec<request::Kind>) -> Result<request::Kind> {
    let mut entropy = vec![0; 32];
    getrandom(&mut entropy[..], GetRandomFlags::empty()).doing("get random bytes")?;
    let missed = missed.into_iter().map(|kind| Request { id: 0, kind: Some(kind) }).collect();
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    let unix_nanos = now.as_nanos().try_into().unwrap_or(u64::MAX);
    Ok(request::Kind::Wake(Wake { unix_nanos, entropy, missed }))
}
